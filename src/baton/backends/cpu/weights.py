"""Packs matrices for the kernels of one instruction set."""

from baton.backends.cpu import _native
from baton.backends.graph import Graph, WeightSpec
from baton.backends.layout import WeightLayout
from baton.backends.weight import Array


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return _native.instruction_sets()


def native_matrix(spec: WeightSpec) -> _native.Matrix:
    gated, stored = spec.use == "gated", _native.WeightType["int8" if spec.int8 else spec.dtype]
    return _native.Matrix(stored, spec.shape[0] // (2 if gated else 1), spec.shape[1], gated)


class PackedLayout(WeightLayout):
    def __init__(self, graph: Graph, instruction_set: str, threads: int = 1) -> None:
        self._machine = _native.Machine(instruction_set, threads)
        super().__init__(graph)

    def _matrix_bytes(self, spec: WeightSpec) -> int:
        return self._machine.packed_bytes(native_matrix(spec))

    def _write_matrix(self, spec: WeightSpec, values: Array, memory: Array) -> None:
        self._machine.pack(native_matrix(spec), values, memory)
