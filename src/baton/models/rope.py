"""Rotary position frequencies, from either way that configs spell them."""

import math
from collections.abc import Callable

import numpy as np

from baton.backends.builder import ScaleGrowth
from baton.backends.weight import Array, Weight
from baton.models.config import MOST_TOKENS, Config

_WIDEST_HEAD = 65_536


def rope_settings(config: Config, layer_type: str = "full_attention", served_tokens: int | None = None) -> Config:
    """Joins `rope_parameters`, which may be given per layer type, or `rope_scaling`, with the top-level fields."""
    given = config.section("rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters")
    if given.fields.keys() & {"full_attention", "sliding_attention"}:
        given = given.section(layer_type)
    defaults = {
        "rope_theta": config.positive("rope_theta", 10_000.0),
        "partial_rotary_factor": config.positive("partial_rotary_factor", 1.0),
        "max_position_embeddings": config.optional("max_position_embeddings", int),
        "original_max_position_embeddings": config.optional("original_max_position_embeddings", int)
        or config.optional("max_position_embeddings", int),
        "rope_type": given.get("type", str, "default"),
    }
    present = {name: value for name, value in given.fields.items() if value is not None}
    return Config(defaults | present | {"served_tokens": served_tokens}, f"{config.source}: rope")


def rope_frequencies(settings: Config, head_dim: int, partial: bool) -> tuple[Weight, float]:
    """The frequencies, and the factor on the cosines and sines."""
    rope_type = settings.get("rope_type", str)
    if rope_type not in _SCALINGS:
        raise settings.error(f"type {rope_type!r} is not supported; the supported types are {', '.join(_SCALINGS)}")
    if head_dim > _WIDEST_HEAD:
        raise settings.error(f"a head has {head_dim} columns; the limit is {_WIDEST_HEAD}")
    # A proportional rope spans the whole head, and stops its slowest pairs instead.
    share = 1 if rope_type == "proportional" else settings.positive("partial_rotary_factor")
    if share != 1 and not partial:
        raise settings.error("this family does not rotate only a part of each head (partial_rotary_factor)")
    width = int(head_dim * min(share, 2))
    if width % 2 or not 0 < width <= head_dim:
        raise settings.error(f"cannot rotate {width} columns of a head of {head_dim} in pairs (partial_rotary_factor)")
    if settings.positive("rope_theta") <= 1:
        raise settings.error("rope_theta must be more than 1")
    plain = settings.positive("rope_theta") ** (-np.arange(0, width, 2) / width)
    frequencies, scale = _SCALINGS[rope_type](plain, settings)
    return Weight.constant(frequencies), scale


def context_length(settings: Config, stated: int | None) -> int | None:
    """Configs often leave YaRN's stretch out of the length that they state, and LongRoPE's short factors end early."""
    rope_type = settings.get("rope_type", str)
    if rope_type == "yarn":
        return max(stated or 0, int(settings.size("original_max_position_embeddings") * _stretch(settings))) or None
    if rope_type == "longrope" and not _serves_long(settings):
        return settings.size("original_max_position_embeddings")
    return stated


def yarn_score_scale(settings: Config) -> float:
    """What latent attention multiplies its scores by, for the columns that the rope does not reach too."""
    strength = settings.optional("mscale_all_dim", float)
    if not strength or settings.get("rope_type", str) == "default":
        return 1.0
    magnitude = _magnitude(_stretch(settings), strength)
    return magnitude * magnitude


def score_growth(settings: Config) -> ScaleGrowth:
    rate = settings.get("llama_4_scaling_beta", float, 0.0)
    if not 0 <= rate < math.inf:
        raise settings.error(f"llama_4_scaling_beta must be 0 or more, not {rate}")
    return ScaleGrowth(rate, settings.size("original_max_position_embeddings", most=MOST_TOKENS))


def _slow_down(plain: Array, factor: float, share: Array) -> Array:
    return np.asarray(plain * (1 + (1 / factor - 1) * share.clip(0, 1)))


def _llama3(plain: Array, settings: Config) -> tuple[Array, float]:
    turns = plain * settings.size("original_max_position_embeddings") / (2 * math.pi)
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    return _slow_down(plain, settings.positive("factor"), (high - turns) / max(high - low, 1e-9)), 1.0


def _stretch(settings: Config) -> float:
    if settings.optional("factor", float) is None:
        return settings.size("max_position_embeddings") / settings.size("original_max_position_embeddings")
    return settings.positive("factor")


def _magnitude(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _yarn(plain: Array, settings: Config) -> tuple[Array, float]:
    factor, context = _stretch(settings), settings.size("original_max_position_embeddings")

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(context / (2 * math.pi * times), settings.positive("rope_theta"))

    first = pair_that_turns(settings.optional("beta_fast", float) or 32)
    last = pair_that_turns(settings.optional("beta_slow", float) or 1)
    if settings.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    share = (np.arange(len(plain)) - first) / (last - first or 0.001)
    above, below = settings.optional("mscale", float), settings.optional("mscale_all_dim", float)
    scale = _magnitude(factor, above) / _magnitude(factor, below) if above and below else _magnitude(factor, 1)
    return _slow_down(plain, factor, share), settings.positive("attention_factor", scale)


def _serves_long(settings: Config) -> bool:
    return settings.get("served_tokens", int, 0) > settings.size("original_max_position_embeddings")


def _longrope(plain: Array, settings: Config) -> tuple[Array, float]:
    """One set of factors serves every length. A switch as a sequence grows would tie its answer to chunking."""
    settings.refuse("short_mscale", "long_mscale")
    field = "long_factor" if _serves_long(settings) else "short_factor"
    factors = np.array(settings.get(field, list[float]))
    if factors.shape != plain.shape or not (factors > 0).all():
        raise settings.error(f"{field} must hold {len(plain)} positive numbers")
    growth = math.log(max(_stretch(settings), 1), max(settings.size("original_max_position_embeddings"), 2))
    return plain / factors, settings.positive("attention_factor", math.sqrt(1 + growth))


def _proportional(plain: Array, settings: Config) -> tuple[Array, float]:
    turning = np.arange(len(plain)) < int(min(settings.positive("partial_rotary_factor"), 1) * len(plain))
    return plain * turning / settings.positive("factor", 1.0), 1.0


_SCALINGS: dict[str, Callable[[Array, Config], tuple[Array, float]]] = {
    "default": lambda plain, _: (plain, 1.0),
    "linear": lambda plain, settings: (plain / settings.positive("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
