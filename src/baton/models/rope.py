"""Rotary position frequencies, from either way that configs spell them."""

import math
from collections.abc import Callable

import numpy as np

from baton.backends.weight import Array, Weight
from baton.models.config import Config


def rope_settings(config: Config, layer_type: str = "full_attention", default_theta: float = 10_000.0) -> Config:
    """Joins `rope_parameters`, which may be given per layer type, or `rope_scaling`, with the top-level fields."""
    given = config.section("rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters")
    if given.fields.keys() & {"full_attention", "sliding_attention"}:
        given = given.section(layer_type)
    defaults = {
        "rope_theta": config.positive("rope_theta", default_theta),
        "partial_rotary_factor": config.positive("partial_rotary_factor", 1.0),
        "max_position_embeddings": config.optional("max_position_embeddings", int),
        "original_max_position_embeddings": config.optional("original_max_position_embeddings", int)
        or config.optional("max_position_embeddings", int),
        "rope_type": given.get("type", str, "default"),
    }
    present = {name: value for name, value in given.fields.items() if value is not None}
    return Config(defaults | present, "config.json: rope")


def rope_frequencies(settings: Config, head_dim: int) -> tuple[Weight, float]:
    """The frequencies, and the factor on the cosines and sines."""
    rope_type = settings.get("rope_type", str)
    if rope_type not in _SCALINGS:
        raise settings.error(f"type {rope_type!r} is not supported; the supported types are {', '.join(_SCALINGS)}")
    if settings.positive("partial_rotary_factor") != 1 or head_dim % 2:
        raise settings.error("rotating only a part of each head (partial_rotary_factor) is not supported")
    if settings.positive("rope_theta") <= 1:
        raise settings.error("rope_theta must be more than 1")
    plain = settings.positive("rope_theta") ** (-np.arange(0, head_dim, 2) / head_dim)
    frequencies, scale = _SCALINGS[rope_type](plain, settings)
    return Weight.constant(frequencies), scale


def stretched_length(settings: Config) -> int:
    """The context that YaRN stretches to, which configs often leave out of `max_position_embeddings`; else 0."""
    if settings.get("rope_type", str) != "yarn":
        return 0
    return int(settings.size("original_max_position_embeddings") * _yarn_factor(settings))


def _slow_down(plain: Array, factor: float, share: Array) -> Array:
    return np.asarray(plain * (1 + (1 / factor - 1) * share.clip(0, 1)))


def _llama3(plain: Array, settings: Config) -> tuple[Array, float]:
    turns = plain * settings.size("original_max_position_embeddings") / (2 * math.pi)
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    return _slow_down(plain, settings.positive("factor"), (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn_factor(settings: Config) -> float:
    if settings.optional("factor", float) is None:
        return settings.size("max_position_embeddings") / settings.size("original_max_position_embeddings")
    return settings.positive("factor")


def _yarn(plain: Array, settings: Config) -> tuple[Array, float]:
    factor, context = _yarn_factor(settings), settings.size("original_max_position_embeddings")

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(context / (2 * math.pi * times), settings.positive("rope_theta"))

    def magnitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(settings.optional("beta_fast", float) or 32)
    last = pair_that_turns(settings.optional("beta_slow", float) or 1)
    if settings.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    share = (np.arange(len(plain)) - first) / (last - first or 0.001)
    above, below = settings.optional("mscale", float), settings.optional("mscale_all_dim", float)
    scale = magnitude(above) / magnitude(below) if above and below else magnitude(1)
    return _slow_down(plain, factor, share), settings.positive("attention_factor", scale)


_SCALINGS: dict[str, Callable[[Array, Config], tuple[Array, float]]] = {
    "default": lambda plain, _: (plain, 1.0),
    "linear": lambda plain, settings: (plain / settings.positive("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
