"""A safetensors checkpoint, quantized or not."""

from pathlib import Path

from baton.backends.weight import Weight
from baton.models.checkpoints.checkpoint import Checkpoint
from baton.models.checkpoints.methods import quantization_of
from baton.models.checkpoints.tensors import FLOATS, Tensors
from baton.models.config import Config


class Safetensors(Checkpoint):
    def __init__(self, folder: Path, config: Config, check_finite: bool = False) -> None:
        super().__init__(config)
        self._check_finite = check_finite
        self._quantization = quantization_of(config)
        self._tensors = Tensors(folder)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or bool(self._quantization and self._quantization.holds(self._tensors, name))

    def weight(self, name: str, *shape: int) -> Weight:
        if self._quantization and len(shape) > 1 and self._quantization.holds(self._tensors, name):
            return self._quantization.weight(self._tensors, name, shape)
        tensor = self._tensors[name]
        if tensor.dtype not in FLOATS:
            known = "Baton loads BF16, F16 and F32 weights, and those that quantization_config describes"
            raise tensor.error(f"is {tensor.dtype}; {known}")
        tensor.expect(list(FLOATS), shape)
        return Weight(shape, FLOATS[tensor.dtype], tensor.finite_rows if self._check_finite else tensor.rows)

    def transposed(self, name: str, *shape: int) -> Weight:
        if self._quantization and self._quantization.transposes and self._quantization.holds(self._tensors, name):
            return self.weight(name, *shape)
        return super().transposed(name, *shape)
