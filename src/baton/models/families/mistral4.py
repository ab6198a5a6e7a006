"""Mistral 4: DeepSeek V3 with softmax routing, and scores that grow with position."""

from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Routing
from baton.models.blocks.latent import LatentAttention
from baton.models.families.deepseek import dense_then_experts
from baton.models.families.mistral import mistral_yarn
from baton.models.rope import rope_settings, score_growth


def mistral4(blocks: ModelBlocks) -> Rows:
    rope_dim = blocks.config.size("qk_rope_head_dim")
    head_dim = blocks.config.size("qk_nope_head_dim") + rope_dim
    config = blocks.defaults(
        num_experts_per_tok=4,
        max_position_embeddings=1_048_576,
        rope_parameters=mistral_yarn(rope_theta=10_000, factor=128, original_max_position_embeddings=8192),
        partial_rotary_factor=rope_dim / head_dim,
    )
    attention = LatentAttention(blocks.rope_angles(head_dim, partial=True), score_growth(rope_settings(config)))
    routing = replace(Routing.grouped(config), scoring="softmax", bias_name=None)
    return decoder(blocks, [attention] * blocks.layers, dense_then_experts(blocks, routing, 0))
