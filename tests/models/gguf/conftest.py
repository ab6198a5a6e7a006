import pytest

from support.ggufs import converted, write_gguf


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The metadata and tensors of a small Llama whose rows are whole blocks of 32."""
    return converted(tmp_path_factory.mktemp("llama"), "llama", intermediate_size=160)


@pytest.fixture
def write_llama(llama, tmp_path):
    """None removes a key or a tensor."""

    def write(keys=(), tensors=(), name="model.gguf", **settings):
        (path := tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        kept = {name: values for name, values in (llama[1] | dict(tensors)).items() if values is not None}
        return write_gguf(path, llama[0] | dict(keys), kept, **settings)

    return write
