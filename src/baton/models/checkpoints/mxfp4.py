"""MXFP4 as gpt-oss is published: floats of four bits, and a power of two for every 32 of them."""

import numpy as np

from baton.backends.encoding import DType, Encoding, Groups
from baton.backends.floats import Array
from baton.backends.grouped import record_type
from baton.backends.weight import Weight
from baton.models.checkpoints.packing import powers_of_two, unpack
from baton.models.checkpoints.quantization import Quantization
from baton.models.checkpoints.tensors import Tensors

_BLOCK_INPUTS = 32
# Doubled, so that they are whole numbers.
_LEVELS = 0, 1, 2, 3, 4, 6, 8, 12
_GROUPS = Groups(_BLOCK_INPUTS, "bfloat16", levels=(*_LEVELS, *(-level for level in _LEVELS)))
MXFP4 = Encoding("mxfp4", 4, "float32", _GROUPS)


class Mxfp4(Quantization):
    transposes = True

    def holds(self, tensors: Tensors, name: str) -> bool:
        return f"{name}_blocks" in tensors

    def expected(self, name: str, shape: tuple[int, ...], dtype: DType) -> Encoding | None:
        return MXFP4 if ".experts." in name and len(shape) == 3 else None

    def weight(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight:
        grid = *shape[:-1], -(-shape[-1] // _BLOCK_INPUTS)
        blocks = tensors[f"{name}_blocks"].expect(["U8"], (*grid, _BLOCK_INPUTS // 2))
        scales = tensors[f"{name}_scales"].expect(["U8", "F8_E8M0"], grid)

        def source(some: slice) -> Array:
            records = np.empty((some.stop - some.start, *shape[1:-1]), record_type(_GROUPS, shape[-1]))
            records["codes"] = unpack(blocks.rows(some).reshape(*records.shape, -1), 4, shape[-1])
            records["scales"] = halved_scales(scales.rows(some))
            return records

        return Weight(shape, MXFP4, source)


def halved_scales(exponent_bytes: Array) -> Array:
    """As bf16."""
    return powers_of_two(exponent_bytes, 128)
