"""Phi-3 and Phi-4: Llama with fused tensors, and a rope that may be partial and may be LongRoPE."""

from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.mlp import gated_mlp
from baton.models.rope import rope_settings


def phi3(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096)
    config.refuse("attention_bias", "mlp_bias", "lm_head_bias")
    trained_tokens = config.size("original_max_position_embeddings")
    rope = rope_settings(config).replacing(original_max_position_embeddings=trained_tokens)
    # The first releases had other names for it.
    if rope.get("rope_type", str) in ("su", "yarn"):
        rope = rope.replacing(rope_type="longrope")
    blocks.configure(config.replacing(rope_scaling=rope.fields))
    # Several have a window that is wider than their context. Full pages are simpler to size and to reuse.
    context = config.size("max_position_embeddings")
    window = config.size("sliding_window", context)
    attention = Attention(Heads.of(config), rope="partial", fused_name="qkv_proj")
    mlp = replace(gated_mlp(blocks), input_names=("gate_up_proj",))
    return decoder(blocks, attention.over([window if window < context else 0] * blocks.layers), [mlp] * blocks.layers)
