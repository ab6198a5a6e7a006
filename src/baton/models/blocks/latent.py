"""Latent attention, in the absorbed form: queries are turned towards the latent, which is never expanded."""

from dataclasses import dataclass

import numpy as np

from baton.backends.builder import ScaleGrowth
from baton.backends.graph import Rows
from baton.backends.weight import Weight
from baton.models.blocks.attention import NO_GROWTH
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.reorder import by_head, from_each, from_each_head
from baton.models.rope import rope_settings, yarn_score_scale

# The two inner norms do not follow `rms_norm_eps`.
_EPSILON = 1e-6


@dataclass(frozen=True)
class LatentAttention:
    angles: Rows
    growth: ScaleGrowth = NO_GROWTH

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        config, graph, name = blocks.config, blocks.graph, f"{layer}.self_attn"
        config.refuse("attention_bias")
        heads, rank, value_dim = map(config.size, ("num_attention_heads", "kv_lora_rank", "v_head_dim"))
        plain_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        if self.angles.width != rope_dim:
            raise config.error(f"partial_rotary_factor must cover qk_rope_head_dim={rope_dim} columns")
        q, latent, k_rope = self._project(blocks, x, name)
        q, q_rope = q.split(heads * plain_dim, heads * rope_dim)
        latent = graph.norm(latent, blocks.norm_weight(f"{name}.kv_a_layernorm", rank), _EPSILON)

        expansion = blocks.checkpoint.weight(f"{name}.kv_b_proj.weight", heads * (plain_dim + value_dim), rank)
        # A bundle has no order of inputs, so this puts the columns back in theirs.
        stored = by_head(expansion.rearranged_within(np.asarray) if expansion.input_order else expansion, heads)
        keys = stored.rearranged_within(lambda some: some[:, :plain_dim].swapaxes(1, 2), (heads, rank, plain_dim))
        values = from_each(stored, slice(plain_dim, None))
        mixed = graph.latent_attention(
            graph.bundled_linear(q, keys),
            graph.rope(q_rope, self.angles),
            latent,
            graph.rope(k_rope, self.angles),
            scale=(plain_dim + rope_dim) ** -0.5 * yarn_score_scale(rope_settings(config)),
            growth=self.growth,
        )
        return blocks.project(graph.bundled_linear(mixed, values), {f"{name}.o_proj": x.width}, add_to=add_to)

    def _project(self, blocks: ModelBlocks, x: Rows, name: str) -> list[Rows]:
        """The queries, with all heads' turning parts last; the latent; and the key's turning part."""
        config, graph, weight = blocks.config, blocks.graph, blocks.checkpoint.weight
        heads, rank, plain_dim = map(config.size, ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim"))
        rope_dim = self.angles.width
        # Neighbours that turn together are moved half a head apart, in q and k alike, which leaves the scores alone.
        steps = 2 if config.get("rope_interleave", bool, True) else 1

        def turning_last(matrix: Weight, count: int, plain: int) -> Weight:
            turning = [plain + row for first in range(steps) for row in range(first, rope_dim, steps)]
            return Weight.stack([from_each_head(matrix, count, rows) for rows in (range(plain), turning)])

        q_width = heads * (plain_dim + rope_dim)
        kv = turning_last(weight(f"{name}.kv_a_proj_with_mqa.weight", rank + rope_dim, x.width), 1, rank)
        if config.is_null("q_lora_rank"):
            queries = turning_last(weight(f"{name}.q_proj.weight", q_width, x.width), heads, plain_dim)
            return graph.linear(x, Weight.stack([queries, kv])).split(q_width, rank, rope_dim)
        q_rank = config.size("q_lora_rank")
        narrowing = Weight.stack([weight(f"{name}.q_a_proj.weight", q_rank, x.width), kv])
        narrow, latent, k_rope = graph.linear(x, narrowing).split(q_rank, rank, rope_dim)
        normed = graph.norm(narrow, blocks.norm_weight(f"{name}.q_a_layernorm", q_rank), _EPSILON)
        queries = turning_last(weight(f"{name}.q_b_proj.weight", q_width, q_rank), heads, plain_dim)
        return [graph.linear(normed, queries), latent, k_rope]
