"""One launch of a kernel, and what the makers of launches share."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

import triton

from baton.backends.graph import Rows
from baton.backends.torch.inputs import Step
from baton.backends.torch.tensors import Tensors
from baton.backends.torch.tiling import Chip

# The interpreter cannot run on two threads at once.
_turn = threading.Lock() if triton.knobs.runtime.interpret else contextlib.nullcontext()


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    @staticmethod
    def of(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> "Launch":
        # Fusing a multiply with an add is left to no compiler, which could do it in one variant and not in another.
        options = {"enable_fp_fusion": False, "launch_pdl": constants.get("CHAINED", False)}
        return Launch(kernel, grid, arguments, constants | options)

    def __call__(self) -> None:
        with _turn:
            self.kernel[self.grid](*self.arguments, **self.constants)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)


class Launches:
    def __init__(self, tensors: Tensors, chip: Chip) -> None:
        self._tensors, self._weights, self._chip = tensors, tensors.weights, chip

    def _chained(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Launch:
        return Launch.of(kernel, grid, *arguments, **constants, CHAINED=self._chip.chains)

    def _strided(self, step: Step, *views: Rows | None) -> list[Any]:
        tensors = [self._tensors.rows(rows, step.rows) if rows else None for rows in views]
        return [argument for one in tensors for argument in (one, 0 if one is None else one.stride(0))]
