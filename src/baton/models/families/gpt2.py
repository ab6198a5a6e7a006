"""GPT-2: learned positions, layer norm, and matrices stored as [inputs][outputs]."""

from baton.backends.graph import Activation, Rows
from baton.models.blocks.base import AdapterSite, ModelBlocks


def gpt2(blocks: ModelBlocks) -> Rows:
    config, graph, weight = blocks.defaults(tie_word_embeddings=True), blocks.graph, blocks.checkpoint.weight
    config.refuse("add_cross_attention")
    width, heads = config.size("n_embd"), config.size("n_head")
    if width % heads:
        raise config.error(f"n_embd={width} cannot be shared among {heads} heads")
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    activation = blocks.activation("activation_function", "gelu_new")
    blocks.max_length = config.size("n_positions", 1024)
    root = blocks.checkpoint.first_prefix("wpe.weight", "transformer.", "")

    def norm(x: Rows, name: str) -> Rows:
        bias = weight(f"{name}.bias", width)
        return graph.norm(x, weight(f"{name}.weight", width), epsilon, bias=bias, centered=True)

    def linear(x: Rows, name: str, outputs: int, then: Activation = "none", add_to: Rows | None = None) -> Rows:
        matrix = blocks.checkpoint.transposed(f"{name}.weight", outputs, x.width)
        bias, site = weight(f"{name}.bias", outputs), AdapterSite({name: outputs}, x.width)
        return blocks.adaptable(x, matrix, bias, [site], activation=then, add_to=add_to)

    table = blocks.embedding_table(f"{root}wte.weight", "n_embd")
    stream = graph.embed(table)
    graph.embed(weight(f"{root}wpe.weight", blocks.max_length, width), by_position=True, add_to=stream)
    for index in range(config.layer_count("n_layer")):
        layer = f"{root}h.{index}"
        scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", bool, True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx", bool, False):
            scale /= index + 1
        q, k, v = linear(norm(stream, f"{layer}.ln_1"), f"{layer}.attn.c_attn", 3 * width).split(width, width, width)
        mixed = graph.attention(q, k, v, head_dim=width // heads, scale=scale)
        linear(mixed, f"{layer}.attn.c_proj", width, add_to=stream)
        normed = norm(stream, f"{layer}.ln_2")
        inner = linear(normed, f"{layer}.mlp.c_fc", config.size("n_inner", 4 * width), activation)
        linear(inner, f"{layer}.mlp.c_proj", width, add_to=stream)
    return graph.linear(norm(graph.select(stream), f"{root}ln_f"), blocks.head(table))
