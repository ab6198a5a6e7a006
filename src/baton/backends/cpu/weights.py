"""Packs a graph's weights into one block of shared memory, which every worker on the host maps."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import xxhash

from baton.backends.cpu import _native
from baton.backends.cpu.memory import SharedMemory
from baton.backends.graph import Graph, WeightId, WeightSpec
from baton.backends.weight import Array, Weight

_CACHE_LINE_BYTES = 64


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return _native.instruction_sets()


def native_matrix(spec: WeightSpec) -> _native.Matrix:
    gated, stored = spec.use == "gated", _native.WeightType["int8" if spec.int8 else spec.dtype]
    return _native.Matrix(stored, spec.shape[0] // (2 if gated else 1), spec.shape[1], gated)


class WeightLayout:
    """Where each weight lies. It depends on the graph and the instruction set alone."""

    def __init__(self, graph: Graph, machine: _native.Machine) -> None:
        self._specs = graph.weights
        self._sizes = [
            4 * math.prod(spec.shape) if spec.use == "plain" else machine.packed_bytes(native_matrix(spec))
            for spec in graph.weights
        ]
        # Matrices lie end to end in the order of use, so that prefetching runs on from one into the next.
        order = sorted(range(len(self._sizes)), key=lambda index: graph.weights[index].use == "plain")
        padded = (-(-self._sizes[index] // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES for index in order)
        *offsets, self.total_bytes = itertools.accumulate(padded, initial=0)
        self._offsets = dict(zip(order, offsets, strict=True))

    def view(self, memory: SharedMemory, weight: WeightId) -> Array:
        """A packed matrix as bytes; any other weight as itself."""
        start, spec = self._offsets[weight], self._specs[weight]
        data = memory.bytes[start : start + self._sizes[weight]]
        return data.view(np.float32).reshape(spec.shape) if spec.use == "plain" else data


def packed_bytes(graph: Graph, instruction_set: str) -> int:
    return WeightLayout(graph, _native.Machine(instruction_set, 1)).total_bytes


def pack_weights(
    graph: Graph, weights: Sequence[Weight], instruction_set: str, threads: int
) -> tuple[SharedMemory, str]:
    """Returns the memory, and a digest of the values that does not depend on the instruction set."""
    machine = _native.Machine(instruction_set, threads)
    layout = WeightLayout(graph, machine)
    memory = SharedMemory.create("weights", layout.total_bytes)
    memory.commit_as_huge_pages()
    digest = xxhash.xxh3_128()
    for index, (spec, weight) in enumerate(zip(graph.weights, weights, strict=True)):
        values = weight.read(spec.dtype)
        digest.update(values.view(np.uint8).data)
        if spec.use == "plain":
            layout.view(memory, index)[...] = values
        else:
            machine.pack(native_matrix(spec), values.view(np.uint8), layout.view(memory, index))
    return memory, digest.hexdigest()
