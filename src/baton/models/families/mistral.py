"""Mistral: Llama with a window on every layer. Mixtral adds experts, and Ministral 3 scores that grow with position."""

from typing import Any

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Experts, Routing
from baton.models.blocks.mlp import gated_mlp
from baton.models.rope import rope_settings, score_growth


def mistral(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(num_key_value_heads=8, sliding_window=4096)
    return decoder(blocks, _windowed(blocks, Attention(Heads.of(config))), [gated_mlp(blocks)] * blocks.layers)


def mixtral(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        num_key_value_heads=8,
        num_local_experts=8,
        num_experts_per_tok=2,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        max_position_embeddings=131_072,
    )
    routing = Routing.of(config.aliased(num_local_experts="num_experts"), "num_local_experts")
    experts = Experts(routing, config.size("intermediate_size"), blocks.activation(), name="block_sparse_moe")
    return decoder(blocks, _windowed(blocks, Attention(Heads.of(config))), [experts] * blocks.layers)


def ministral3(blocks: ModelBlocks) -> Rows:
    rope = mistral_yarn(rope_theta=1e6, factor=16, original_max_position_embeddings=16_384)
    config = blocks.defaults(
        num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5, rope_parameters=rope, max_position_embeddings=262_144
    )
    attention = Attention(Heads.of(config), growth=score_growth(rope_settings(config)))
    return decoder(blocks, _windowed(blocks, attention), [gated_mlp(blocks)] * blocks.layers)


def mistral_yarn(**fields: float) -> dict[str, Any]:
    return {"rope_type": "yarn", "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1, **fields}


def _windowed(blocks: ModelBlocks, attention: Attention) -> list[Attention]:
    return attention.over(blocks.windows([blocks.config.fields.get("sliding_window") is not None] * blocks.layers))
