"""A GGUF file's rope, as `rope_parameters`."""

from typing import Any

from baton.models.checkpoints.gguf.metadata import Metadata

DIVISOR_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"


def rope_parameters(metadata: Metadata, head_dim: int) -> dict[str, Any]:
    rotated, context = metadata.size("rope.dimension_count", head_dim), metadata.size("context_length")
    factor = metadata.optional("rope.scaling.factor", float) or metadata.optional("rope.scale_linear", float) or 1.0
    scaling = metadata.get("rope.scaling.type", str, "linear")
    plain = {
        "rope_type": "default",
        "rope_theta": metadata.get("rope.freq_base", float, 10_000.0),
        # The product with the head's width is rounded down.
        "partial_rotary_factor": 1.0 if rotated == head_dim else (rotated + 0.5) / head_dim,
        "original_max_position_embeddings": metadata.optional("rope.scaling.original_context_length", int) or context,
    }
    fixed, short, long = (metadata.divisors(name, rotated // 2) for name in DIVISOR_TENSORS)
    stretches = scaling != "none" and factor != 1
    if (fixed or short) and stretches:
        raise metadata.header.error("rope.scaling.factor beside a tensor of the rope's factors is not supported")
    if short:
        scale = metadata.get("rope.scaling.attn_factor", float, 1.0)
        return plain | {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": scale}
    # Llama 3's and Gemma 4's scalings are stored as their results. That is a LongRoPE with one set of factors.
    if fixed:
        same = {"short_factor": fixed, "long_factor": fixed, "original_max_position_embeddings": context}
        return plain | same | {"rope_type": "longrope", "attention_factor": 1.0}
    if scaling not in ("none", "linear", "yarn"):
        raise metadata.header.error(f"rope.scaling.type={scaling!r} is not supported without a tensor of its factors")
    stated = _yarn(metadata) if scaling == "yarn" else {}
    return plain | stated | {"rope_type": scaling, "factor": factor} if stretches else plain


def _yarn(metadata: Metadata) -> dict[str, Any]:
    if metadata.get("rope.scaling.yarn_ext_factor", float, 1.0) != 1:
        raise metadata.header.error("rope.scaling.yarn_ext_factor is not supported")
    stated = {
        "attention_factor": metadata.optional("rope.scaling.yarn_attn_factor", float),
        "beta_fast": metadata.optional("rope.scaling.yarn_beta_fast", float),
        "beta_slow": metadata.optional("rope.scaling.yarn_beta_slow", float),
        "truncate": metadata.optional("rope.scaling.yarn_truncate", bool),
    }
    return {name: value for name, value in stated.items() if value is not None}
