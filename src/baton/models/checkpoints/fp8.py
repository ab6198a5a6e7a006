"""FP8 as DeepSeek, Qwen and Mistral publish it: e4m3 codes, with a scale for each block, output or matrix."""

from baton.backends.weight import Weight
from baton.models.checkpoints.quantization import LinearQuantization, is_head
from baton.models.checkpoints.scheme import WHOLE, Scheme, block_sides, spellings
from baton.models.checkpoints.tensors import Tensors
from baton.models.config import Config


class Fp8(LinearQuantization):
    usual_scale_type = "float32"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.expect(fmt="e4m3", expert_dtype="fp8")
        self._skipped = config.aliased(ignored_layers="modules_to_not_convert").get("ignored_layers", set[str], set())
        # Left out, the field means blocks to transformers, and none to the tools that came before it.
        blocks = [] if config.is_null("weight_block_size") else [block_sides(config, "weight_block_size", (128, 128))]
        self._sides = blocks + ([] if config.fields.get("weight_block_size") else [(WHOLE, WHOLE), (1, WHOLE)])

    def holds(self, tensors: Tensors, name: str) -> bool:
        return name in tensors and (tensors[name].dtype.startswith("F8") or f"{name}_scale_inv" in tensors)

    def scheme(self, module: str) -> Scheme | None:
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        skipped = not self._skipped.isdisjoint(runs) if self._skipped else is_head(module)
        return None if skipped else _scheme(*self._sides[0])

    def weight(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight:
        codes = tensors[name].expect(["F8_E4M3"], shape)
        # Despite the usual name, the codes are multiplied by it.
        scales = tensors[f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"]
        schemes = [_scheme(*sides) for sides in self._sides]
        if name.endswith("gate_up_proj"):
            # The gate's rows and the up rows never share a scale.
            schemes += [_scheme(shape[-2] // 2, inputs) for outputs, inputs in self._sides if outputs >= shape[-2] // 2]
        scheme = next((one for one in schemes if scales.shape in spellings(one.grid(shape))), schemes[0])
        scale_type, read_scales = scheme.scales(scales, shape)
        return scheme.weight(shape, scale_type, codes.rows, read_scales)


def _scheme(shared_outputs: int, shared_inputs: int) -> Scheme:
    return Scheme("fp8", 8, shared_outputs, shared_inputs, e4m3=True)
