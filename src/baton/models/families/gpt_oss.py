"""gpt-oss: attention with sinks, a window on every other layer, and experts with biases and a clamped activation."""

from baton.backends.graph import Rows
from baton.backends.weight import Weight
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Routing, bundle_experts
from baton.models.blocks.reorder import from_each
from baton.models.checkpoints.checkpoint import Checkpoint

_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(blocks: ModelBlocks) -> Rows:
    config = blocks.defaults(
        num_key_value_heads=8,
        head_dim=64,
        num_experts_per_tok=4,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        rope_parameters=_ROPE,
        max_position_embeddings=131_072,
    )
    config.expect(swiglu_alpha=1.702, hidden_act="silu")
    bias = config.get("attention_bias", bool, True)
    attention = Attention(Heads.of(config), qkv_bias=bias, output_bias=bias, sinks=True)
    windows = blocks.windows([index % 2 == 0 for index in range(blocks.layers)], 128)
    return decoder(blocks, attention.over(windows), [_experts] * blocks.layers)


def _experts(blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
    config, graph, weight, name = blocks.config, blocks.graph, blocks.checkpoint.weight, f"{layer}.mlp"
    routing = Routing.of(config.aliased(num_local_experts="num_experts"), "num_local_experts")
    count, width = routing.experts, config.size("intermediate_size")
    router = weight(f"{name}.router.weight", count, x.width), weight(f"{name}.router.bias", count)
    routes = routing.choose(blocks, graph.linear(x, *router, as_stored=True), name)
    inputs, outputs = _matrices_and_biases(blocks.checkpoint, name, count, width, x.width)
    limit = config.positive("swiglu_limit", 7.0)
    inner = graph.bundled_linear(
        x, *inputs, choices=routes.choices, activation="clamped_swiglu", limit=limit, gated=True
    )
    each = graph.bundled_linear(inner, *outputs, choices=routes.choices)
    return graph.weighted_sum(each, routes.weights, add_to=add_to)


def _matrices_and_biases(
    checkpoint: Checkpoint, name: str, count: int, width: int, stream_width: int
) -> list[tuple[Weight, Weight]]:
    """Of gate and up together, and of down."""

    def one_by_one(parts: list[str], outputs: int, inputs: int) -> tuple[Weight, Weight]:
        matrices = bundle_experts(checkpoint, name, [f"{part}.weight" for part in parts], count, outputs, inputs)
        return matrices, bundle_experts(checkpoint, name, [f"{part}.bias" for part in parts], count, outputs)

    def fused(part: str, outputs: int, inputs: int) -> tuple[Weight, Weight]:
        matrices = checkpoint.transposed(f"{name}.experts.{part}", count, outputs, inputs)
        return matrices, checkpoint.weight(f"{name}.experts.{part}_bias", count, outputs)

    if f"{name}.experts.0.down_proj.weight" in checkpoint:
        return [
            one_by_one(["gate_proj", "up_proj"], width, stream_width),
            one_by_one(["down_proj"], stream_width, width),
        ]
    # The gate's outputs and the up outputs are stored in turn.
    matrices, biases = fused("gate_up_proj", 2 * width, stream_width)
    gate_first = slice(0, None, 2), slice(1, None, 2)
    return [(from_each(matrices, *gate_first), from_each(biases, *gate_first)), fused("down_proj", stream_width, width)]
