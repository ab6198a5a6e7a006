"""gpt-oss: attention with sinks, a window on every other layer, and experts with biases and a clamped activation."""

import numpy as np

from baton.backends.graph import Rows
from baton.backends.weight import Array, Weight
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.decoder import decoder
from baton.models.blocks.experts import Routing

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
    """Their matrices are stored as [inputs][outputs], with the gate's outputs and the up outputs in turn."""
    config, graph, weight, name = blocks.config, blocks.graph, blocks.checkpoint.weight, f"{layer}.mlp"
    routing = Routing.of(config.aliased(num_local_experts="num_experts"), "num_local_experts")
    count, width = routing.experts, config.size("intermediate_size")
    router = weight(f"{name}.router.weight", count, x.width), weight(f"{name}.router.bias", count)
    routes = routing.choose(blocks, graph.linear(x, *router, as_stored=True), name)

    def transposed(tensor: str, inputs: int, outputs: int) -> Weight:
        stored = weight(f"{name}.experts.{tensor}", count, inputs, outputs)
        return stored.rearranged_within(lambda some: some.swapaxes(1, 2), (count, outputs, inputs))

    inner = graph.bundled_linear(
        x,
        transposed("gate_up_proj", x.width, 2 * width).rearranged_within(_gate_first),
        weight(f"{name}.experts.gate_up_proj_bias", count, 2 * width).rearranged_within(_gate_first),
        choices=routes.choices,
        activation="clamped_swiglu",
        limit=config.positive("swiglu_limit", 7.0),
        gated=True,
    )
    down = transposed("down_proj", width, x.width), weight(f"{name}.experts.down_proj_bias", count, x.width)
    return graph.weighted_sum(graph.bundled_linear(inner, *down, choices=routes.choices), routes.weights, add_to=add_to)


def _gate_first(some: Array) -> Array:
    return np.concatenate([some[:, 0::2], some[:, 1::2]], axis=1)
