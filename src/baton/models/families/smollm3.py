"""SmolLM3: Llama in which some layers have no rope."""

from dataclasses import replace

from baton.backends.graph import Rows
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.mlp import gated_mlp


def smollm3(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True, max_position_embeddings=32_768
    )
    period, bias = config.size("no_rope_layer_interval", 4), config.get("attention_bias", bool, False)
    # Despite its name, a 1 marks a layer that has a rope.
    rotates = config.get("no_rope_layers", list[int], [(index + 1) % period for index in range(blocks.layers)])
    if len(rotates) < blocks.layers:
        raise config.error(f"no_rope_layers has {len(rotates)} entries for {blocks.layers} layers")
    slides = config.get("use_sliding_window", bool, False) and config.fields.get("sliding_window") is not None
    windows = blocks.windows([slides and not rotates[index] for index in range(blocks.layers)])
    layers = Attention(Heads.of(config), qkv_bias=bias, output_bias=bias).over(windows)
    mixers = [one if rotates[index] else replace(one, rope="none") for index, one in enumerate(layers)]
    return decoder(blocks, mixers, [gated_mlp(blocks, bias=config.get("mlp_bias", bool, False))] * blocks.layers)
