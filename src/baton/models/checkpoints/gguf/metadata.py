"""What a GGUF file says about its architecture. A key that nothing reads may change the model, so it is refused."""

from typing import Any, TypeVar

import numpy as np

from baton.backends.weight import Weight
from baton.models.checkpoints.gguf.header import Header
from baton.models.config import Config

T = TypeVar("T")
# They repeat what the tensors show, or are about other towers than the text model.
_HARMLESS = ("vocab_size", "tensor_data_layout", "rope.dimension_sections", "rope.scaling.finetuned")
_HARMLESS_GROUPS = ("vision.", "audio.", "mm.", "deepstack_mapping")
_NEUTRAL = {"attention.causal": True, "expert_group_count": 1, "expert_group_used_count": 1, "expert_weights_scale": 1}
_MOST_NUMBERS = 65_536


def section(header: Header, prefix: str) -> Config:
    """The keys that begin with `prefix`, without it."""
    found = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    plain = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in found.items()}
    return Config(plain, header.source)


class Metadata:
    """Keys are given without the architecture's name."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.header = header
        self._architecture = architecture
        self._keys = section(header, f"{architecture}.")
        self._read: set[str] = set()
        # Prediction heads are stored as further layers.
        self.layers = self._keys.layer_count("block_count") - self._keys.count("nextn_predict_layers", 0)
        self.ignore("block_count", "nextn_predict_layers")
        if self.layers < 1:
            raise header.error("nextn_predict_layers leaves the model no layers")

    def optional(self, key: str, kind: type[T]) -> T | None:
        self.ignore(key)
        return self._keys.optional(key, kind)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self.ignore(key)
        return self._keys.get(key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        self.ignore(key)
        return self._keys.size(key, default)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        if not isinstance(values := self._keys.fields.get(key), list):
            return [self.size(key, default)] * self.layers
        if len(values) < self.layers or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.header.error(f"{key} must have a count for each of the {self.layers} layers")
        self.ignore(key)
        return values[: self.layers]

    def marks(self, key: str, period: int) -> list[bool]:
        """Of layers. Without a list, all are marked but the last of each period, which the key may give."""
        if isinstance(self._keys.fields.get(key), list):
            return list(map(bool, self.by_layer(key)))
        period = self.size(key, period)
        return [(index + 1) % period > 0 for index in range(self.layers)]

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def has(self, *endings: str) -> bool:
        """Whether a tensor's name has one of these."""
        return any(name.endswith(endings) for name in self.header.tensors)

    def rows(self, name: str) -> int:
        if name not in self.header.tensors:
            raise self.header.error(f"it has no tensor {name}")
        return self.header.tensors[name].shape[0]

    def divisors(self, name: str, count: int) -> list[float] | None:
        """Of the rope's frequencies, which are stored as a tensor. They are ones until the file is downloaded."""
        if (tensor := self.header.tensors.get(name)) is None:
            return None
        if tensor.shape != (count,) or count > _MOST_NUMBERS:
            raise self.header.error(f"{name} has shape {list(tensor.shape)}, but the metadata implies {[count]}")
        if tensor.path is None:
            return [1.0] * count
        values = Weight((1, count), tensor.type.encoding, lambda _: tensor.type.rows(tensor.read(0, 1))).read("float32")
        if not (values > 0).all():
            raise self.header.error(f"{name} must hold positive numbers")
        return list(values[0].tolist())

    def refuse_unread(self) -> None:
        for key, value in self._keys.fields.items():
            if key not in self._read and not _changes_nothing(key, value):
                setting = f"{self._architecture}.{key}={repr(value)[:60]}"
                raise self.header.error(f"{setting} is not supported")


def _changes_nothing(key: str, value: Any) -> bool:
    if key in _HARMLESS or key.startswith(_HARMLESS_GROUPS):
        return True
    return bool(value == _NEUTRAL.get(key, 0)) or (key != "attention.causal" and value == 0)
