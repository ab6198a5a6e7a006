"""GPTQ: [inputs][outputs], with the codes packed along the inputs and the zero points along the outputs."""

from dataclasses import replace

import numpy as np

from baton.backends.floats import Array
from baton.backends.weight import Weight
from baton.models.checkpoints.packing import unpack, unpack_outputs, word_count
from baton.models.checkpoints.quantization import LinearQuantization, is_head
from baton.models.checkpoints.scheme import Scheme, shared_inputs
from baton.models.checkpoints.tensors import FLOATS, Tensors
from baton.models.config import Config

# How much less than its value each format stores a zero point.
_ZERO_SHIFTS = {"gptq": 1, "gptq_v2": 0}


class Gptq(LinearQuantization):
    transposes = True
    usual_scale_type = "float16"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("is_marlin_format", "rotation", "adapter")
        config.expect(pack_dtype="int32")
        form = config.aliased(format="checkpoint_format").get("format", str, "gptq").lower()
        if form not in _ZERO_SHIFTS:
            raise config.error(f"the format {form!r} is not supported; supported are {', '.join(_ZERO_SHIFTS)}")
        self._zero_shift, self._usual = _ZERO_SHIFTS[form], _scheme(config)
        dynamic = config.section("dynamic")
        # The first pattern that matches a layer changes its fields, or with "-:" leaves it unquantized.
        self._exceptions = {
            one: None if one.startswith("-:") else _scheme(config.replacing(**dynamic.section(one).fields))
            for one in dynamic.fields
        }
        listed = config.get("modules_in_block_to_quantize", list[list[str]], [])
        self._endings = tuple(name for names in listed for name in names) or ("",)

    def holds(self, tensors: Tensors, name: str) -> bool:
        return name.endswith(".weight") and name.removesuffix("weight") + "qweight" in tensors

    def scheme(self, module: str) -> Scheme | None:
        if not (self.config.get("lm_head", bool, False) if is_head(module) else module.endswith(self._endings)):
            return None
        for pattern, scheme in self._exceptions.items():
            if self.matches(pattern.removeprefix("-:").removeprefix("+:"), module):
                return scheme
        return self._usual

    def weight(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight:
        module = name.removesuffix(".weight")
        scheme = self.scheme(module) or self._usual
        (outputs, groups), inputs, bits = scheme.grid(shape)[-2:], shape[-1], scheme.bits
        packed = tensors[f"{module}.qweight"].expect(["I32"], (*shape[:-2], word_count(inputs, bits), outputs))
        packed_zeros = tensors[f"{module}.qzeros"].expect(["I32"], (groups, word_count(outputs, bits)))
        scales = tensors[f"{module}.scales"].expect(list(FLOATS), (groups, outputs))
        order = self.input_order(tensors, f"{module}.g_idx", scheme, inputs)

        def codes(some: slice) -> Array:
            return unpack(packed.columns(some), bits, inputs)

        def zeros(some: slice) -> Array:
            shifted = unpack_outputs(packed_zeros.columns, bits, some) + self._zero_shift
            return np.asarray(shifted & (1 << bits) - 1)

        # Symmetric files store zero points too. They are dropped only if they bear the config out.
        scheme = replace(scheme, zeros=scheme.zeros or bool((zeros(slice(0, outputs)) != 1 << bits - 1).any()))
        readers = codes, scales.columns, zeros if scheme.zeros else None
        return scheme.weight(shape, FLOATS[scales.dtype].dtype, *readers, order)


def _scheme(config: Config) -> Scheme:
    if (bits := config.get("bits", int)) not in (2, 3, 4, 8):
        raise config.error(f"bits={bits} is not supported; supported are 2, 3, 4 and 8")
    size = config.get("group_size", int, 128)
    ordered = config.get("desc_act", bool, False) and size != -1 and not config.get("static_groups", bool, False)
    group_inputs, zeros = shared_inputs(config, "group_size", size), not config.get("sym", bool, True)
    return Scheme(f"gptq_w{bits}", bits, 1, group_inputs, zeros=zeros, ordered=ordered)
