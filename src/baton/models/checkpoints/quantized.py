"""What the quantized safetensors formats share: codes packed into words, and scales that rectangles of them share."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import regex

from baton.backends.encoding import DType, Encoding, Groups
from baton.backends.floats import Array, convert
from baton.backends.grouped import record_type
from baton.backends.weight import Weight
from baton.models.checkpoints.tensors import FLOATS, Tensor, Tensors
from baton.models.config import Config

# Gives a range of a weight's first axis.
Reader = Callable[[slice], Array]
# The side of a rectangle that is as long as any matrix.
WHOLE = 1 << 40
_LEAST_BLOCK_INPUTS, _MOST_BLOCK_INPUTS = 32, 256
_MATCH_TIMEOUT_S = 1.0
_HEAD = re.compile(r"(.*\.)?lm_head")
# Tables, routers and convolutions.
_NOT_LINEAR = re.compile(r".*(embed[^.]*|wte|wpe|\.gate|shared_expert_gate|router(\.\w+)?|\.conv1d|\.conv\.conv)")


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
            return tensor.rows(slice(rows[0], rows[-1] + 1)).take(rows - rows[0], 0)

        return read


class Quantization(ABC):
    """A method of `quantization_config`. Making one refuses the options that Baton lacks."""

    # Whether it stores as [outputs][inputs] even what transformers holds the other way round.
    transposes = False

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def holds(self, tensors: Tensors, name: str) -> bool:
        """Whether that weight is stored quantized. The tensors tell, since the config may spell its name otherwise."""

    @abstractmethod
    def weight(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight: ...

    @abstractmethod
    def expected(self, name: str, shape: tuple[int, ...], dtype: DType) -> Encoding | None:
        """From the config alone. None if the weight is likely to be unquantized."""


class LinearQuantization(Quantization):
    """One whose config picks linear layers by their names."""

    # That most files have. None stands for the type of the unquantized weights.
    usual_scale_type: DType | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Matrices share a product only if their orders are one object.
        self._orders: dict[bytes, Weight] = {}

    @abstractmethod
    def scheme(self, module: str) -> Scheme | None: ...

    def expected(self, name: str, shape: tuple[int, ...], dtype: DType) -> Encoding | None:
        # Configs speak of experts one by one.
        module = re.sub(r"\.experts\.(?:gate_(?=up))?", ".experts.0.", name).removesuffix(".weight")
        scheme = self.scheme(module) if len(shape) > 1 and not _NOT_LINEAR.fullmatch(module) else None
        return scheme and scheme.encoding(self.usual_scale_type or dtype)

    def matches(self, pattern: str, module: str) -> bool:
        """From its start."""
        try:
            return bool(regex.match(pattern, module, timeout=_MATCH_TIMEOUT_S))
        except (regex.error, TimeoutError, RecursionError) as error:
            raise self.config.error(f"the pattern {pattern!r} cannot be used: {error}") from error

    def input_order(self, tensor: Tensor, scheme: Scheme, inputs: int) -> Weight | None:
        """From a tensor with each input's group. In this order, the groups are runs as in any other matrix."""
        group_of, runs = tensor.expect(["I32", "I64"], (inputs,)).rows(), np.arange(inputs) // scheme.shared_inputs
        if np.array_equal(group_of, runs):
            return None
        if outside := group_of[(group_of < 0) | (group_of > runs[-1])].tolist():
            raise tensor.error(f"names group {outside[0]}, but the groups are 0 to {runs[-1]}")
        if not np.array_equal(group_of[order := group_of.argsort(kind="stable")], runs):
            raise tensor.error(f"gives groups of other sizes than the {scheme.shared_inputs} that config.json implies")
        return self._orders.setdefault(order.tobytes(), Weight.constant(order.astype(np.float32)))


def is_head(module: str) -> bool:
    return bool(_HEAD.fullmatch(module))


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


def powers_of_two(exponents: Array, bias: int) -> Array:
    """As bf16. The last byte stands for no number, and is read as the one before it."""
    return convert(np.exp2(np.arange(255.0) - bias), "float32", "bfloat16").take(exponents, mode="clip")


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def unpack(packed: Array, bits: int, count: int) -> Array:
    """A byte for each of the first `count` codes on the last axis, where they lie end to end from the lowest bit."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return data[..., :count]
    if bits == 4:
        wide = np.left_shift(data, 4, dtype=np.uint16)
        wide |= data
        wide &= 0x0F0F
        return wide.view(np.uint8)[..., :count]
    # Eight codes fill `bits` bytes. They are given eight, and then moved apart by fours, twos and ones.
    data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % bits)])
    wide = np.zeros((*data.shape[:-1], data.shape[-1] // bits, 8), np.uint8)
    wide[..., :bits] = data.reshape(*wide.shape[:-1], bits)
    eights = wide.view(np.uint64)
    for codes in (4, 2, 1):
        low = sum((1 << codes * bits) - 1 << lane for lane in range(0, 64, 16 * codes))
        eights = eights & low | (eights >> codes * bits & low) << 8 * codes
    return eights.view(np.uint8).reshape(*data.shape[:-1], -1)[..., :count]


def unpack_outputs(words: Reader, bits: int, some: slice) -> Array:
    """Of values that are packed along the first axis. Every 32 of them begin a word."""
    first = some.start // 32 * 32
    packed = words(slice(word_count(first, bits), word_count(some.stop, bits)))
    return unpack(packed.T, bits, some.stop - first).T[some.start - first :]
