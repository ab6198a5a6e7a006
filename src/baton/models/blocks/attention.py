"""Attention over keys and values, in the variations that families have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from baton.backends.builder import ScaleGrowth
from baton.backends.graph import Rows
from baton.backends.weight import Weight
from baton.models.blocks.base import FULL, SLIDING, ModelBlocks
from baton.models.blocks.reorder import split_heads
from baton.models.config import Config

NO_GROWTH = ScaleGrowth()


@dataclass(frozen=True)
class Heads:
    queries: int
    key_values: int
    dim: int

    @staticmethod
    def of(config: Config) -> Heads:
        queries = config.size("num_attention_heads")
        key_values = config.size("num_key_value_heads", queries)
        if queries % key_values:
            raise config.error(f"{queries} attention heads cannot share {key_values} key-value heads")
        return Heads(queries, key_values, config.size("head_dim", config.size("hidden_size") // queries))

    @property
    def q_width(self) -> int:
        return self.queries * self.dim

    @property
    def kv_width(self) -> int:
        return self.key_values * self.dim


@dataclass(frozen=True)
class Attention:
    heads: Heads
    # A partial rope turns as much of each head as the config's `partial_rotary_factor` says.
    rope: Literal["whole", "partial", "none"] = "whole"
    window_tokens: int = 0
    scale: float | None = None
    growth: ScaleGrowth = NO_GROWTH
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    sinks: bool = False
    # Each head of q is stored with a gate for that head's result.
    gated: bool = False
    name: str = "self_attn"
    # The one tensor of q, k and v, if they are stored together.
    fused_name: str | None = None
    norm_names: tuple[str, str] = "q_norm", "k_norm"
    output_name: str = "o_proj"

    def over(self, windows: Sequence[int]) -> list[Attention]:
        return [replace(self, window_tokens=window) for window in windows]

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        graph, heads, name = blocks.graph, self.heads, f"{layer}.{self.name}"
        projected = self._project(blocks, x, name)
        # q and k lie side by side, so that one op does the work of two.
        qk, v, gate = projected.split(heads.q_width + heads.kv_width, heads.kv_width, heads.q_width)
        q_norm, k_norm = (f"{name}.{norm}" for norm in self.norm_names)
        if self.qk_norm == "each head":
            q_weight = blocks.norm_weight(q_norm, heads.dim, heads.queries)
            k_weight = blocks.norm_weight(k_norm, heads.dim, heads.key_values)
            qk = graph.norm(qk, Weight.stack([q_weight, k_weight]), blocks.epsilon, group_width=heads.dim)
        q, k = qk.split(heads.q_width, heads.kv_width)
        if self.qk_norm == "all heads":
            q, k = blocks.rms_norm(q, q_norm), blocks.rms_norm(k, k_norm)
            q, k = self.rotate(blocks, q), self.rotate(blocks, k)
        else:
            self.rotate(blocks, qk)
        mixed = self.attend(blocks, q, k, v, name)
        if self.gated:
            mixed = graph.elementwise(gate, mixed, activation="sigmoid")
        return blocks.project(mixed, {f"{name}.{self.output_name}": x.width}, self.output_bias, add_to=add_to)

    def rotate(self, blocks: ModelBlocks, rows: Rows) -> Rows:
        if self.rope == "none":
            return rows
        layer_type, dim = SLIDING if self.window_tokens else FULL, self.heads.dim
        return blocks.graph.rope(rows, blocks.rope_angles(dim, layer_type, partial=self.rope == "partial"), dim)

    def attend(self, blocks: ModelBlocks, q: Rows, k: Rows, v: Rows, name: str) -> Rows:
        return blocks.graph.attention(
            q,
            k,
            v,
            head_dim=self.heads.dim,
            scale=self.scale or self.heads.dim**-0.5,
            window_tokens=self.window_tokens,
            sinks=blocks.checkpoint.weight(f"{name}.sinks", self.heads.queries) if self.sinks else None,
            growth=self.growth,
        )

    def _project(self, blocks: ModelBlocks, x: Rows, name: str) -> Rows:
        """q, k, v and then any gate."""
        heads = self.heads
        if self.fused_name:
            return blocks.project(x, {f"{name}.{self.fused_name}": heads.q_width + 2 * heads.kv_width}, self.qkv_bias)

        def gate_last(stored: list[Weight]) -> list[Weight]:
            q, gate = split_heads(stored[0], heads.queries, heads.dim, heads.dim)
            return [q, *stored[1:], gate]

        q_width = heads.q_width * (2 if self.gated else 1)
        widths = {f"{name}.q_proj": q_width, f"{name}.k_proj": heads.kv_width, f"{name}.v_proj": heads.kv_width}
        return blocks.project(x, widths, self.qkv_bias, arrange=gate_last if self.gated else list)
