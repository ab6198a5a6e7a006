"""Granite: Llama with a multiplier at each junction. Some have experts, and Granite 4 has Mamba2 layers too."""

from collections.abc import Sequence
from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import Block, ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Experts, Routing
from baton.models.blocks.mlp import Mlp, gated_mlp
from baton.models.blocks.recurrent import Mamba
from baton.models.config import Config

# transformers has used two names for each.
_MAMBA = "mamba", "linear_attention"
_ATTENTION = "attention", "full_attention"


def granite(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(max_position_embeddings=2048)
    mlp = gated_mlp(blocks, bias=config.get("mlp_bias", bool, False))
    return _multiplied(blocks, [_attention(config)] * blocks.layers, mlp)


def granite_moe(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(max_position_embeddings=2048)
    return _multiplied(blocks, [_attention(config)] * blocks.layers, _experts(blocks))


def granite_hybrid(blocks: ModelBlocks) -> Rows:
    config = blocks.config
    field = "layers_block_type" if config.fields.get("layer_types") is None else "layer_types"
    types = blocks.layer_types(["mamba"] * blocks.layers, _MAMBA + _ATTENTION, field)
    rotates = config.optional("position_embedding_type", str) == "rope"
    attention = replace(_attention(config), rope="whole" if rotates else "none")
    mixers: list[Block] = [_mamba(config) if kind in _MAMBA else attention for kind in types]
    width = config.size("shared_intermediate_size", 1024)
    shared = Mlp(width, blocks.activation(), name="shared_mlp")
    shared = replace(shared, input_names=("input_linear",), output_name="output_linear")
    has_experts = config.count("num_local_experts", 8) > 0
    return _multiplied(blocks, mixers, replace(_experts(blocks), shared=shared) if has_experts else shared)


def _multiplied(blocks: ModelBlocks, mixers: Sequence[Block], feed: Block) -> Rows:
    blocks.residual_scale = blocks.config.positive("residual_multiplier", 1.0)
    scale, divisor = blocks.config.positive("embedding_multiplier", 1.0), blocks.config.positive("logits_scaling", 1.0)
    return decoder(blocks, mixers, [feed] * blocks.layers, embedding_scale=scale, logit_scale=1 / divisor)


def _attention(config: Config) -> Attention:
    bias, scale = config.get("attention_bias", bool, False), config.positive("attention_multiplier", 1.0)
    return Attention(Heads.of(config), scale=scale, qkv_bias=bias, output_bias=bias)


def _experts(blocks: ModelBlocks) -> Experts:
    config = blocks.defaults(num_local_experts=8, num_experts_per_tok=2)
    routing = Routing.of(config, "num_local_experts")
    return Experts(routing, config.size("intermediate_size"), blocks.activation(), name="block_sparse_moe")


def _mamba(config: Config) -> Mamba:
    heads, width = config.size("mamba_n_heads", 128), config.size("mamba_expand", 2) * config.size("hidden_size")
    if width % heads:
        raise config.error(f"a Mamba layer of width {width} cannot be shared among mamba_n_heads={heads} heads")
    return Mamba(
        "mamba",
        heads=heads,
        head_dim=width // heads,
        groups=config.size("mamba_n_groups", 1),
        state_size=config.size("mamba_d_state", 256),
        conv_taps=config.size("mamba_d_conv", 4),
        conv_bias=config.get("mamba_conv_bias", bool, True),
        projection_bias=config.get("mamba_proj_bias", bool, False),
    )
