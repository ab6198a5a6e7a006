"""Attention of either kind is three launches: to stage the tokens, to attend, and to merge the splits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from baton.backends import graph as ops
from baton.backends.executor import Batch
from baton.backends.graph import Op, Rows
from baton.backends.torch import attention_work
from baton.backends.torch.inputs import Step, buckets
from baton.backends.torch.kernels import attention, staging
from baton.backends.torch.launches.launch import Launch, Launches
from baton.backends.torch.tensors import Tensors, upload, weights_of
from baton.backends.torch.tiling import AttentionTiling, Chip, attention_tiling

AnyAttention = ops.Attention | ops.LatentAttention

_SPLIT_TOKENS = 512
# For the sums of splits that are computed side by side. When it runs out, the rest go in turn.
_PARTS_BYTES = 128 << 20
_STAGED_FLOATS = 1024


class _Heads(NamedTuple):
    """Layers that agree in these share the layout of their work."""

    queries: int
    key_values: int
    dim: int
    # What a latent's key has beyond its value. Other attention has 0.
    rope_dim: int
    window_tokens: int

    @staticmethod
    def of(op: AnyAttention) -> "_Heads":
        if isinstance(op, ops.LatentAttention):
            return _Heads(op.q.width // op.latent.width, 1, op.latent.width, op.k_rope.width, 0)
        return _Heads(op.q.width // op.head_dim, op.kv_heads, op.head_dim, 0, op.window_tokens)


class _Cut(NamedTuple):
    """How a step of some size cuts up a layer's attention."""

    tiling: AttentionTiling
    # A block is so many heads of so many tokens.
    heads: int
    tokens: int
    grid: tuple[int, int]
    carried_floats: int


def ropes_taken_over(op: AnyAttention, before: Sequence[Op]) -> list[ops.Rope]:
    """The rotations of its own queries and keys, if they come right before it. No later op reads those."""
    if isinstance(op, ops.LatentAttention):
        turned, dim, values = [op.q_rope, op.k_rope], op.k_rope.width, op.latent
    else:
        turned, dim, values = [op.q, op.k] if op.k else [op.q], op.head_dim, op.v or op.out
    if not before or not isinstance(last := before[-1], ops.Rope) or values in turned:
        return []
    each = [ops.Rope(heads, last.angles, dim) for heads in turned]
    if set(each) == set(before[-len(each) :]):
        return each
    side_by_side = last.head_dim == dim and last.out.split(*(heads.width for heads in turned)) == turned
    return [last] if side_by_side and last.out.width == sum(heads.width for heads in turned) else []


class AttentionLaunches(Launches):
    def __init__(self, tensors: Tensors, chip: Chip, max_rows: int) -> None:
        super().__init__(tensors, chip)
        every, device = [*tensors.graph.body, *tensors.graph.head], tensors.device
        # Queries and weights are rounded to fp16 unless the whole model is in fp32.
        matrices = (weights_of(op)[0] for op in every if isinstance(op, ops.Linear | ops.BundledLinear))
        self._precise = all(tensors.factor_types[matrix] == torch.float32 for matrix in matrices)
        layers = {_Heads.of(op) for op in every if isinstance(op, AnyAttention)}
        part_floats = max((one.queries * (one.dim + attention_work.PART_EXTRA_FLOATS) for one in layers), default=0)
        self._part_count = min(_PARTS_BYTES // (4 * part_floats), 64 * max_rows) if layers else 0
        self._parts = torch.empty(self._part_count * part_floats, device=device)
        query_floats = max_rows * max((one.queries * (one.dim + one.rope_dim) for one in layers), default=0)
        self._queries = torch.empty(query_floats, dtype=torch.float32 if self._precise else torch.half, device=device)
        carried = (self._cut(heads, rows).carried_floats for heads in layers for rows in buckets(max_rows))
        self._carried = torch.empty(max(carried, default=0), device=device)
        words = attention_work.work_words(max_rows, self._part_count)
        self._work = {heads: torch.zeros(words, dtype=torch.int32, device=device) for heads in layers}

    def load(self, batch: Batch, rows: int) -> None:
        for heads, work in self._work.items():
            sizes = {"block_tokens": self._cut(heads, rows).tokens, "parts": self._part_count}
            laid_out = attention_work.lay_out(batch.spans, heads.window_tokens, split_tokens=_SPLIT_TOKENS, **sizes)
            upload(laid_out, work.device, work)

    def stage(self, op: AnyAttention, step: Step, angles: Rows | None) -> Launch:
        heads, pool = _Heads.of(op), self._tensors.state(op.state)
        views = (op.q_rope, op.k_rope, op.latent) if isinstance(op, ops.LatentAttention) else (None, op.k, op.v)
        at_once = min(next_power_of_2(heads.queries), max(1, _STAGED_FLOATS // _block(heads.dim)))
        return self._chained(
            staging.stage_tokens,
            (step.rows, cdiv(heads.queries, at_once)),
            *self._strided(step, op.q, *views, angles),
            self._queries,
            pool,
            pool.stride(0),
            step.positions,
            step.row_spans,
            step.spans,
            step.pages,
            op.scale * math.log2(math.e),
            op.scale_growth or None,
            GROWTH_TOKENS=op.growth_tokens,
            HALF=angles.width // 2 if angles else 0,
            BLOCK_HEADS=at_once,
            BLOCK=_block(heads.dim),
            **self._constants(heads),
        )

    def attend(self, op: AnyAttention, step: Step) -> list[Launch]:
        heads, pool, out = _Heads.of(op), self._tensors.state(op.state), self._strided(step, op.out)
        cut, work = self._cut(heads, step.rows), self._work[heads]
        sinks = self._tensors.optional(op.sinks) if isinstance(op, ops.Attention) else None
        attend = self._chained(
            attention.attend,
            cut.grid,
            self._queries,
            *out,
            pool,
            pool.stride(0),
            work,
            step.pages,
            self._parts,
            self._carried if cut.carried_floats else None,
            sinks,
            GROUP=cut.heads,
            SPLIT=_SPLIT_TOKENS,
            TILE=cut.tiling.keys,
            ROWS=cut.tiling.rows,
            BLOCK=min(cut.tiling.columns, _block(heads.dim)),
            num_warps=cut.tiling.warps,
            num_stages=cut.tiling.stages,
            **self._constants(heads),
        )
        grid = heads.queries, min(step.rows, cdiv(16 * self._chip.processors, heads.queries))
        sizes = {
            "HEADS": heads.queries,
            "DIM": heads.dim,
            "BLOCK": _block(heads.dim),
            "num_warps": cdiv(_block(heads.dim), 256),
        }
        return [attend, self._chained(attention.merge_splits, grid, *out, work, self._parts, sinks, **sizes)]

    def _constants(self, heads: _Heads) -> dict[str, int]:
        return {
            "HEADS": heads.queries,
            "KV_HEADS": heads.key_values,
            "DIM": heads.dim,
            "ROPE": heads.rope_dim,
            "BLOCK_ROPE": _block(heads.rope_dim),
            "PAGE": self._tensors.page_tokens,
            "WINDOW": heads.window_tokens,
        }

    def _cut(self, heads: _Heads, rows: int) -> _Cut:
        group = heads.queries // heads.key_values
        tiling = attention_tiling(self._chip, rows, group, heads.dim, self._precise)
        taken = tiling.heads(group)
        groups, tokens = heads.queries // taken, tiling.rows // taken
        # A grid is fixed when its step is recorded, so programs take further blocks in turn if there are more.
        blocks = cdiv(2 * self._chip.processors, groups)
        if heads.dim <= tiling.columns:
            return _Cut(tiling, taken, tokens, (groups, max(blocks, rows // tokens + 1)), 0)
        # No more programs than fill the GPU, so that what they carry stays in the L2 cache.
        return _Cut(tiling, taken, tokens, (groups, blocks), groups * blocks * tiling.rows * _block(heads.dim))


def _block(width: int) -> int:
    return max(16, int(next_power_of_2(width)))
