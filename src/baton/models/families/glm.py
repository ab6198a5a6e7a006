"""GLM 4.5 to 4.7: DeepSeek V3's experts, under attention with a partial rope or, in the small ones, a latent."""

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.mlp import gated_mlp
from baton.models.families.deepseek import dense_then_experts, experts, latent_decoder, sigmoid_routing


def glm4_moe(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        num_key_value_heads=8,
        num_experts_per_tok=8,
        partial_rotary_factor=0.5,
        rms_norm_eps=1e-5,
        max_position_embeddings=131_072,
    )
    attention = Attention(
        Heads.of(config),
        rope="partial",
        qkv_bias=config.get("attention_bias", bool, False),
        qk_norm="each head" if config.get("use_qk_norm", bool, False) else None,
    )
    return decoder(blocks, [attention] * blocks.layers, dense_then_experts(blocks, sigmoid_routing(config), 1))


def glm4_moe_lite(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        num_experts_per_tok=4, routed_scaling_factor=1.8, rms_norm_eps=1e-5, max_position_embeddings=202_752
    )
    dense_layers, kinds = config.count("first_k_dense_replace", 1), ("dense", "sparse")
    default = [kinds[index >= dense_layers] for index in range(blocks.layers)]
    types = blocks.layer_types(default, kinds, "mlp_layer_types")
    sparse = experts(blocks, sigmoid_routing(config))
    return latent_decoder(blocks, [sparse if kind == "sparse" else gated_mlp(blocks) for kind in types])
