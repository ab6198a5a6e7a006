"""Gives a graph's activations memory, reusing each buffer once nothing reads it any more."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import astuple

from baton.backends.graph import Op, Rows
from baton.backends.weight import Array

_LINE_FLOATS = 16


def allocate_buffers(ops: Sequence[Op], widths: Sequence[int], rows: int, kept: Iterable[Rows]) -> dict[int, Array]:
    """Returns an array of `rows` rows for each buffer that `ops` use. Those in `kept` share memory with no other."""
    used = [{field.buffer for field in astuple(op) if isinstance(field, Rows)} for op in ops]
    last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    arrays = {view.buffer: _aligned_rows(rows, widths[view.buffer]) for view in kept}
    last_use.update(dict.fromkeys(arrays, len(ops)))
    spare: defaultdict[int, list[Array]] = defaultdict(list)
    for index, buffers in enumerate(used):
        for buffer in buffers - arrays.keys():
            width = widths[buffer]
            arrays[buffer] = spare[width].pop() if spare[width] else _aligned_rows(rows, width)
        for buffer in buffers:
            if last_use[buffer] == index:
                spare[widths[buffer]].append(arrays[buffer])
    return arrays


def _aligned_rows(rows: int, width: int) -> Array:
    # An odd number of cache lines per row keeps the rows of a tile out of each other's cache sets.
    stride = (-(-width // _LINE_FLOATS) | 1) * _LINE_FLOATS
    flat = np.zeros(rows * stride + _LINE_FLOATS, np.float32)
    start = -flat.ctypes.data // flat.itemsize % _LINE_FLOATS
    return flat[start : start + rows * stride].reshape(rows, stride)[:, :width]
