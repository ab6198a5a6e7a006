"""The types in which GGUF stores a tensor, and how each one's blocks become the records of `grouped.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from baton.backends.encoding import BFLOAT16, FLOAT16, FLOAT32, Encoding, Groups
from baton.backends.floats import NUMPY_TYPES, Array
from baton.backends.grouped import record_type
from baton.models.checkpoints.mxfp4 import MXFP4, halved_scales

# The fields of a record, with a row for each block. A field that is given as bytes is taken bit for bit.
_Fields = dict[str, Array]


class TensorType(NamedTuple):
    encoding: Encoding
    # The lengths of a block's parts, in the order in which they are stored and in which `unpack` takes them.
    part_bytes: tuple[int, ...]
    unpack: Callable[..., _Fields] | None = None

    @property
    def block_values(self) -> int:
        return self.encoding.groups.block_inputs if self.encoding.groups else 1

    def size_bytes(self, values: int) -> int:
        return values // self.block_values * sum(self.part_bytes)

    def rows(self, stored: Array) -> Array:
        """Turns rows of bytes into what a `Weight` gives."""
        if not (self.unpack and self.encoding.groups):
            return np.asarray(stored.view(NUMPY_TYPES[self.encoding.dtype]))
        blocks, inputs = stored.reshape(-1, sum(self.part_bytes)), stored.shape[1] // sum(self.part_bytes)
        records = np.empty(len(stored), record_type(self.encoding.groups, inputs * self.block_values))
        for name, field in self.unpack(*np.split(blocks, np.cumsum(self.part_bytes[:-1]), axis=1)).items():
            records[name] = field.view(records[name].dtype).reshape(len(stored), -1)
        return records


def _spread(packed: Array, bits: int, run_bytes: int) -> Array:
    """A byte for each number. A run of bytes holds one run of numbers in its lowest bits, the next above, and so on."""
    # numpy is slow on short rows. So the arithmetic is on one long row, and runs are moved as single items.
    run = np.dtype((np.void, run_bytes))
    flat = np.ascontiguousarray(packed.view(run)).view(np.uint8).ravel()
    runs = np.empty((len(flat) // run_bytes, 8 // bits), run)
    for index, shift in enumerate(range(0, 8, bits)):
        numbers = flat >> shift if shift else flat
        runs[:, index] = (numbers & (1 << bits) - 1 if shift + bits < 8 else numbers).view(run)
    return runs.view(np.uint8).reshape(len(packed), -1)


def _joined(low: Array, high: Array, low_bits: int) -> Array:
    high *= 1 << low_bits
    high |= low
    return high


def _q8_0(scale: Array, codes: Array) -> _Fields:
    return {"scales": scale, "codes": _spread(codes, 8, 32) ^ 0x80}


def _q4_0(scale: Array, codes: Array) -> _Fields:
    return {"scales": scale, "codes": _spread(codes, 4, 16)}


def _q4_1(scale: Array, least: Array, codes: Array) -> _Fields:
    return _q4_0(scale, codes) | {"offsets": -least.view(np.float16)}


def _q5_0(scale: Array, high: Array, low: Array) -> _Fields:
    fifth = np.unpackbits(high.view(np.uint32).ravel().view(np.uint8), bitorder="little").reshape(-1, 32)
    return {"scales": scale, "codes": _joined(_spread(low, 4, 16), fifth, 4)}


def _q5_1(scale: Array, least: Array, high: Array, low: Array) -> _Fields:
    return _q5_0(scale, high, low) | {"offsets": -least.view(np.float16)}


def _q2_k(groups: Array, codes: Array, scale: Array, offset: Array) -> _Fields:
    of_groups = {"multipliers": groups & 15, "zeros": groups >> 4}
    return {"scales": scale, "offsets": offset, "codes": _spread(codes, 2, 32)} | of_groups


def _q3_k(high: Array, low: Array, groups_low: Array, groups_high: Array, scale: Array) -> _Fields:
    multipliers = _joined(_spread(groups_low, 4, 8), _spread(groups_high, 2, 4), 4) - 32
    return {"scales": scale, "multipliers": multipliers, "codes": _joined(_spread(low, 2, 32), _spread(high, 1, 32), 2)}


def _q4_k(scale: Array, offset: Array, groups: Array, codes: Array) -> _Fields:
    """Its multipliers and zeros have six bits. The last four of each keep their top two above the first four."""
    multipliers, zeros, rest = np.ascontiguousarray(groups.view(np.uint32).T)

    def of_all_groups(first: Array, low: Array) -> Array:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)

    of_groups = {"multipliers": of_all_groups(multipliers, rest), "zeros": of_all_groups(zeros, rest >> 4)}
    return {"scales": scale, "offsets": offset, "codes": _spread(codes, 4, 32)} | of_groups


def _q5_k(scale: Array, offset: Array, groups: Array, high: Array, low: Array) -> _Fields:
    fields = _q4_k(scale, offset, groups, low)
    return fields | {"codes": _joined(fields["codes"], _spread(high, 1, 32), 4)}


def _q6_k(low: Array, high: Array, multipliers: Array, scale: Array) -> _Fields:
    return {"scales": scale, "multipliers": multipliers, "codes": _joined(_spread(low, 4, 64), _spread(high, 2, 32), 4)}


def _iq4_xs(scale: Array, groups_high: Array, groups_low: Array, codes: Array) -> _Fields:
    return _q4_0(scale, codes) | {"multipliers": _joined(_spread(groups_low, 4, 1), _spread(groups_high, 2, 1), 4) - 32}


def _mxfp4(exponent: Array, codes: Array) -> _Fields:
    return _q4_0(halved_scales(exponent), codes)


def _small(name: str, bits: int, center: int = 0, levels: tuple[int, ...] = (), offsets: bool = False) -> Encoding:
    return Encoding(name, bits, "float32", Groups(32, "float16", center, levels, offsets=offsets))


def _large(name: str, bits: int, **traits: Any) -> Encoding:
    return Encoding(name, bits, "float32", Groups(256, "float16", multipliers=True, **traits))


_UNEVEN_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
# By their numbers in a file.
TYPES = {
    0: TensorType(FLOAT32, (4,)),
    1: TensorType(FLOAT16, (2,)),
    30: TensorType(BFLOAT16, (2,)),
    8: TensorType(_small("q8_0", 8, center=128), (2, 32), _q8_0),
    2: TensorType(_small("q4_0", 4, center=8), (2, 16), _q4_0),
    3: TensorType(_small("q4_1", 4, offsets=True), (2, 2, 16), _q4_1),
    6: TensorType(_small("q5_0", 5, center=16), (2, 4, 16), _q5_0),
    7: TensorType(_small("q5_1", 5, offsets=True), (2, 2, 4, 16), _q5_1),
    10: TensorType(_large("q2_k", 4, group_inputs=16, offsets=True, zeros=True), (16, 64, 2, 2), _q2_k),
    11: TensorType(_large("q3_k", 4, group_inputs=16, center=4), (32, 64, 8, 4, 2), _q3_k),
    12: TensorType(_large("q4_k", 4, offsets=True, zeros=True), (2, 2, 12, 128), _q4_k),
    13: TensorType(_large("q5_k", 5, offsets=True, zeros=True), (2, 2, 12, 32, 128), _q5_k),
    14: TensorType(_large("q6_k", 6, group_inputs=16, center=32), (128, 64, 16, 2), _q6_k),
    20: TensorType(_small("iq4_nl", 4, levels=_UNEVEN_LEVELS), (2, 16), _q4_0),
    23: TensorType(_large("iq4_xs", 4, levels=_UNEVEN_LEVELS), (2, 2, 4, 128), _iq4_xs),
    39: TensorType(MXFP4, (1, 16), _mxfp4),
}
# Only so that a refusal can name them.
OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
}
