"""Qwen3.5 and Qwen3-Next: gated DeltaNet layers between gated attention, and experts beside a gated shared one."""

from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.base import FULL, Block, ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Experts
from baton.models.blocks.mlp import Mlp, gated_mlp
from baton.models.blocks.recurrent import DeltaNet
from baton.models.families.qwen import experts, normed_attention, sparse_feeds

_LINEAR = "linear_attention"


def qwen3_5(blocks: ModelBlocks) -> Rows:
    blocks.defaults(num_key_value_heads=4)
    return decoder(blocks, _mixers(blocks, interleaved=False), [gated_mlp(blocks)] * blocks.layers)


def qwen3_5_moe(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(num_key_value_heads=2, num_experts_per_tok=8, norm_topk_prob=True)
    config.expect(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    return decoder(blocks, _mixers(blocks, interleaved=False), [_experts(blocks)] * blocks.layers)


def qwen3_next(blocks: ModelBlocks) -> Rows:
    blocks.defaults(num_key_value_heads=2, num_experts_per_tok=10, norm_topk_prob=True)
    return decoder(blocks, _mixers(blocks, interleaved=True), sparse_feeds(blocks, _experts(blocks)))


def _mixers(blocks: ModelBlocks, *, interleaved: bool) -> list[Block]:
    # The rope's `mrope_section` shares its angles among three positions, which for text are all the same.
    config = blocks.defaults(head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32_768)
    config.refuse("use_sliding_window")
    config.expect(attn_output_gate=True)
    if blocks.activation("output_gate_type") != "silu":
        raise config.error("DeltaNet layers support only output_gate_type='silu'")
    blocks.norm_offset = 1.0
    attention = replace(normed_attention(config), rope="partial", gated=True)
    delta_net = DeltaNet(
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        conv_taps=config.size("linear_conv_kernel_dim", 4),
        interleaved=interleaved,
    )
    period = config.size("full_attention_interval", 4)
    default = [_LINEAR if (index + 1) % period else FULL for index in range(blocks.layers)]
    return [attention if kind == FULL else delta_net for kind in blocks.layer_types(default, (_LINEAR, FULL))]


def _experts(blocks: ModelBlocks) -> Experts:
    shared = Mlp(blocks.config.size("shared_expert_intermediate_size"), blocks.activation(), name="mlp.shared_expert")
    return replace(experts(blocks), shared=shared, shared_gate_name="shared_expert_gate")
