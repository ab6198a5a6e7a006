"""Other orders of a weight's rows. The values keep their encoding, and only the heads that are asked for are read."""

import itertools
from collections.abc import Sequence

import numpy as np

from baton.backends.weight import Array, Weight


def by_head(weight: Weight, heads: int) -> Weight:
    """Gives each head's rows an index on a new first axis."""
    rows = weight.shape[0] // heads

    def source(some: slice) -> Array:
        stored = weight.source(slice(some.start * rows, some.stop * rows))
        return stored.reshape(-1, rows, *stored.shape[1:])

    return Weight((heads, rows, *weight.shape[1:]), weight.encoding, source, weight.input_order)


def from_each(bundle: Weight, *picked: slice) -> Weight:
    """The `picked` rows of each matrix, or values of each vector."""

    def source(some: slice) -> Array:
        stored = bundle.source(some)
        return np.concatenate([stored[:, rows] for rows in picked], axis=1)

    count = sum(len(range(bundle.shape[1])[rows]) for rows in picked)
    return Weight((bundle.shape[0], count, *bundle.shape[2:]), bundle.encoding, source, bundle.input_order)


def from_each_head(weight: Weight, heads: int, picked: Sequence[int]) -> Weight:
    """The `picked` rows of the first head, then those of the second, and so on."""

    def source(some: slice) -> Array:
        head, place = np.divmod(np.arange(some.start, some.stop), len(picked))
        touched = by_head(weight, heads).source(slice(int(head[0]), int(head[-1]) + 1))
        return np.asarray(touched[head - head[0], np.array(picked)[place]])

    return Weight((heads * len(picked), *weight.shape[1:]), weight.encoding, source, weight.input_order)


def split_heads(weight: Weight, heads: int, *widths: int) -> list[Weight]:
    """Where each head holds parts of these widths, gives each part of all heads."""
    borders = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [from_each_head(weight, heads, range(start, end)) for start, end in borders]
