"""Quantized weights on their way from a checkpoint to a backend. Every stored format is unpacked into this one form."""

import numpy as np

from baton.backends.encoding import Groups
from baton.backends.floats import NUMPY_TYPES, Array, convert


def record_type(groups: Groups, inputs: int) -> np.dtype[np.void]:
    """One output's weights, with a byte for each code. The kernels read the fields in this order."""
    blocks, group_count = -(-inputs // groups.block_inputs), -(-inputs // groups.group_inputs)
    fields = [
        ("codes", np.uint8, inputs),
        ("scales", NUMPY_TYPES[groups.scale_type], blocks),
        ("offsets", NUMPY_TYPES[groups.scale_type], blocks * groups.offsets),
        ("multipliers", np.int8, group_count * groups.multipliers),
        ("zeros", np.uint8, group_count * groups.zeros),
    ]
    return np.dtype([(name, kind, (count,)) for name, kind, count in fields if count])


def levels(groups: Groups) -> Array:
    """What each code stands for."""
    if not groups.e4m3:
        return np.array(groups.levels or np.arange(256) - groups.center, np.float32)
    # Its sign, exponent and fraction, in the places of an fp16's, give a 256th of it.
    codes = np.arange(256, dtype=np.uint16)
    return ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256


def decode(groups: Groups, records: Array) -> Array:
    """The values, in fp32."""
    inputs = records["codes"].shape[-1]

    def of_blocks(name: str) -> Array:
        return convert(records[name], groups.scale_type, "float32").repeat(groups.block_inputs, -1)[..., :inputs]

    def of_groups(name: str, present: bool) -> Array | int:
        return records[name].repeat(groups.group_inputs, -1)[..., :inputs] if present else 1

    scales = of_blocks("scales") * of_groups("multipliers", groups.multipliers)
    values: Array = scales * levels(groups)[records["codes"]]
    if groups.offsets or groups.zeros:
        values -= of_blocks("offsets" if groups.offsets else "scales") * of_groups("zeros", groups.zeros)
    return values
