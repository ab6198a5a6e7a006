"""DeepSeek V3 and R1, and Kimi K2: latent attention, and experts that are chosen by groups beside a shared one."""

from collections.abc import Sequence

from baton.backends.graph import Rows
from baton.models.blocks.base import Block, ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Experts, Routing
from baton.models.blocks.latent import LatentAttention
from baton.models.blocks.mlp import Mlp, gated_mlp
from baton.models.config import Config


def deepseek_v3(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        num_experts_per_tok=8, n_group=8, topk_group=4, routed_scaling_factor=2.5, max_position_embeddings=4096
    )
    return latent_decoder(blocks, dense_then_experts(blocks, sigmoid_routing(config), 3))


def latent_decoder(blocks: ModelBlocks, feeds: Sequence[Block]) -> Rows:
    attention = LatentAttention(blocks.rope_angles(blocks.config.size("qk_rope_head_dim")))
    return decoder(blocks, [attention] * blocks.layers, feeds)


def sigmoid_routing(config: Config) -> Routing:
    config.expect(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    return Routing.grouped(config)


def dense_then_experts(blocks: ModelBlocks, routing: Routing, default_dense_layers: int) -> list[Block]:
    dense_layers = blocks.config.count("first_k_dense_replace", default_dense_layers)
    return [gated_mlp(blocks) if index < dense_layers else experts(blocks, routing) for index in range(blocks.layers)]


def experts(blocks: ModelBlocks, routing: Routing) -> Experts:
    width, activation = blocks.config.size("moe_intermediate_size"), blocks.activation()
    shared_width = width * blocks.config.count("n_shared_experts", 1)
    shared = Mlp(shared_width, activation, name="mlp.shared_experts") if shared_width else None
    return Experts(routing, width, activation, shared=shared)
