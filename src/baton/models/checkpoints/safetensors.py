"""A safetensors checkpoint, quantized or not."""

from pathlib import Path

from baton.backends.weight import Weight
from baton.models.checkpoints.checkpoint import Checkpoint
from baton.models.checkpoints.methods import quantization_of
from baton.models.checkpoints.tensors import FLOATS, Tensors
from baton.models.config import Config


class Safetensors(Checkpoint):
    def __init__(self, folder: Path, config: Config) -> None:
        super().__init__(config)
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
        return Weight(shape, FLOATS[tensor.dtype], tensor.expect(list(FLOATS), shape).rows)

    def transposed(self, name: str, *shape: int) -> Weight:
        if self._quantization and self._quantization.transposes and self._quantization.holds(self._tensors, name):
            return self.weight(name, *shape)
        return super().transposed(name, *shape)
