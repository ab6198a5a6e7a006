"""Qwen2 and 2.5 (Llama with biases on q, k and v) and Qwen3 (a norm on each head of q and k), also with experts."""

from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import Block, ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Experts, Routing
from baton.models.blocks.mlp import gated_mlp
from baton.models.config import Config


def qwen2(blocks: ModelBlocks) -> Rows:
    attention = Attention(Heads.of(blocks.defaults(num_key_value_heads=32)), qkv_bias=True)
    return decoder(blocks, attention.over(_windows(blocks)), [gated_mlp(blocks)] * blocks.layers)


def qwen3(blocks: ModelBlocks) -> Rows:
    attention = normed_attention(blocks.defaults(num_key_value_heads=32, head_dim=128))
    return decoder(blocks, attention.over(_windows(blocks)), [gated_mlp(blocks)] * blocks.layers)


def qwen3_moe(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(num_key_value_heads=4, num_experts_per_tok=8, max_position_embeddings=32_768)
    windows = blocks.windows([_slides(config)] * blocks.layers)
    return decoder(blocks, normed_attention(config).over(windows), sparse_feeds(blocks, experts(blocks)))


def normed_attention(config: Config) -> Attention:
    bias = config.get("attention_bias", bool, False)
    return Attention(Heads.of(config), qkv_bias=bias, output_bias=bias, qk_norm="each head")


def experts(blocks: ModelBlocks) -> Experts:
    config = blocks.config.aliased(num_experts="num_local_experts")
    routing = replace(Routing.of(config, "num_experts"), normalized=config.get("norm_topk_prob", bool, False))
    return Experts(routing, config.size("moe_intermediate_size"), blocks.activation())


def sparse_feeds(blocks: ModelBlocks, sparse: Experts) -> list[Block]:
    dense, step = blocks.config.get("mlp_only_layers", set[int], set()), blocks.config.size("decoder_sparse_step", 1)
    return [gated_mlp(blocks) if index in dense or (index + 1) % step else sparse for index in range(blocks.layers)]


def _slides(config: Config) -> bool:
    return config.get("use_sliding_window", bool, False) and not config.is_null("sliding_window")


def _windows(blocks: ModelBlocks) -> list[int]:
    if not _slides(blocks.config):
        return [0] * blocks.layers
    # Despite its name, this is how many layers come before the first window.
    full_layers = blocks.config.get("max_window_layers", int, 28)
    return blocks.windows([index >= full_layers for index in range(blocks.layers)])
