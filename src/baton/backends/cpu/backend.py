"""The native kernels of one instruction set, as a backend."""

from types import SimpleNamespace

import numpy as np
from msgspec.structs import asdict

from baton.backends.backend import Backend
from baton.backends.cpu import _native
from baton.backends.cpu.executor import CpuExecutor
from baton.backends.executor import Capacity
from baton.backends.graph import Graph, WeightSpec
from baton.backends.layout import WeightLayout
from baton.backends.memory import SharedMemory
from baton.backends.weight import Array

# Those that this processor runs, fastest first.
instruction_sets = _native.instruction_sets


class NativeBackend(Backend, frozen=True):
    name = "native"
    ops = _native.ops()
    encodings = _native.encodings()

    def layout(self, graph: Graph, threads: int = 1) -> WeightLayout:
        return _PackedLayout(graph, _native.Machine(self.kernels, threads))

    def start(self, graph: Graph, weights: SharedMemory, capacity: Capacity, device: str, threads: int) -> CpuExecutor:
        layout = self.layout(graph)
        views = ((spec, layout.view(weights, index)) for index, spec in enumerate(graph.weights))
        operands = [view if spec.use == "plain" else _matrix(spec, view) for spec, view in views]
        return CpuExecutor(graph, operands, capacity, _native.Machine(self.kernels, threads))


def _matrix(spec: WeightSpec, memory: Array) -> SimpleNamespace:
    """The fields of `Matrix` in native/ops.h."""
    gated, (count, rows, inputs) = spec.use == "gated", (1, *spec.shape)[-3:]
    sizes = {"count": count, "outputs": rows // 2 if gated else rows, "inputs": inputs}
    encoding, uses = spec.encoding, {"gated": gated, "multiplied": spec.use != "table"}
    groups = encoding.groups and SimpleNamespace(bits=encoding.bits, **asdict(encoding.groups))
    return SimpleNamespace(data=memory, type=encoding.kind, groups=groups, **sizes, **uses)


class _PackedLayout(WeightLayout):
    def __init__(self, graph: Graph, machine: _native.Machine) -> None:
        self._machine = machine
        super().__init__(graph)

    def _matrix_bytes(self, spec: WeightSpec) -> int:
        return self._machine.packed_bytes(_matrix(spec, np.empty(0, np.uint8)))

    def _write_matrix(self, spec: WeightSpec, first_row: int, rows: Array, memory: Array) -> None:
        self._machine.pack(_matrix(spec, memory), first_row, rows)
