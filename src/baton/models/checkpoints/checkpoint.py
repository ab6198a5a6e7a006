"""What a family sees of a checkpoint, whatever its format."""

from abc import ABC, abstractmethod

from baton.backends.encoding import BFLOAT16, FLOAT32
from baton.backends.weight import Array, Weight
from baton.core.errors import StartupError
from baton.models.checkpoints.methods import quantization_of
from baton.models.config import Config


class Checkpoint(ABC):
    """Fields and tensors have the names that transformers gives them."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def weight(self, name: str, *shape: int) -> Weight:
        """In its stored encoding. Raises StartupError if it is missing or has another shape."""

    def transposed(self, name: str, *shape: int) -> Weight:
        """What transformers stores as [inputs][outputs]. `shape` and the result end in [outputs][inputs].

        Quantized formats store it that way round already.
        """
        stored = self.weight(name, *shape[:-2], shape[-1], shape[-2])
        if len(shape) == 2:
            return stored.transposed()
        return stored.rearranged_within(lambda some: some.swapaxes(-1, -2), shape)

    def first_name(self, *names: str) -> str:
        """The name under which a tensor is stored, of several that it may have."""
        return self.first_prefix("", *names)

    def first_prefix(self, name: str, *prefixes: str) -> str:
        """The prefix under which `name` is stored. It depends on which class saved the checkpoint."""
        return next((prefix for prefix in prefixes if prefix + name in self), prefixes[0])


class Outline(Checkpoint):
    """Stands in for the weights where only the config is at hand. It has every tensor, and none can be read."""

    def __init__(self, config: Config, *, quantized: bool = True) -> None:
        """Without `quantized`, it is the model as it was before any quantization that the config tells of."""
        super().__init__(config)
        self._quantization = quantization_of(config) if quantized else None

    def __contains__(self, name: str) -> bool:
        """Only what is optional is asked about."""
        return False

    def weight(self, name: str, *shape: int) -> Weight:
        def read(_: slice) -> Array:
            raise StartupError(f"{name} was not loaded")

        fields = {**self.config.section("text_config").fields, **self.config.fields}
        stated = fields.get("dtype") or fields.get("torch_dtype")
        plain = FLOAT32 if stated == "float32" else BFLOAT16
        quantized = self._quantization and self._quantization.expected(name, shape, plain.dtype)
        return Weight(shape, quantized or plain, read)

    def transposed(self, name: str, *shape: int) -> Weight:
        kept = self._quantization and self._quantization.transposes
        return self.weight(name, *shape) if kept else super().transposed(name, *shape)
