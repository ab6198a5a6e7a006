"""Llama 2 and 3."""

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.mlp import gated_mlp


def llama(blocks: ModelBlocks) -> Rows:
    config = blocks.config
    bias = config.get("attention_bias", bool, False)
    attention = Attention(Heads.of(config), qkv_bias=bias, output_bias=bias)
    mlp = gated_mlp(blocks, bias=config.get("mlp_bias", bool, False))
    return decoder(blocks, [attention] * blocks.layers, [mlp] * blocks.layers)
