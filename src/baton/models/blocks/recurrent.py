"""The blocks whose state does not grow: Mamba2, gated DeltaNet and the short gated convolution."""

from dataclasses import dataclass

import numpy as np

from baton.backends.graph import Rows
from baton.backends.weight import Weight
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.reorder import split_heads


@dataclass(frozen=True)
class Mamba:
    name: str
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_taps: int
    conv_bias: bool
    projection_bias: bool
    activation_field: str = "hidden_act"

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        config, weight, graph, name = blocks.config, blocks.checkpoint.weight, blocks.graph, f"{layer}.{self.name}"
        if blocks.activation(self.activation_field) != "silu":
            raise config.error(f"Mamba layers support only {self.activation_field}='silu'")
        if self.heads % self.groups:
            raise config.error(f"{self.heads} Mamba heads cannot share {self.groups} groups")
        inner, bc_width = self.heads * self.head_dim, self.groups * self.state_size
        channels = inner + 2 * bc_width
        projected = blocks.project(x, {f"{name}.in_proj": inner + channels + self.heads}, self.projection_bias)
        gate, signals, dt = projected.split(inner, channels, self.heads)
        kernel = _kernel(blocks, f"{name}.conv1d", channels, self.conv_taps, self.conv_bias)
        inputs, b, c = graph.convolution(signals, *kernel).split(inner, bc_width, bc_width)
        scanned = graph.scan(
            inputs,
            b,
            c,
            dt,
            a=_decay_rates(blocks, name, self.heads),
            d=weight(f"{name}.D", self.heads),
            dt_bias=weight(f"{name}.dt_bias", self.heads),
            state_size=self.state_size,
            dt_limits=config.get("time_step_limit", tuple[float, float], (0.0, float("inf"))),
        )
        norm_weight = weight(f"{name}.norm.weight", inner)
        gated = graph.norm(scanned, norm_weight, blocks.epsilon, group_width=inner // self.groups, gate=gate)
        return blocks.project(gated, {f"{name}.out_proj": x.width}, self.projection_bias, add_to=add_to)


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    # Its inputs are stored in two tensors, key head by key head, instead of in a tensor each.
    interleaved: bool

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        weight, graph, name, heads = blocks.checkpoint.weight, blocks.graph, f"{layer}.linear_attn", self.value_heads
        if blocks.activation() != "silu":
            raise blocks.config.error("DeltaNet layers support only hidden_act='silu'")
        if heads % self.key_heads:
            raise blocks.config.error(f"{heads} DeltaNet value heads cannot share {self.key_heads} key heads")
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        channels = 2 * keys + values
        if self.interleaved:
            widths = {f"{name}.in_proj_qkvz": channels + values, f"{name}.in_proj_ba": 2 * heads}
        else:
            parts = {"qkv": channels, "z": values, "b": heads, "a": heads}
            widths = {f"{name}.in_proj_{part}": width for part, width in parts.items()}
        projected = blocks.project(x, widths, arrange=self._part_by_part if self.interleaved else list)
        signals, gate, beta, dt = projected.split(channels, values, heads, heads)
        kernel = _kernel(blocks, f"{name}.conv1d", channels, self.conv_taps, bias=False)
        q, k, v = graph.convolution(signals, *kernel).split(keys, keys, values)
        a, dt_bias = _decay_rates(blocks, name, heads), weight(f"{name}.dt_bias", heads)
        mixed = graph.delta_rule(q, k, v, dt, beta, a=a, dt_bias=dt_bias, key_dim=self.key_dim)
        # Alone among its model's norms, this one has no offset.
        norm_weight = weight(f"{name}.norm.weight", self.value_dim).map(lambda one: np.tile(one, heads), (values,))
        normed = graph.norm(mixed, norm_weight, blocks.epsilon, group_width=self.value_dim)
        gated = graph.elementwise(gate, normed, activation="silu")
        return blocks.project(gated, {f"{name}.out_proj": x.width}, add_to=add_to)

    def _part_by_part(self, stored: list[Weight]) -> list[Weight]:
        (qkvz, ba), heads, sharing = stored, self.key_heads, self.value_heads // self.key_heads
        widths = self.key_dim, self.key_dim, sharing * self.value_dim, sharing * self.value_dim
        return split_heads(qkvz, heads, *widths) + split_heads(ba, heads, sharing, sharing)


@dataclass(frozen=True)
class ShortConvolution:
    taps: int
    bias: bool

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        graph, name, width = blocks.graph, f"{layer}.conv", x.width
        if self.taps < 2:
            raise blocks.config.error("a convolution layer needs a conv_L_cache of at least 2")
        before, after, signals = blocks.project(x, {f"{name}.in_proj": 3 * width}, self.bias).split(width, width, width)
        kernel = _kernel(blocks, f"{name}.conv", width, self.taps, self.bias)
        mixed = graph.convolution(graph.elementwise(signals, before), *kernel, activation="none")
        return blocks.project(graph.elementwise(mixed, after), {f"{name}.out_proj": width}, self.bias, add_to=add_to)


def _kernel(blocks: ModelBlocks, name: str, channels: int, taps: int, bias: bool) -> tuple[Weight, Weight | None]:
    stored = blocks.checkpoint.weight(f"{name}.weight", channels, 1, taps)
    by_tap = stored.map(lambda values: values[:, 0].T, (taps, channels))
    return by_tap, blocks.checkpoint.weight(f"{name}.bias", channels) if bias else None


def _decay_rates(blocks: ModelBlocks, name: str, heads: int) -> Weight:
    logarithms = blocks.checkpoint.weight(f"{name}.A_log", heads)
    # In fp64, since numpy's fp32 exponential differs between processors.
    return logarithms.map(lambda values: -np.exp(values, dtype=np.float64).astype(np.float32))
