"""How MODEL names a GGUF model: on a disk or on the hub, whole or in parts, in every command."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

from baton import LLM, StartupError
from baton.deploy import host
from baton.models.checkpoints.gguf.files import choose_parts
from baton.models.hub import find_tokenizer, from_anywhere
from baton.models.loader import load_model
from support.checkpoints import contents, refusal
from support.engines import BATON, Command, Server, wait_until
from support.ggufs import Type

REPOSITORY = "some/model-GGUF"
LISTED = [
    *(
        f"Big-3.1-8B-{kind}.gguf"
        for kind in ("Q4_0", "Q4_0_4_4", "Q4_K_M", "UD-Q4_K_M", "UD-Q5_K_XL", "Q6_K_L", "bf16")
    ),
    *(f"Q8_0/Big-3.1-8B-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
    *("mmproj-F16.gguf", "Big-3.1-8B-mmproj-Q8_0.gguf", "imatrix_unsloth.gguf", "._Big-Q4_0.gguf", "config.json"),
]


def as_type(kind):
    return lambda _, values: kind if values.ndim > 1 else Type.F32


def encodings(model):
    return {one.encoding.name for one in model.graph.weights if one.use != "plain"}


def cached(hub):
    return sorted(path.name for path in hub.cache.rglob("*.gguf") if "snapshots" in path.parts)


@pytest.fixture
def published(hub, write_llama, tmp_path):
    write_llama(name="repository/m-Q8_0.gguf", types=as_type(Type.Q8_0))
    write_llama(name="repository/Q4_0/m-Q4_0.gguf", types=as_type(Type.Q4_0), split_max_tensors=16)
    (tmp_path / "repository/mmproj-Q8_0.gguf").write_text("an image tower")
    hub.publish(REPOSITORY, tmp_path / "repository")
    return tmp_path / "repository"


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("Q4_0", LISTED[:1]),
        ("q4_k_m", LISTED[2:3]),
        ("UD-Q4_K_M", LISTED[3:4]),
        ("Q5_K_XL", LISTED[4:5]),
        ("Big-3.1-8B-bf16.gguf", LISTED[6:7]),
        ("Q8_0", LISTED[7:9]),
    ],
)
def test_a_choice_finds_its_files(choice, names):
    assert choose_parts("a/b", LISTED, choice) == names


@pytest.mark.parametrize("choice", ["", "F16", "Q6_K", "("])
def test_without_a_fitting_choice_the_models_are_listed(choice):
    with pytest.raises(StartupError) as caught:
        choose_parts("a/b", LISTED, choice)
    listing = "as in a/b:Q4_0, from Q4_0, Q4_0_4_4, Q4_K_M, Q6_K_L, UD-Q4_K_M, UD-Q5_K_XL, bf16, Q8_0"
    assert str(caught.value).endswith(listing)


def test_files_on_a_disk(published, write_llama, tmp_path):
    whole = write_llama(types=as_type(Type.Q4_0))
    first, second = sorted(published.glob("Q4_0/*"))
    for name in first, second, first.parent, f"{published}:q4_0", shutil.copy(whole, tmp_path / "sha256-0f"):
        assert contents(name) == contents(whole)
    assert "2 GGUF models; choose one" in refusal(published)
    assert "there is no file" in refusal(tmp_path / "absent.gguf")
    assert "it is part 1 of 2, not 1 of 1" in refusal(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(first, second)
    assert f"{second}: it is part 1 of 2, not 2 of 2" in refusal(first)
    second.unlink()
    assert f"{second} is missing" in refusal(first)


@pytest.mark.parametrize(
    ("link", "name"),
    [
        ("hf.co/a/b-GGUF:Q4_K_M", "a/b-GGUF:Q4_K_M"),
        ("https://huggingface.co/a/b.c", "a/b.c"),
        ("https://huggingface.co/a/b/resolve/main/Q8_0/m.gguf?download=true", "a/b:Q8_0/m.gguf"),
        ("https://huggingface.co/a/b/tree/v2", "a/b --revision v2"),
    ],
)
def test_a_link_is_answered_with_the_name_that_it_stands_for(hub, link, name):
    assert refusal(link).endswith(f"as in {name}")
    assert not hub.asked


@pytest.mark.parametrize(("kind", "kept"), [(Type.F16, False), (Type.Q8_0, True)])
def test_quantization_says_when_it_changes_nothing(write_llama, caplog, kind, kept):
    model = load_model(str(write_llama(types=as_type(kind))), quantization="int4")
    assert (encodings(model) == {"q8_0"}) == ("--quantization changes nothing" in caplog.text) == kept


def test_a_ray_actor_gets_names_that_hold_in_any_folder(published, monkeypatch):
    monkeypatch.chdir(published)
    assert from_anywhere("m-Q8_0.gguf") == f"{published}/m-Q8_0.gguf"
    assert from_anywhere(".:Q4_0") == f"{published}:Q4_0"
    assert from_anywhere(f"{REPOSITORY}:Q4_0") == f"{REPOSITORY}:Q4_0"


def test_a_tokenizer_on_the_hub_needs_no_model_beside_it(hub, copy_of):
    folder = copy_of("llama")
    for name in "config.json", "model.safetensors", "generation_config.json":
        (folder / name).unlink()
    hub.publish("some/tokenizer", folder)
    assert (find_tokenizer("some/tokenizer") / "tokenizer.json").read_text() == (folder / "tokenizer.json").read_text()


@pytest.mark.parametrize("has_config", [False, True])
def test_the_hub_gives_only_the_chosen_model_and_then_is_not_needed(hub, published, has_config):
    if has_config:
        (published / "config.json").write_text('{"model_type": "other"}')
    assert f"choose one, as in {REPOSITORY}:Q4_0, from Q4_0, Q8_0" in refusal(REPOSITORY)
    assert encodings(load_model(f"{REPOSITORY}:Q4_0")) == {"q4_0"}
    assert cached(hub) == [f"m-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.asked.clear()
    assert contents(f"{REPOSITORY}:Q4_0") == contents(published / "Q4_0")
    assert "choose one" in refusal(REPOSITORY)
    assert not hub.asked
    hub.go_offline()
    assert f"'{REPOSITORY}:Q8_0' is not a folder, is not cached" in refusal(f"{REPOSITORY}:Q8_0")


def test_a_single_model_needs_no_choice(hub, published):
    shutil.rmtree(published / "Q4_0")
    assert encodings(load_model(REPOSITORY)) == {"q8_0"}
    hub.go_offline()
    assert encodings(load_model(REPOSITORY)) == {"q8_0"}


def test_a_file_that_another_program_cached_is_used(hub, published):
    huggingface_hub.hf_hub_download(REPOSITORY, "m-Q8_0.gguf")
    hub.go_offline()
    assert encodings(load_model(f"{REPOSITORY}:Q8_0")) == {"q8_0"}


def test_the_headers_alone_give_the_graph(hub, published):
    assert load_model(f"{REPOSITORY}:Q4_0", weights=False).graph == load_model(str(published / "Q4_0")).graph
    assert not cached(hub)


def test_what_cannot_be_served_is_refused_before_its_download(hub, published, write_llama, monkeypatch):
    write_llama({"general.architecture": "falcon"}, name="repository/m-other.gguf")
    write_llama({"tokenizer.ggml.pre": "new"}, name="repository/m-new.gguf")
    next(published.glob("Q4_0/*2-of-*")).unlink()
    for choice, cause in {"other": "'falcon'", "new": "--tokenizer", "Q4_0": "lacks Q4_0/m-Q4_0-00002"}.items():
        with pytest.raises(StartupError, match=cause):
            LLM(f"{REPOSITORY}:{choice}")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "of disk, but only" in refusal(f"{REPOSITORY}:Q8_0")
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 1 << 20)
    with pytest.raises(StartupError, match="of memory"):
        LLM(f"{REPOSITORY}:Q8_0")
    assert not cached(hub)


def test_a_router_takes_workers_of_one_encoding_and_can_be_measured(hub, published):
    small, large = f"{REPOSITORY}:Q4_0", f"{REPOSITORY}:Q8_0"
    with Server(small, "--served-model-name", small, command="router", env=hub.env) as router:
        assert not cached(hub)
        with Command("worker", small, "--router", router.url, env=hub.env):
            wait_until(lambda: router.status()["workers"], 120)
            with Command("worker", large, "--router", router.url, env=hub.env):
                wait_until(lambda: "refused a worker" in router.log, 120)
            assert "q8_0" in router.log and "q4_0" in router.log
            sizes = ["--rates", "50", "--requests", "2", "--input-tokens", "8", "--output-tokens", "2"]
            subprocess.run([*BATON, "bench", router.url, *sizes], check=True, env=hub.env)


def test_neither_pytorch_nor_the_gguf_package_is_needed(write_llama):
    program = "import sys; sys.modules.update(torch=None, gguf=None); import baton\n"
    program += "with baton.LLM(sys.argv[1]) as llm: llm.chat([{'role': 'user', 'content': 'Hi'}], max_tokens=2)"
    result = subprocess.run([sys.executable, "-c", program, write_llama()], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
