"""A whole model from its layers' blocks: embeddings, a norm before each block, a last norm and the head."""

from collections.abc import Mapping, Sequence

from baton.backends.graph import Rows
from baton.models.blocks.base import Block, ModelBlocks


def decoder(
    blocks: ModelBlocks,
    mixers: Sequence[Block],
    feeds: Sequence[Block],
    *,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> Rows:
    """With Llama's names. In each layer one block mixes tokens, and one feeds each token forward."""
    blocks.epsilon = blocks.config.positive("rms_norm_eps", 1e-6)
    pairs = zip(mixers, feeds, strict=True)
    layers = [{"input_layernorm": mixer, "post_attention_layernorm": feed} for mixer, feed in pairs]
    return layered_model(blocks, layers, embedding_scale=embedding_scale, logit_scale=logit_scale)


def layered_model(
    blocks: ModelBlocks,
    layers: Sequence[Mapping[str, Block]],
    *,
    table_name: str = "embed_tokens",
    final_norm: str = "norm",
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> Rows:
    """A layer lists its blocks in order, each under the name of the norm before it."""
    graph, root = blocks.graph, blocks.root(final_norm)
    table = blocks.embedding_table(f"{root}{table_name}.weight")
    stream = graph.embed(table, scale=embedding_scale)
    for index, parts in enumerate(layers):
        layer = f"{root}layers.{index}"
        for norm, block in parts.items():
            block(blocks, blocks.rms_norm(stream, f"{layer}.{norm}"), layer, stream)
    normed = blocks.rms_norm(graph.select(stream), root + final_norm)
    return graph.linear(normed, blocks.head(table), scale=logit_scale)


def normed_after(block: Block, norm: str) -> Block:
    def both(blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        return blocks.rms_norm(block(blocks, x, layer, None), f"{layer}.{norm}", add_to=add_to)

    return both
