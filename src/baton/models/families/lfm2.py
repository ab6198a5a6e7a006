"""LFM2: short gated convolutions between a few attention layers, with dense blocks or experts after each."""

from collections.abc import Sequence
from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import FULL, Block, ModelBlocks
from baton.models.blocks.decoder import layered_model
from baton.models.blocks.experts import Experts, Routing
from baton.models.blocks.mlp import Mlp
from baton.models.blocks.recurrent import ShortConvolution


def lfm2(blocks: ModelBlocks) -> Rows:
    config = blocks.config.aliased(intermediate_size="block_ff_dim")
    config.expect(block_use_swiglu=True)
    width = config.size("intermediate_size")
    if config.get("block_auto_adjust_ff_dim", bool, True):
        width = 2 * width // 3
        if not config.is_null("block_ffn_dim_multiplier"):
            multiple = config.size("block_multiple_of", 256)
            width = -(-int(width * config.positive("block_ffn_dim_multiplier", 1.0)) // multiple) * multiple
    if not width:
        raise config.error("intermediate_size and block_ffn_dim_multiplier leave the feed-forward blocks no width")
    return _model(blocks, [_mlp(width)] * blocks.layers)


def lfm2_moe(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(num_experts_per_tok=4)
    routing = replace(
        Routing.of(config, "num_experts"),
        scoring="sigmoid",
        normalized=config.get("norm_topk_prob", bool, True),
        epsilon=1e-6,
        scale=config.positive("routed_scaling_factor", 1.0),
        bias_name="expert_bias" if config.get("use_expert_bias", bool, True) else None,
    )
    experts = Experts(routing, config.size("moe_intermediate_size"), "silu", name="feed_forward")
    dense, dense_layers = _mlp(config.size("intermediate_size")), config.count("num_dense_layers", 2)
    return _model(blocks, [dense if index < dense_layers else experts for index in range(blocks.layers)])


def _mlp(width: int) -> Mlp:
    return Mlp(width, "silu", name="feed_forward", input_names=("w1", "w3"), output_name="w2")


def _model(blocks: ModelBlocks, feeds: Sequence[Block]) -> Rows:
    blocks.configure(blocks.config.aliased(tie_word_embeddings="tie_embedding"))
    config = blocks.defaults(
        num_key_value_heads=8, rope_theta=1e6, tie_word_embeddings=True, max_position_embeddings=128_000
    )
    blocks.epsilon = config.positive("norm_eps", 1e-5)
    norm_names = "q_layernorm", "k_layernorm"
    mixers: dict[str, Block] = {
        FULL: Attention(Heads.of(config), qk_norm="each head", norm_names=norm_names, output_name="out_proj"),
        "conv": ShortConvolution(config.size("conv_L_cache", 3), config.get("conv_bias", bool, False)),
    }
    attending = config.get("full_attn_idxs", set[int], set(range(blocks.layers)))
    types = blocks.layer_types([FULL if index in attending else "conv" for index in range(blocks.layers)], list(mixers))
    layers = [{"operator_norm": mixers[kind], "ffn_norm": feed} for kind, feed in zip(types, feeds, strict=True)]
    return layered_model(blocks, layers, final_norm="embedding_norm")
