"""Codes whose scales and zero points are shared by rectangles of a matrix, as in most quantized safetensors."""

import math
from dataclasses import dataclass

import numpy as np

from baton.backends.encoding import DType, Encoding, Groups
from baton.backends.floats import Array
from baton.backends.grouped import record_type
from baton.backends.weight import Weight
from baton.models.checkpoints.packing import Reader, powers_of_two
from baton.models.checkpoints.tensors import FLOATS, Tensor
from baton.models.config import Config

# The side of a rectangle that is as long as any matrix.
WHOLE = 1 << 40
_LEAST_BLOCK_INPUTS, _MOST_BLOCK_INPUTS = 32, 256


@dataclass(frozen=True)
class Scheme:
    """How a config says that a matrix is quantized."""

    name: str
    bits: int
    # The rectangle that shares a scale and a zero point.
    shared_outputs: int
    shared_inputs: int
    e4m3: bool = False
    # Without them, zero is the middle code.
    zeros: bool = False
    # Whether a tensor says which group each input is in.
    ordered: bool = False

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a weight's scales."""
        return *shape[:-2], -(-shape[-2] // self.shared_outputs), -(-shape[-1] // self.shared_inputs)

    def encoding(self, scale_type: DType) -> Encoding:
        center = 0 if self.zeros or self.e4m3 else 1 << self.bits - 1
        block_inputs = math.gcd(self.shared_inputs, _MOST_BLOCK_INPUTS)
        groups = Groups(block_inputs, scale_type, center, e4m3=self.e4m3, zeros=self.zeros)
        return Encoding(self.name, min(bits for bits in (4, 5, 6, 8) if bits >= self.bits), "float32", groups)

    def weight(
        self,
        shape: tuple[int, ...],
        scale_type: DType,
        codes: Reader,
        scales: Reader,
        zeros: Reader | None = None,
        order: Weight | None = None,
    ) -> Weight:
        """`codes` gives a byte for each value, and the others a value for each group of each output."""
        encoding = self.encoding(scale_type)
        groups = encoding.groups
        assert groups

        def spread(values: Array, every_inputs: int) -> Array:
            return values.take(np.arange(0, shape[-1], every_inputs) // self.shared_inputs, -1)

        def source(some: slice) -> Array:
            records = np.empty((some.stop - some.start, *shape[1:-1]), record_type(groups, shape[-1]))
            records["codes"] = codes(some).take(order.read("float32").astype(np.intp), -1) if order else codes(some)
            records["scales"] = spread(scales(some), groups.block_inputs)
            if zeros:
                records["zeros"] = spread(zeros(some), groups.group_inputs)
            return records

        return Weight(shape, encoding, source, order)

    def scales(self, tensor: Tensor, shape: tuple[int, ...]) -> tuple[DType, Reader]:
        """Their type and their reader. A byte is a power of two."""
        read = self.by_output(tensor, [*FLOATS, "F8_E8M0", "U8"], shape)
        if tensor.dtype in FLOATS:
            return FLOATS[tensor.dtype].dtype, read
        return "bfloat16", lambda some: powers_of_two(read(some), 127)

    def by_output(self, tensor: Tensor, dtypes: list[str], shape: tuple[int, ...]) -> Reader:
        """Of a tensor with a value for each rectangle."""
        grid = self.grid(shape)
        tensor = tensor.expect(dtypes, *spellings(grid))._replace(shape=grid)

        def read(some: slice) -> Array:
            if len(shape) > 2:
                return tensor.rows(some).take(np.arange(shape[-2]) // self.shared_outputs, -2)
            rows = np.arange(some.start, some.stop) // self.shared_outputs
            return np.asarray(tensor.rows(slice(rows[0], rows[-1] + 1)).take(rows - rows[0], 0))

        return read


def shared_inputs(config: Config, field: str, size: int) -> int:
    """For a group of that `size`, where -1 is a whole row."""
    if size != -1 and (not 0 < size <= WHOLE or size % _LEAST_BLOCK_INPUTS):
        raise config.error(f"{field} gives groups of {size} inputs; supported are multiples of {_LEAST_BLOCK_INPUTS}")
    return WHOLE if size == -1 else size


def block_sides(config: Config, field: str, default: tuple[int, int] | None = None) -> tuple[int, int]:
    outputs, inputs = config.get(field, tuple[int, int], default)
    if not 0 < outputs <= WHOLE:
        raise config.error(f"{field} gives blocks of {outputs} outputs")
    return outputs, shared_inputs(config, field, inputs)


def spellings(grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Axes of 1 at the end are often left out."""
    return [grid[:axes] for axes in range(len(grid), -1, -1) if math.prod(grid[axes:]) == 1]
