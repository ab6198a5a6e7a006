"""Gemma 4's text model: Gemma 3's shape, with inputs for each layer, experts beside the MLP, and capped logits."""

from baton.backends.graph import Activation, Rows
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.experts import Experts, Routing
from baton.models.blocks.mlp import Mlp
from baton.models.families.gemma4_attention import ROPES, attention_layers


def gemma4_unified(blocks: ModelBlocks) -> Rows:
    blocks.defaults(sliding_window=1024, max_position_embeddings=262_144, hidden_size_per_layer_input=0)
    return gemma4(blocks)


def gemma4(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        vocab_size=262_144, max_position_embeddings=131_072, tie_word_embeddings=True, rope_parameters=ROPES
    )
    blocks.epsilon = config.positive("rms_norm_eps", 1e-6)
    graph, root, activation = blocks.graph, blocks.root(), blocks.activation("hidden_activation", "gelu_pytorch_tanh")
    table = blocks.embedding_table(f"{root}embed_tokens.weight")
    stream = graph.embed(table, scale=table.shape[1] ** 0.5)
    inputs = _inputs_of_layers(blocks, stream, root)
    for index, attention in enumerate(attention_layers(blocks)):
        layer = f"{root}layers.{index}"
        attended = attention(blocks, blocks.rms_norm(stream, f"{layer}.input_layernorm"), layer, None)
        blocks.rms_norm(attended, f"{layer}.post_attention_layernorm", add_to=stream)
        doubled = attention.borrows and config.get("use_double_wide_mlp", bool, False)
        mlp = Mlp(config.size("intermediate_size") * (2 if doubled else 1), activation)
        fed = mlp(blocks, blocks.rms_norm(stream, f"{layer}.pre_feedforward_layernorm"), layer, None)
        if config.get("enable_moe_block", bool, False):
            fed = blocks.rms_norm(fed, f"{layer}.post_feedforward_layernorm_1")
            mixed = _experts(blocks, stream, layer, activation)
            blocks.rms_norm(mixed, f"{layer}.post_feedforward_layernorm_2", add_to=fed)
        blocks.rms_norm(fed, f"{layer}.post_feedforward_layernorm", add_to=stream)
        if inputs:
            gate = blocks.project(stream, {f"{layer}.per_layer_input_gate": inputs[index].width}, activation=activation)
            gated = graph.elementwise(gate, inputs[index])
            taken = blocks.project(gated, {f"{layer}.per_layer_projection": stream.width})
            blocks.rms_norm(taken, f"{layer}.post_per_layer_input_norm", add_to=stream)
        scalar = blocks.checkpoint.weight(f"{layer}.layer_scalar", 1)
        stream = graph.elementwise(stream, weight=scalar.map(lambda one: one.repeat(table.shape[1]), (stream.width,)))
    normed, head = blocks.rms_norm(graph.select(stream), f"{root}norm"), blocks.head(table)
    if config.fields.get("final_logit_softcapping") is None:
        return graph.linear(normed, head)
    return graph.linear(normed, head, activation="soft_cap", limit=config.positive("final_logit_softcapping"))


def _inputs_of_layers(blocks: ModelBlocks, embedded: Rows, root: str) -> list[Rows]:
    """Each is the sum of a projection of the token's embedding and a row of a second table, over the root of 2."""
    config, graph, weight, layers = blocks.config, blocks.graph, blocks.checkpoint.weight, blocks.layers
    if not (width := config.count("hidden_size_per_layer_input", 256)):
        return []
    matrix = weight(f"{root}per_layer_model_projection.weight", layers * width, embedded.width)
    projected = graph.linear(embedded, matrix, scale=embedded.width**-0.5)
    norm_weight = blocks.norm_weight(f"{root}per_layer_projection_norm", width, layers).map(lambda one: one * 0.5**0.5)
    normed = graph.norm(projected, norm_weight, blocks.epsilon, group_width=width)
    tokens = config.size("vocab_size_per_layer_input", 262_144)
    if tokens < config.size("vocab_size"):
        raise config.error(f"vocab_size_per_layer_input={tokens} leaves some tokens without inputs")
    table = weight(f"{root}embed_tokens_per_layer.weight", tokens, layers * width)
    return graph.embed(table, scale=(width / 2) ** 0.5, add_to=normed).split(*[width] * layers)


def _experts(blocks: ModelBlocks, stream: Rows, layer: str, activation: Activation) -> Rows:
    graph, weight, width = blocks.graph, blocks.checkpoint.weight, stream.width
    routing = Routing.of(blocks.config, "num_experts", "top_k_experts")
    norm_weight = weight(f"{layer}.router.scale", width).map(lambda one: one * width**-0.5)
    normed = graph.norm(stream, norm_weight, blocks.epsilon)
    logits = graph.linear(normed, weight(f"{layer}.router.proj.weight", routing.experts, width), as_stored=True)
    routes = routing.choose(blocks, logits, layer, weight(f"{layer}.router.per_expert_scale", routing.experts))
    experts = Experts(routing, blocks.config.size("moe_intermediate_size"), activation)
    return experts.mix(blocks, blocks.rms_norm(stream, f"{layer}.pre_feedforward_layernorm_2"), layer, routes, None)
