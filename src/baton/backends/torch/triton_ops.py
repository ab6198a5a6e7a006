"""Launches the Triton kernels. Embedding and angles stay with PyTorch, where they are elementwise and so invariant."""

import contextlib
import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from baton.backends import graph as ops
from baton.backends.graph import Op, Rows
from baton.backends.torch.inputs import Step
from baton.backends.torch.kernels import attention, mamba, matmul, rowwise
from baton.backends.torch.plain_ops import PlainOps
from baton.backends.torch.tensors import Tensors

# Fusing a multiply with an add is left to no compiler, which could do it in one variant of a kernel and not in another.
_EXACT: dict[str, Any] = {"enable_fp_fusion": False}
# One tensor-core instruction's rows. A large step stacks two such tiles in a program, which changes no row's sums.
_TILE_ROWS = 64
# About as many as a large GPU runs at once. A matrix with fewer output tiles is split along its inputs.
_PROGRAMS_WANTED, _LEAST_SPLIT_INPUTS = 128, 512
_SPLIT_TOKENS, _ATTENTION_ROWS = 512, 64
# Up to this many lone tokens are too few to fill the GPU, so the splits of each go to this many programs.
_MOST_SPANS_SPLIT, _PROGRAMS_PER_HEAD = 16, 16
_COPY_WORDS, _CONVOLUTION_CHANNELS, _SCAN_CHANNELS = 4096, 128, 16


class _Tiling(NamedTuple):
    """It follows from the matrix alone, never from the step."""

    outputs: int
    inputs: int
    split_inputs: int
    splits: int


def _tiling(matrix: Tensor) -> _Tiling:
    (outputs, inputs), tile = matrix.shape, (64, 32) if matrix.dtype == torch.float32 else (128, 64)
    wanted = cdiv(_PROGRAMS_WANTED, cdiv(outputs, tile[0]))
    split_inputs = cdiv(max(_LEAST_SPLIT_INPUTS, cdiv(inputs, wanted)), tile[1]) * tile[1]
    return _Tiling(*tile, split_inputs, cdiv(inputs, split_inputs))


class TritonOps(PlainOps):
    def __init__(self, tensors: Tensors, max_length: int) -> None:
        super().__init__(tensors)
        every = [*tensors.graph.body, *tensors.graph.head]
        self._tilings = {op.matrix: _tiling(self._weights[op.matrix]) for op in every if isinstance(op, ops.Linear)}
        # Queries and weights are rounded to fp16 unless the whole model is in fp32.
        self._precise = all(self._weights[matrix].dtype == torch.float32 for matrix in self._tilings)
        self._max_splits = cdiv(max_length, _SPLIT_TOKENS)
        floats = [
            *(
                _TILE_ROWS * one.splits * len(self._weights[matrix])
                for matrix, one in self._tilings.items()
                if one.splits > 1
            ),
            *(
                _MOST_SPANS_SPLIT * op.q.width // op.head_dim * self._max_splits * (op.head_dim + 2)
                for op in every
                if isinstance(op, ops.Attention)
            ),
        ]
        self._partials = torch.empty(max(floats, default=1), device=tensors.device)
        # On a CPU the kernels are interpreted, and the interpreter cannot run on two threads at once.
        self._turn = threading.Lock() if tensors.device.type == "cpu" else contextlib.nullcontext()

    def run(self, op: Op, step: Step) -> None:
        with self._turn:
            super().run(op, step)

    def copy_units(self, source: Tensor, source_ids: Tensor | None, target: Tensor, target_ids: Tensor | None) -> None:
        out_of, into = source.view(torch.int32), target.view(torch.int32)
        grid = cdiv(into.shape[1], _COPY_WORDS), len(source if source_ids is None else source_ids)
        with self._turn:
            rowwise.copy_units[grid](out_of, source_ids, into, target_ids, into.shape[1], BLOCK=_COPY_WORDS)

    def _strided(self, step: Step, *views: Rows | None) -> list[Any]:
        tensors = [self._rows(rows, step.rows) if rows else None for rows in views]
        return [argument for one in tensors for argument in (one, 0 if one is None else one.stride(0))]

    def _norm(self, op: ops.Norm, step: Step) -> None:
        block, affine = next_power_of_2(op.group_width), (self._weights[op.weight], self._tensors.optional(op.bias))
        rowwise.norm[step.rows, op.x.width // op.group_width](
            *self._strided(step, op.x, op.gate),
            *affine,
            *self._strided(step, op.out),
            op.epsilon,
            WIDTH=op.group_width,
            CENTERED=op.centered,
            ACCUMULATE=op.accumulate,
            BLOCK=block,
            num_warps=min(8, max(1, block // 256)),
            **_EXACT,
        )

    def _linear(self, op: ops.Linear, step: Step) -> None:
        matrix, bias, tiling = self._weights[op.matrix], self._tensors.optional(op.bias), self._tilings[op.matrix]
        (outputs, inputs), out, small = matrix.shape, self._strided(step, op.out), step.rows <= _TILE_ROWS
        tile_rows, partials = _TILE_ROWS * (1 if small else 2), self._partials if small and tiling.splits > 1 else None
        gated = self._tensors.graph.weights[op.matrix].use == "gated"
        shared = {
            "OUTPUTS": outputs,
            "ACTIVATION": op.activation,
            "GATED": gated,
            "ACCUMULATE": op.accumulate,
            **_EXACT,
        }
        grid = cdiv(step.rows, tile_rows), cdiv(outputs, tiling.outputs), 1 if partials is None else tiling.splits
        matmul.matmul[grid](
            *self._strided(step, op.x),
            matrix,
            bias,
            *out,
            partials,
            step.rows,
            op.scale,
            INPUTS=inputs,
            SPLIT=tiling.split_inputs,
            TILE_ROWS=tile_rows,
            TILE_OUTPUTS=tiling.outputs,
            TILE_INPUTS=tiling.inputs,
            num_warps=4 if small else 8,
            num_stages=4 if small else 3,
            **shared,
        )
        if partials is not None:
            matmul.add_splits[(cdiv(outputs, 32),)](
                partials,
                bias,
                *out,
                step.rows,
                op.scale,
                SPLITS=tiling.splits,
                TILE_ROWS=tile_rows,
                TILE_OUTPUTS=32,
                **shared,
            )

    def _rope(self, op: ops.Rope, step: Step) -> None:
        heads, half = op.out.width // op.angles.width, op.angles.width // 2
        blocks = {"BLOCK_HEADS": next_power_of_2(heads), "BLOCK": next_power_of_2(half)}
        rowwise.rope[(step.rows,)](*self._strided(step, op.out, op.angles), HEADS=heads, HALF=half, **blocks, **_EXACT)

    def _attention(self, op: ops.Attention, step: Step) -> None:
        pool, heads, group = self._pages(op), op.q.width // op.head_dim, op.q.width // op.k.width
        paging = {"PAGE": self._tensors.page_tokens, "WINDOW": op.window_tokens}
        attention.write_tokens[(step.rows,)](
            *self._strided(step, op.k, op.v),
            pool,
            pool.stride(0),
            step.positions,
            step.row_spans,
            step.spans,
            step.pages,
            WIDTH=op.k.width,
            BLOCK=next_power_of_2(op.k.width),
            **paging,
        )
        span_count, block = len(step.spans), max(16, next_power_of_2(op.head_dim))
        # fp32 products do without tensor cores, and in large tiles would spill out of the registers.
        rows, wide = max(16 if self._precise else _ATTENTION_ROWS, next_power_of_2(group)), block > 128 or self._precise
        partials = self._partials if step.decoding and span_count <= _MOST_SPANS_SPLIT else None
        shared = {"HEADS": heads, "DIM": op.head_dim, "SPLIT": _SPLIT_TOKENS, "BLOCK": block, **_EXACT}
        if partials is None:
            grid = step.rows // (rows // group) + span_count, heads // group, 1
        else:
            grid = span_count, heads // group, min(_PROGRAMS_PER_HEAD, self._max_splits)
        attention.attend[grid](
            *self._strided(step, op.q, op.out),
            pool,
            pool.stride(0),
            step.spans,
            span_count,
            step.pages,
            partials,
            self._max_splits,
            op.scale * math.log2(math.e),
            GROUP=group,
            PRECISE=self._precise,
            TILE=16 if self._precise else 32 if wide else 64,
            ROWS=rows,
            num_warps=8 if wide else 4,
            num_stages=2,
            **paging,
            **shared,
        )
        if partials is not None:
            attention.merge_splits[span_count, heads](
                *self._strided(step, op.out), step.spans, partials, self._max_splits, WINDOW=op.window_tokens, **shared
            )

    def _convolution(self, op: ops.Convolution, step: Step) -> None:
        weight, tails = self._weights[op.weight], self._tails(op)
        mamba.convolution[len(step.spans), cdiv(op.x.width, _CONVOLUTION_CHANNELS)](
            *self._strided(step, op.x),
            weight,
            self._tensors.optional(op.bias),
            *self._strided(step, op.out),
            tails,
            tails.stride(0),
            step.spans,
            CHANNELS=op.x.width,
            TAPS=len(weight),
            BLOCK=_CONVOLUTION_CHANNELS,
            **_EXACT,
        )

    def _scan(self, op: ops.Scan, step: Step) -> None:
        heads, states, per_head = (
            op.dt.width,
            self._states(op),
            (self._weights[one] for one in (op.a, op.d, op.dt_bias)),
        )
        limits = (min(limit, torch.finfo(torch.float32).max) for limit in op.dt_limits)
        mamba.scan[len(step.spans), heads, cdiv(op.x.width // heads, _SCAN_CHANNELS)](
            *self._strided(step, op.x, op.b, op.c, op.dt),
            *per_head,
            *self._strided(step, op.out),
            states,
            states.stride(0),
            step.spans,
            *limits,
            DIM=op.x.width // heads,
            SIZE=op.state_size,
            HEADS_PER_GROUP=heads * op.state_size // op.b.width,
            BLOCK_DIM=_SCAN_CHANNELS,
            BLOCK_SIZE=next_power_of_2(op.state_size),
            **_EXACT,
        )
