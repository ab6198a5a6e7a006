"""Gemma 4's attention: heads that differ by layer, keys that serve as values, and layers that borrow both."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from baton.backends.graph import Rows
from baton.backends.weight import Weight
from baton.models.blocks.attention import Attention, Heads
from baton.models.blocks.base import FULL, SLIDING, ModelBlocks
from baton.models.config import Config

ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class SharingAttention:
    attention: Attention
    keys_are_values: bool
    # Whether it reads the keys and values of the last layer of its kind that has any.
    borrows: bool
    # Those keys and values, for all layers, by their window and heads.
    latest: dict[Attention, tuple[Rows, Rows]]

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        attention, name = self.attention, f"{layer}.self_attn"
        if not self.borrows:
            q, k, v = self._own(blocks, x, name)
            self.latest[attention] = k, v
        elif attention in self.latest:
            q = blocks.project(x, {f"{name}.q_proj": attention.heads.q_width}, attention.qkv_bias)
            q_weight = blocks.norm_weight(f"{name}.q_norm", attention.heads.dim, attention.heads.queries)
            q = attention.rotate(blocks, self._normed(blocks, q, q_weight))
        else:
            raise blocks.config.error(f"num_kv_shared_layers leaves {layer} no earlier layer with its window and heads")
        mixed = attention.attend(blocks, q, *self.latest[attention], name)
        return blocks.project(mixed, {f"{name}.o_proj": x.width}, attention.qkv_bias, add_to=add_to)

    def _own(self, blocks: ModelBlocks, x: Rows, name: str) -> list[Rows]:
        heads = self.attention.heads
        widths = {f"{name}.q_proj": heads.q_width, f"{name}.k_proj": heads.kv_width}
        q_weight = blocks.norm_weight(f"{name}.q_norm", heads.dim, heads.queries)
        k_weight = blocks.norm_weight(f"{name}.k_norm", heads.dim, heads.key_values)
        v_weight = Weight.constant(np.broadcast_to(np.float32(1), heads.kv_width))
        if self.keys_are_values:
            projected = blocks.project(x, widths, self.attention.qkv_bias)
            v = self._normed(blocks, projected.split(*widths.values())[1], v_weight)
            qk = self._normed(blocks, projected, q_weight, k_weight)
        else:
            projected = blocks.project(x, widths | {f"{name}.v_proj": heads.kv_width}, self.attention.qkv_bias)
            normed = self._normed(blocks, projected, q_weight, k_weight, v_weight)
            qk, v = normed.split(sum(widths.values()), heads.kv_width)
        return [*self.attention.rotate(blocks, qk).split(*widths.values()), v]

    def _normed(self, blocks: ModelBlocks, x: Rows, *weights: Weight) -> Rows:
        return blocks.graph.norm(x, Weight.stack(weights), blocks.epsilon, group_width=self.attention.heads.dim)


def attention_layers(blocks: ModelBlocks) -> list[SharingAttention]:
    config = blocks.defaults(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    # Only images are seen both ways under "vision".
    config.expect(use_bidirectional_attention="vision")
    config.refuse("attn_logit_softcapping")
    # The last layer is full, whatever `layer_types` says.
    windows = [*blocks.windows([(index + 1) % 6 > 0 for index in range(blocks.layers)], 512)[:-1], 0]
    bias, merged = config.get("attention_bias", bool, False), config.get("attention_k_eq_v", bool, False)
    first_borrower, layers = blocks.layers - config.count("num_kv_shared_layers", 0), []
    latest: dict[Attention, tuple[Rows, Rows]] = {}
    for index, (window, changes) in enumerate(zip(windows, _changes_by_layer(config, windows), strict=True)):
        attention = Attention(Heads.of(config.replacing(**changes)), window_tokens=window, scale=1.0, qkv_bias=bias)
        layers.append(SharingAttention(attention, merged and not window, index >= first_borrower, latest))
    return layers


def _changes_by_layer(config: Config, windows: list[int]) -> list[dict[str, Any]]:
    """transformers saves them layer by layer. As published, two fields describe the full layers."""
    if "per_layer_config" not in config.fields:
        full = {"head_dim": config.size("global_head_dim", 512)}
        if config.get("attention_k_eq_v", bool, False) and config.fields.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return [{} if window else full for window in windows]
    given = config.section("per_layer_config")
    if stray := [key for key in given.fields if not key.isdecimal()]:
        raise given.error(f"{stray[0]!r} is not the number of a layer")
    changes = {key.lstrip("0"): dict(given.section(key).fields) for key in given.fields}
    if unknown := sorted({field for one in changes.values() for field in one} - {"head_dim", "num_key_value_heads"}):
        raise given.error(f"{unknown[0]} cannot differ by layer")
    return [changes.get(str(index).lstrip("0"), {}) for index in range(len(windows))]
