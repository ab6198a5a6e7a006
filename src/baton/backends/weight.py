"""A weight whose shape and encoding are known now and whose values are read only when a backend loads it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from baton.backends.encoding import DECODED, FLOAT32, DType, Encoding
from baton.backends.floats import Array as Array
from baton.backends.floats import convert
from baton.backends.grouped import decode


@dataclass(frozen=True, eq=False)
class Weight:
    shape: tuple[int, ...]
    encoding: Encoding
    # Gives a range of the first axis, so that a large weight never has to be in memory whole. With a grouped encoding,
    # a record of `grouped.py` stands in place of the last axis.
    source: Callable[[slice], Array]
    # Of a matrix whose columns are stored in another order: for each, the input that it multiplies.
    input_order: Weight | None = None
    # Of a stack whose parts are quantized in different ways: the runs that are alike. Each needs a product of its own.
    unlike_parts: tuple[Weight, ...] = ()

    @staticmethod
    def constant(values: Array) -> Weight:
        return Weight(values.shape, FLOAT32, values.__getitem__)

    @staticmethod
    def stack(parts: Sequence[Weight]) -> Weight:
        """Joins weights along their first axis, so that one product does the work of several."""
        if len(parts) == 1:
            return parts[0]
        parts = [piece for part in parts for piece in part.unlike_parts or (part,)]
        runs = [list(run) for _, run in itertools.groupby(parts, lambda part: (part.encoding, part.input_order))]
        *starts, length = itertools.accumulate((part.shape[0] for part in parts), initial=0)

        def source(wanted: slice) -> Array:
            overlapping = range(bisect.bisect_right(starts, wanted.start) - 1, bisect.bisect_left(starts, wanted.stop))
            own = [(parts[i], slice(max(0, wanted.start - starts[i]), wanted.stop - starts[i])) for i in overlapping]
            pieces = [one.read("float32", some) if runs[1:] else one.stored(some) for one, some in own]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        shape = length, *parts[0].shape[1:]
        if len(runs) == 1:
            return replace(parts[0], shape=shape, source=source)
        if not any(part.encoding.groups or part.encoding == DECODED for part in parts):
            return Weight(shape, FLOAT32, source)
        return Weight(shape, DECODED, source, unlike_parts=tuple(map(Weight.stack, runs)))

    @staticmethod
    def bundle(parts: Sequence[Weight]) -> Weight:
        """Joins weights of one shape along a new first axis."""
        return Weight.stack([part.with_rows(lambda rows: rows[None], (1, *part.shape)) for part in parts])

    def stored(self, some: slice = slice(None)) -> Array:
        """A range of the first axis, as `source` gives it."""
        return self.source(slice(*some.indices(self.shape[0])[:2]))

    def read(self, dtype: DType, some: slice = slice(None)) -> Array:
        """The values themselves, with the columns in the order of the inputs."""
        values = decode(self.encoding.groups, self.stored(some)) if self.encoding.groups else self.stored(some)
        if self.input_order:
            values = values[..., self.input_order.read("float32").argsort()]
        return np.ascontiguousarray(convert(values, self.encoding.dtype, dtype))

    def with_rows(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Weight:
        """For a `function` that only moves or picks whole rows, and does not look at the last axis, which records lack.

        They keep any encoding.
        """
        return Weight(shape or self.shape, self.encoding, lambda some: function(self.stored())[some], self.input_order)

    def rearranged(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Weight:
        """For a `function` that only moves or picks values. They keep their encoding, unless it is grouped."""
        encoding = DECODED if self.encoding.groups else self.encoding
        return Weight(shape or self.shape, encoding, lambda some: function(self.read(encoding.dtype))[some])

    def rearranged_within(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Weight:
        """The same for a `function` that leaves the first axis alone. It is given only a range of that."""
        encoding = DECODED if self.encoding.groups else self.encoding
        return Weight(shape or self.shape, encoding, lambda some: function(self.read(encoding.dtype, some)))

    def transposed(self) -> Weight:
        return self.rearranged(np.transpose, self.shape[::-1])

    def map(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Weight:
        """The result of `function` on the values in fp32."""
        return Weight(shape or self.shape, FLOAT32, lambda some: function(self.read("float32"))[some])
