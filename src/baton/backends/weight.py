"""A weight whose shape and encoding are known now and whose values are read only when a backend loads it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.encoding import FLOAT32, DType, Encoding

Array = NDArray[Any]
# numpy has no bf16, and the library that adds it takes a second to import. So bf16 values travel as their bits.
NUMPY_TYPES: dict[DType, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


def convert(values: Array, source: DType, target: DType) -> Array:
    """Rounds to nearest, ties to even."""
    if source == target:
        return values.astype(NUMPY_TYPES[target], copy=False)
    if source == "bfloat16":
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if target != "bfloat16":
        return values.astype(NUMPY_TYPES[target], copy=False)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True, eq=False)
class Weight:
    shape: tuple[int, ...]
    encoding: Encoding
    # Gives a range of the first axis, so that a large weight never has to be in memory whole.
    source: Callable[[slice], Array]

    @staticmethod
    def constant(values: Array) -> Weight:
        return Weight(values.shape, FLOAT32, values.__getitem__)

    @staticmethod
    def stack(parts: Sequence[Weight]) -> Weight:
        """Joins weights along their first axis, so that one product does the work of several."""
        if len(parts) == 1:
            return parts[0]
        encoding = parts[0].encoding if len({part.encoding for part in parts}) == 1 else FLOAT32
        *starts, length = itertools.accumulate((part.shape[0] for part in parts), initial=0)

        def source(wanted: slice) -> Array:
            overlapping = range(bisect.bisect_right(starts, wanted.start) - 1, bisect.bisect_left(starts, wanted.stop))
            own = {i: slice(max(0, wanted.start - starts[i]), wanted.stop - starts[i]) for i in overlapping}
            pieces = [parts[index].read(encoding.dtype, some) for index, some in own.items()]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        return Weight((length, *parts[0].shape[1:]), encoding, source)

    @staticmethod
    def bundle(parts: Sequence[Weight]) -> Weight:
        """Joins weights of one shape along a new first axis."""
        return Weight.stack([part.rearranged(lambda values: values[None], (1, *part.shape)) for part in parts])

    def read(self, dtype: DType, some: slice = slice(None)) -> Array:
        first, end, _ = some.indices(self.shape[0])
        return np.ascontiguousarray(convert(self.source(slice(first, end)), self.encoding.dtype, dtype))

    def rearranged(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Weight:
        """For a `function` that only moves or picks values, so that they keep their encoding."""
        return Weight(shape or self.shape, self.encoding, lambda some: function(self.read(self.encoding.dtype))[some])

    def rearranged_within(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Weight:
        """The same for a `function` that leaves the first axis alone. It is given only a range of that."""
        return Weight(shape or self.shape, self.encoding, lambda some: function(self.source(some)))

    def transposed(self) -> Weight:
        return self.rearranged(np.transpose, self.shape[::-1])

    def map(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Weight:
        """The result of `function` on the values in fp32."""
        return Weight(shape or self.shape, FLOAT32, lambda some: function(self.read("float32"))[some])
