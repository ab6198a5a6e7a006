"""Quantizes a matrix into a grouped encoding as it is read."""

import numpy as np

from baton.backends.cpu import _native
from baton.backends.encoding import Encoding, Groups
from baton.backends.floats import convert
from baton.backends.grouped import record_type
from baton.backends.weight import Array, Weight

# Closer together near zero, where most weights are. These are the levels of GGUF's IQ4_NL.
_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
INT4 = Encoding("int4", 4, "float32", Groups(32, "bfloat16", levels=_LEVELS))
GROUPED_INT8 = Encoding("int8", 8, "float32", Groups(32, "bfloat16", center=128))


def quantized(matrix: Weight, encoding: Encoding) -> Weight:
    """To `INT4` or `GROUPED_INT8`."""
    assert encoding.groups
    record, fill = record_type(encoding.groups, matrix.shape[-1]), _fill_int4 if encoding == INT4 else _fill_int8

    def source(some: slice) -> Array:
        values = matrix.read("float32", some)
        records = np.empty(values.shape[:-1], record)
        fill(values.reshape(records.size, -1), records.reshape(-1))
        return records

    return Weight(matrix.shape, encoding, source)


def _fill_int4(values: Array, records: Array) -> None:
    _native.Machine(_native.instruction_sets()[0], 1).quantize(values, _LEVELS, records.view(np.uint8))


def _fill_int8(values: Array, records: Array) -> None:
    rows, inputs = values.shape
    blocks = np.pad(values, ((0, 0), (0, -inputs % 32))).reshape(rows, -1, 32)
    # Rounding the scale to bf16 can take the largest to 127.5 steps, and no further.
    records["scales"] = convert(np.abs(blocks).max(-1) / 126.9, "float32", "bfloat16")
    with np.errstate(invalid="ignore"):
        blocks /= np.maximum(convert(records["scales"], "bfloat16", "float32"), 1e-36)[..., None]
        records["codes"] = np.rint(blocks.reshape(rows, -1)[:, :inputs]) + 128
