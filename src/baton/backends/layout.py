"""Lays a graph's weights out in one block of shared memory, which every worker on the host maps."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import xxhash

from baton.backends.graph import Graph, WeightSpec
from baton.backends.memory import SharedMemory
from baton.backends.pieces import Piece, pieces_of, read_ahead
from baton.backends.weight import Array, Weight

_CACHE_LINE_BYTES = 64


class WeightLayout:
    """Row by row, as they are stored. A backend may pack its matrices in another way."""

    def __init__(self, graph: Graph) -> None:
        self._specs = graph.weights
        self._sizes = [spec.size_bytes if spec.use == "plain" else self._matrix_bytes(spec) for spec in self._specs]
        # Matrices lie end to end in the order of use, so that prefetching runs on from one into the next.
        order = sorted(range(len(self._sizes)), key=lambda index: graph.weights[index].use == "plain")
        padded = (-(-self._sizes[index] // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES for index in order)
        *offsets, self.total_bytes = itertools.accumulate(padded, initial=0)
        self._offsets = dict(zip(order, offsets, strict=True))

    def view(self, memory: SharedMemory, weight: int) -> Array:
        """A matrix as bytes; any other weight as itself."""
        start, spec = self._offsets[weight], self._specs[weight]
        data = memory.bytes[start : start + self._sizes[weight]]
        return data.view(np.float32).reshape(spec.shape) if spec.use == "plain" else data

    def store(self, weights: Sequence[Weight], on_progress: Callable[[int], object] = bool) -> tuple[SharedMemory, str]:
        """Returns the memory, and a digest of the values that depends neither on the layout nor on the pieces.

        `on_progress` is told how many of `total_bytes` are done.
        """
        memory, digest, done_bytes = SharedMemory.create("weights", self.total_bytes), xxhash.xxh3_128(), 0.0

        def read(piece: Piece) -> Array:
            index = piece.weight
            if not piece.some.start:
                memory.commit_as_huge_pages(self._offsets[index], self._sizes[index])
            encoding, weight = self._specs[index].encoding, weights[index]
            if encoding.groups:
                return np.ascontiguousarray(weight.stored(piece.some))
            return weight.read(encoding.dtype, piece.some)

        with closing(read_ahead(pieces_of(self._specs), read)) as pieces:
            for (index, some, _), values in pieces:
                digest.update(values.view(np.uint8).data)
                self.write(memory, index, some.start, values)
                done_bytes += self._sizes[index] * len(values) / self._specs[index].shape[0]
                on_progress(int(done_bytes))
        return memory, digest.hexdigest()

    def write(self, memory: SharedMemory, weight: int, first: int, values: Array) -> None:
        """`values` lie along the weight's first axis from `first` on, in its encoding's dtype."""
        spec, target = self._specs[weight], self.view(memory, weight)
        if spec.use == "plain":
            target[first : first + len(values)] = values
        else:
            rows = values.view(np.uint8).reshape(len(values) * math.prod(spec.shape[1:-1]), -1)
            self._write_matrix(spec, first * math.prod(spec.shape[1:-1]), rows, target)

    def _matrix_bytes(self, spec: WeightSpec) -> int:
        return spec.size_bytes

    def _write_matrix(self, spec: WeightSpec, first_row: int, rows: Array, memory: Array) -> None:
        """`rows` has a row of bytes for each output. In a bundle, they are counted on from one matrix to the next."""
        memory.reshape(-1, rows.shape[1])[first_row : first_row + len(rows)] = rows
