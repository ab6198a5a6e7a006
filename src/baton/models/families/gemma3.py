"""Gemma 3's text model: window and full layers with ropes of their own, and a norm on each side of every block."""

from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.base import FULL, SLIDING, ModelBlocks
from baton.models.blocks.decoder import layered_model, normed_after
from baton.models.blocks.mlp import Mlp
from baton.models.families.qwen import normed_attention
from baton.models.rope import rope_settings

# The configs of the larger models list only what differs from these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def gemma3(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(**_DEFAULTS)
    config.refuse("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    # In the older spelling, `rope_theta` and `rope_scaling` are for the full layers alone.
    local = config.replacing(rope_scaling=None, rope_theta=config.fields.get("rope_local_base_freq"))
    full = config.replacing(rope_theta=config.positive("rope_theta", 1e6))
    ropes = {FULL: rope_settings(full).fields, SLIDING: rope_settings(local, SLIDING).fields}
    blocks.configure(config.replacing(rope_scaling=ropes))
    blocks.epsilon, blocks.norm_offset = config.positive("rms_norm_eps", 1e-6), 1.0
    # Some releases of transformers save it with the underscore.
    period = config.size("sliding_window_pattern", config.size("_sliding_window_pattern", 6))
    windows = blocks.windows([(index + 1) % period > 0 for index in range(blocks.layers)])
    attention = replace(normed_attention(config), scale=config.positive("query_pre_attn_scalar", 256) ** -0.5)
    mlp = Mlp(config.size("intermediate_size"), blocks.activation("hidden_activation", "gelu_pytorch_tanh"))
    layers = [
        {
            "input_layernorm": normed_after(one, "post_attention_layernorm"),
            "pre_feedforward_layernorm": normed_after(mlp, "post_feedforward_layernorm"),
        }
        for one in attention.over(windows)
    ]
    return layered_model(blocks, layers, embedding_scale=config.size("hidden_size") ** 0.5)
