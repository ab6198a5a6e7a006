"""Mamba2: recurrent layers and nothing else."""

from collections.abc import Sequence

from baton.backends.graph import Rows
from baton.models.blocks.base import Block, ModelBlocks
from baton.models.blocks.decoder import layered_model
from baton.models.blocks.recurrent import Mamba


def mamba2(blocks: ModelBlocks) -> Rows:
    config = blocks.config
    blocks.epsilon = config.positive("layer_norm_epsilon", 1e-5)
    mamba = Mamba(
        "mixer",
        heads=config.size("num_heads", 128),
        head_dim=config.size("head_dim", 64),
        groups=config.size("n_groups", 8),
        state_size=config.size("state_size", 128),
        conv_taps=config.size("conv_kernel", 4),
        conv_bias=config.get("use_conv_bias", bool, True),
        projection_bias=config.get("use_bias", bool, False),
    )
    return mixer_model(blocks, [mamba] * blocks.layers)


def mixer_model(blocks: ModelBlocks, mixers: Sequence[Block]) -> Rows:
    """With Mamba's names, and one block in each layer."""
    table_name = "embedding" if "backbone.embedding.weight" in blocks.checkpoint else "embeddings"
    return layered_model(blocks, [{"norm": mixer} for mixer in mixers], table_name=table_name, final_norm="norm_f")
