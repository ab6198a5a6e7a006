"""How quantized matrices lie in memory for the PyTorch backend. The server writes them, so this needs no PyTorch."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from baton.backends.encoding import DType
from baton.backends.graph import WeightSpec
from baton.backends.grouped import decode, record_type
from baton.backends.layout import WeightLayout
from baton.backends.weight import Array


class Packing(NamedTuple):
    """A row is 32-bit words: its codes, or their low four bits, then their high bits and the rest of its record."""

    bits: int
    center: int
    # Each plus 128, as the bytes of four words.
    levels: tuple[int, ...]
    e4m3: bool
    scale_type: DType
    block_inputs: int
    group_inputs: int
    # The word at which each starts, or 0 if there are none.
    high_bits: int
    scales: int
    offsets: int
    multipliers: int
    zeros: int
    row_words: int


def packing_of(spec: WeightSpec) -> Packing | None:
    if not (groups := spec.encoding.groups):
        return None
    record, inputs = record_type(groups, spec.shape[-1]), spec.shape[-1]
    # Codes are loaded 16 bytes at a time, so each row's start is aligned to that.
    sizes = {name: 4 * math.ceil(inputs * bits / 128) for name, bits in _planes(spec.encoding.bits).items()}
    sizes |= {name: math.ceil(record[name].itemsize / 4) for name in record.names or () if name != "codes"}
    *starts, end = itertools.accumulate(sizes.values(), initial=0)
    start = dict(zip(sizes, starts, strict=True))
    return Packing(
        spec.encoding.bits,
        groups.center,
        tuple(np.array([level + 128 for level in groups.levels], np.uint8).view(np.int32).tolist()),
        groups.e4m3,
        groups.scale_type,
        groups.block_inputs,
        groups.group_inputs,
        **{name: start.get(name, 0) for name in ("high_bits", "scales", "offsets", "multipliers", "zeros")},
        row_words=end + -end % 4,
    )


class PackedLayout(WeightLayout):
    """For the Triton kernels."""

    def _matrix_bytes(self, spec: WeightSpec) -> int:
        packing = packing_of(spec)
        return math.prod(spec.shape[:-1]) * 4 * packing.row_words if packing else spec.size_bytes

    def _write_matrix(self, spec: WeightSpec, first_row: int, rows: Array, memory: Array) -> None:
        if not (packing := packing_of(spec)):
            super()._write_matrix(spec, first_row, rows, memory)
            return
        records, target = _as_records(spec, rows), memory.reshape(-1, 4 * packing.row_words)[first_row:][: len(rows)]
        codes, high_bits = records["codes"], _planes(packing.bits).get("high_bits")
        fields = {0: _plane(codes & 15, 4) if high_bits else _plane(codes, packing.bits)}
        fields |= {packing.high_bits: _plane(codes >> 4, high_bits)} if high_bits else {}
        fields |= {getattr(packing, name): records[name].view(np.uint8) for name in (records.dtype.names or ())[1:]}
        for word, field in fields.items():
            target[:, 4 * word :][:, : field.shape[1]] = field


class DecodedLayout(WeightLayout):
    """For PyTorch's own ops, which take a quantized matrix as its values in fp32."""

    def _matrix_bytes(self, spec: WeightSpec) -> int:
        return 4 * math.prod(spec.shape) if spec.encoding.groups else spec.size_bytes

    def _write_matrix(self, spec: WeightSpec, first_row: int, rows: Array, memory: Array) -> None:
        if spec.encoding.groups:
            rows = decode(spec.encoding.groups, _as_records(spec, rows)).view(np.uint8)
        super()._write_matrix(spec, first_row, rows, memory)


def _planes(bits: int) -> dict[str, int]:
    return {"codes": 4, "high_bits": bits - 4} if bits in (5, 6) else {"codes": bits}


def _as_records(spec: WeightSpec, rows: Array) -> Array:
    assert spec.encoding.groups
    return rows.view(record_type(spec.encoding.groups, spec.shape[-1]))[:, 0]


def _plane(codes: Array, bits: int) -> Array:
    """Side by side, with the first in the low bits of a byte."""
    while bits < 8:
        pairs = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2))).view(np.uint16)
        codes, bits = (pairs | pairs >> (8 - bits)).astype(np.uint8), 2 * bits
    return codes
