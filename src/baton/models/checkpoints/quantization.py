"""What a reader of one quantized safetensors format provides, and what most of them share."""

import re
from abc import ABC, abstractmethod

import numpy as np
import regex

from baton.backends.encoding import FLOAT32, DType, Encoding
from baton.backends.weight import Weight
from baton.models.checkpoints.scheme import Scheme
from baton.models.checkpoints.tensors import Tensors
from baton.models.config import Config

_MATCH_TIMEOUT_S = 1.0
_HEAD = re.compile(r"(.*\.)?lm_head")
# Tables, routers and convolutions.
_NOT_LINEAR = re.compile(r".*(embed[^.]*|wte|wpe|\.gate|shared_expert_gate|router(\.\w+)?|\.conv1d|\.conv\.conv)")


class Quantization(ABC):
    """A method of `quantization_config`. Making one refuses the options that Baton lacks."""

    # Whether it stores as [outputs][inputs] even what transformers holds the other way round.
    transposes = False

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def holds(self, tensors: Tensors, name: str) -> bool:
        """Whether that weight is stored quantized. The tensors tell, since the config may spell its name otherwise."""

    @abstractmethod
    def weight(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight: ...

    @abstractmethod
    def expected(self, name: str, shape: tuple[int, ...], dtype: DType) -> Encoding | None:
        """From the config alone. None if the weight is likely to be unquantized."""


class LinearQuantization(Quantization):
    """One whose config picks linear layers by their names."""

    # That most files have. None stands for the type of the unquantized weights.
    usual_scale_type: DType | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Matrices share a product only if their orders are one object.
        self._orders: dict[bytes, Weight] = {}

    @abstractmethod
    def scheme(self, module: str) -> Scheme | None: ...

    def expected(self, name: str, shape: tuple[int, ...], dtype: DType) -> Encoding | None:
        module = name.removesuffix(".weight")
        if len(shape) < 2 or _NOT_LINEAR.fullmatch(module):
            return None
        layer, fused, part = module.rpartition(".experts.")
        # Configs speak of experts one by one, and in either of two spellings.
        spelled = [f"{layer}.experts.0.{one}" for one in (part.removeprefix("gate_"), "w1")] if fused else [module]
        scheme = next(filter(None, map(self.scheme, spelled)), None)
        if scheme and scheme.ordered and len(shape) > 2:
            # Each expert has an order of its own, which a bundle cannot keep.
            return FLOAT32
        return scheme.encoding(self.usual_scale_type or dtype) if scheme else None

    def matches(self, pattern: str, module: str) -> bool:
        """From its start."""
        try:
            return bool(regex.match(pattern, module, timeout=_MATCH_TIMEOUT_S))
        except (regex.error, TimeoutError, RecursionError) as error:
            raise self.config.error(f"the pattern {pattern!r} cannot be used: {error}") from error

    def input_order(self, tensors: Tensors, name: str, scheme: Scheme, inputs: int) -> Weight | None:
        """From a tensor with each input's group. In this order, the groups are runs as in any other matrix."""
        if not scheme.ordered and name not in tensors:
            return None
        tensor = tensors[name]
        group_of, runs = tensor.expect(["I32", "I64"], (inputs,)).rows(), np.arange(inputs) // scheme.shared_inputs
        # compressed-tensors leaves -1 in a layer that was never calibrated.
        if np.array_equal(group_of, runs) or (group_of == -1).all():
            return None
        if outside := group_of[(group_of < 0) | (group_of > runs[-1])].tolist():
            raise tensor.error(f"names group {outside[0]}, but the groups are 0 to {runs[-1]}")
        if not np.array_equal(group_of[order := group_of.argsort(kind="stable")], runs):
            raise tensor.error(f"gives groups of other sizes than the {scheme.shared_inputs} that config.json implies")
        return self._orders.setdefault(order.tobytes(), Weight.constant(order.astype(np.float32)))


def is_head(module: str) -> bool:
    return bool(_HEAD.fullmatch(module))
