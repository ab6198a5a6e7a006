"""The two products of an adapter."""

import torch
from triton import cdiv

from baton.backends import graph as ops
from baton.backends.adapters import MAX_RANK
from baton.backends.torch.inputs import Step
from baton.backends.torch.kernels import adapters
from baton.backends.torch.launches.launch import Launch, Launches
from baton.backends.torch.tensors import Tensors
from baton.backends.torch.tiling import Chip

_INPUTS, _OUTPUTS = 64, 256


class AdapterLaunches(Launches):
    def __init__(self, tensors: Tensors, chip: Chip, max_rows: int) -> None:
        super().__init__(tensors, chip)
        self._narrow = torch.empty(max_rows * tensors.graph.adapts, MAX_RANK, device=tensors.device)

    def adapt(self, op: ops.Adapt, step: Step) -> list[Launch]:
        shared, inputs = (self._narrow, self._tensors.row_adapters, step.rows, op.site), op.x.width
        grid, sizes = (step.rows, cdiv(op.out.width, _OUTPUTS)), {"OUTPUTS": op.out.width, "BLOCK": _OUTPUTS}
        return [
            self._chained(adapters.down, grid[:1], *self._strided(step, op.x), *shared, INPUTS=inputs, BLOCK=_INPUTS),
            self._chained(adapters.up, grid, *self._strided(step, op.out), *shared, op.scale, INPUTS=inputs, **sizes),
        ]
