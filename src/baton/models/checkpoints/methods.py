"""Which quantized format a config names."""

from baton.models.checkpoints.awq import Awq
from baton.models.checkpoints.compressed_tensors import CompressedTensors
from baton.models.checkpoints.fp8 import Fp8
from baton.models.checkpoints.gptq import Gptq
from baton.models.checkpoints.mxfp4 import Mxfp4
from baton.models.checkpoints.quantization import Quantization
from baton.models.config import Config

# By `quant_method`.
_METHODS: dict[str, type[Quantization]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def quantization_of(config: Config) -> Quantization | None:
    """Refuses what Baton cannot read, as far as the config shows it."""
    # compressed-tensors first used the second name.
    fields = "quantization_config", "compression_config"
    sections = (one.section(field) for one in (config, config.section("text_config")) for field in fields)
    if (section := next((one for one in sections if one.fields), None)) is None:
        return None
    method = section.get("quant_method", str, "unknown method").lower()
    if method not in _METHODS:
        detail = section.optional("quant_algo", str)
        name = f"{method}, {detail}" if detail else method
        raise config.error(f"quantized checkpoints ({name}) are not supported; supported are {', '.join(_METHODS)}")
    return _METHODS[method](section)
