"""Baton serves language models with prefill and decode on separate workers.

The names in `__all__` are the public Python interface. The subpackages are internal.
"""

from typing import TYPE_CHECKING, Any

from baton.core.errors import BatonError, GenerationError, InvalidRequestError, StartupError
from baton.core.params import SamplingParams

if TYPE_CHECKING:
    from baton.serve.llm import LLM, Completion, LoRARequest

__all__ = [
    "LLM",
    "BatonError",
    "Completion",
    "GenerationError",
    "InvalidRequestError",
    "LoRARequest",
    "SamplingParams",
    "StartupError",
]


def __getattr__(name: str) -> Any:
    # On demand, so that workers and the simulator do not import the whole engine.
    if name not in __all__:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    from baton.serve import llm

    return getattr(llm, name)
