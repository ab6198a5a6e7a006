"""MiniMax M2: Mixtral with sigmoid routing, a partial rope, and a norm across all heads of q and of k."""

from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Experts, Routing


def minimax_m2(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        num_key_value_heads=8, head_dim=128, num_experts_per_tok=8, rope_theta=5e6, max_position_embeddings=196_608
    )
    config.refuse("shared_intermediate_size", "sliding_window")
    config.expect(scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer")
    if set(config.get("attn_type_list", list[int], [])) - {1}:
        raise config.error("attn_type_list has layers of lightning attention, which are not supported")
    heads = Heads.of(config)
    blocks.defaults(partial_rotary_factor=config.size("rotary_dim", heads.dim) / heads.dim)
    routing = Routing.of(config.aliased(num_local_experts="num_experts"), "num_local_experts")
    routing = replace(routing, scoring="sigmoid", bias_name="e_score_correction_bias")
    experts = Experts(routing, config.size("intermediate_size"), blocks.activation(), name="block_sparse_moe")
    attention = Attention(heads, rope="partial", qk_norm="all heads")
    return decoder(blocks, [attention] * blocks.layers, [experts] * blocks.layers)
