"""Turns ops into launches of the Triton kernels."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.backends import graph as ops
from baton.backends.executor import Batch
from baton.backends.graph import Op, Rows
from baton.backends.torch import attention_work
from baton.backends.torch.inputs import Step
from baton.backends.torch.kernels import attention, mamba, matmul, rowwise, sampling
from baton.backends.torch.plain_ops import PlainOps, Program
from baton.backends.torch.tensors import Tensors, upload
from baton.backends.torch.tiling import AttentionTiling, Chip, attention_tiling, product_tiling

_SPLIT_TOKENS = 512
# For the sums of splits that are computed side by side. When it runs out, the rest go in turn.
_PARTS_BYTES = 128 << 20
_COPY_WORDS, _CONVOLUTION_CHANNELS, _SCAN_CHANNELS, _STAGED_FLOATS, _PICKED_LOGITS = 4096, 128, 16, 1024, 4096
# The interpreter cannot run on two threads at once.
_turn = threading.Lock() if triton.knobs.runtime.interpret else contextlib.nullcontext()


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    @staticmethod
    def of(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> "Launch":
        # Fusing a multiply with an add is left to no compiler, which could do it in one variant and not in another.
        options = {"enable_fp_fusion": False, "launch_pdl": constants.get("CHAINED", False)}
        return Launch(kernel, grid, arguments, constants | options)

    def __call__(self) -> None:
        with _turn:
            self.kernel[self.grid](*self.arguments, **self.constants)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)


class _Heads(NamedTuple):
    """Layers that agree in these share the layout of their work."""

    queries: int
    group: int
    dim: int
    window_tokens: int

    @staticmethod
    def of(op: ops.Attention) -> "_Heads":
        return _Heads(op.q.width // op.head_dim, op.q.width // op.k.width, op.head_dim, op.window_tokens)


class TritonOps:
    def __init__(self, tensors: Tensors, max_rows: int, chip: Chip) -> None:
        self._tensors, self._weights, self._chip, self._plain = tensors, tensors.weights, chip, PlainOps(tensors)
        every, device = [*tensors.graph.body, *tensors.graph.head], tensors.device
        # Queries and weights are rounded to fp16 unless the whole model is in fp32.
        self._precise = all(
            self._weights[op.matrix].dtype == torch.float32 for op in every if isinstance(op, ops.Linear)
        )
        layers = {_Heads.of(op) for op in every if isinstance(op, ops.Attention)}
        part_floats = max((one.queries * (one.dim + attention_work.PART_EXTRA_FLOATS) for one in layers), default=0)
        self._part_count = min(_PARTS_BYTES // (4 * part_floats), 64 * max_rows) if layers else 0
        self._parts = torch.empty(self._part_count * part_floats, device=device)
        query_floats = max_rows * max((one.queries * one.dim for one in layers), default=0)
        self._queries = torch.empty(query_floats, dtype=torch.float32 if self._precise else torch.half, device=device)
        words = attention_work.work_words(max_rows, self._part_count)
        self._work = {heads: torch.zeros(words, dtype=torch.int32, device=device) for heads in layers}

    def load(self, batch: Batch, rows: int) -> None:
        for heads, work in self._work.items():
            sizes = {"block_tokens": self._attention_tiling(heads, rows).rows // heads.group, "parts": self._part_count}
            laid_out = attention_work.lay_out(batch.spans, heads.window_tokens, split_tokens=_SPLIT_TOKENS, **sizes)
            upload(laid_out, work.device, work)

    def program(self, some_ops: Sequence[Op], step: Step) -> Program:
        """An attention takes over the rotation of its own queries and keys, which nothing else reads."""
        angles = {
            op: first.angles
            for first, second, op in zip(some_ops, some_ops[1:], some_ops[2:], strict=False)
            if isinstance(op, ops.Attention) and isinstance(first, ops.Rope) and first.angles.width == op.head_dim
            if (first, second) == (ops.Rope(op.q, first.angles, op.head_dim), ops.Rope(op.k, first.angles, op.head_dim))
        }
        taken_over = {ops.Rope(heads, turn, op.head_dim) for op, turn in angles.items() for heads in (op.q, op.k)}
        return [call for op in some_ops if op not in taken_over for call in self._calls(op, step, angles)]

    def compile(self, programs: Sequence[Program], threads: int) -> None:
        def compile_all() -> None:
            with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
                for launch in (call for program in programs for call in program if isinstance(call, Launch)):
                    launch.compile()

        if self._chip.capability:
            # In a context of its own, because Triton leaves the mode on if a kernel fails to compile.
            contextvars.copy_context().run(compile_all)

    @staticmethod
    def draw(logits: Tensor, steered: Tensor, settings: Tensor, vocab_size: int) -> Tensor:
        drawn, block = logits.new_empty(len(logits), 4), min(_PICKED_LOGITS, next_power_of_2(logits.shape[1]))
        rows = logits, logits.stride(0), steered, steered.stride(0), int(steered is not logits)
        sizes = {"BLOCK": block, "num_warps": max(1, block // 128)}
        Launch.of(sampling.pick, (len(logits),), *rows, settings, drawn, logits.shape[1], vocab_size, **sizes)()
        return drawn

    @staticmethod
    def copy_units(source: Any, source_ids: Tensor | None, target: Tensor, target_ids: Tensor | None) -> None:
        out_of, into = source.view(torch.int32), target.view(torch.int32)
        grid = len(source if source_ids is None else source_ids), cdiv(into.shape[1], _COPY_WORDS)
        Launch.of(rowwise.copy_units, grid, out_of, source_ids, into, target_ids, into.shape[1], BLOCK=_COPY_WORDS)()

    def _calls(self, op: Op, step: Step, angles: dict[ops.Attention, Rows]) -> Iterator[Callable[[], None]]:
        match op:
            # Left to PyTorch on purpose: they are elementwise, so no batch can change their bits.
            case ops.Embed() | ops.RopeAngles():
                yield partial(self._plain.run, op, step)
            case ops.Norm():
                yield self._norm(op, step)
            case ops.Linear():
                yield self._linear(op, step)
            case ops.Rope():
                yield self._rope(op, step)
            case ops.Attention():
                yield from self._attention(op, step, angles.get(op))
            case ops.Convolution():
                yield self._convolution(op, step)
            case ops.Scan():
                yield self._scan(op, step)
            case _:
                raise NotImplementedError(f"there is no Triton kernel for {type(op).__name__}")

    def _strided(self, step: Step, *views: Rows | None) -> list[Any]:
        tensors = [self._tensors.rows(rows, step.rows) if rows else None for rows in views]
        return [argument for one in tensors for argument in (one, 0 if one is None else one.stride(0))]

    def _norm(self, op: ops.Norm, step: Step) -> Launch:
        block = next_power_of_2(op.group_width)
        return Launch.of(
            rowwise.norm,
            (step.rows, op.x.width // op.group_width),
            *self._strided(step, op.x, op.gate),
            self._weights[op.weight],
            self._tensors.optional(op.bias),
            *self._strided(step, op.out),
            op.epsilon,
            WIDTH=op.group_width,
            CENTERED=op.centered,
            ACCUMULATE=op.accumulate,
            BLOCK=block,
            CHAINED=self._chip.chains,
            num_warps=min(8, max(1, block // 256)),
        )

    def _tiled(self, tensor: Tensor, *tile: int) -> tuple[Any, int | None]:
        if self._chip.has_copy_engine and tensor.data_ptr() % 16 == 0:
            return TensorDescriptor.from_tensor(tensor, list(tile)), None
        return tensor, tensor.stride(0)

    def _linear(self, op: ops.Linear, step: Step) -> Launch:
        x, matrix = self._tensors.rows(op.x, step.rows), self._weights[op.matrix]
        tiling, (outputs, inputs) = product_tiling(self._chip, step.rows, x, matrix), matrix.shape
        tiles = cdiv(step.rows, tiling.rows) * cdiv(outputs, tiling.outputs)
        return Launch.of(
            matmul.matmul,
            (min(tiles, self._chip.processors) if tiling.persistent else tiles,),
            *self._tiled(x, tiling.rows, tiling.inputs),
            *self._tiled(matrix, tiling.outputs, tiling.inputs),
            self._tensors.optional(op.bias),
            *self._strided(step, op.out),
            step.rows,
            op.scale,
            OUTPUTS=outputs,
            INPUTS=inputs,
            ACTIVATION=op.activation,
            GATED=self._tensors.graph.weights[op.matrix].use == "gated",
            ACCUMULATE=op.accumulate,
            TILE_ROWS=tiling.rows,
            TILE_OUTPUTS=tiling.outputs,
            TILE_INPUTS=tiling.inputs,
            PERSISTENT=tiling.persistent,
            CHAINED=self._chip.chains,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def _rope(self, op: ops.Rope, step: Step) -> Launch:
        heads, half = op.out.width // op.angles.width, op.angles.width // 2
        sizes = {"HEADS": heads, "HALF": half, "BLOCK_HEADS": next_power_of_2(heads), "BLOCK": next_power_of_2(half)}
        return Launch.of(rowwise.rope, (step.rows,), *self._strided(step, op.out, op.angles), **sizes)

    def _attention_tiling(self, heads: _Heads, rows: int) -> AttentionTiling:
        return attention_tiling(self._chip, rows, heads.group, heads.dim, self._precise)

    def _attention(self, op: ops.Attention, step: Step, angles: Rows | None) -> Iterator[Launch]:
        heads, pool, block = _Heads.of(op), self._tensors.state(op.state), max(16, next_power_of_2(op.head_dim))
        kv_heads, tiling = heads.queries // heads.group, self._attention_tiling(heads, step.rows)
        shared = {"HEADS": heads.queries, "DIM": op.head_dim, "BLOCK": block, "CHAINED": self._chip.chains}
        paging = {"PAGE": self._tensors.page_tokens, "WINDOW": op.window_tokens}
        staged_heads = min(next_power_of_2(heads.queries), max(1, _STAGED_FLOATS // block))
        yield Launch.of(
            attention.stage_tokens,
            (step.rows, cdiv(heads.queries, staged_heads)),
            *self._strided(step, op.q, op.k, op.v, angles),
            self._queries,
            pool,
            pool.stride(0),
            step.positions,
            step.row_spans,
            step.spans,
            step.pages,
            op.scale * math.log2(math.e),
            KV_HEADS=kv_heads,
            BLOCK_HEADS=staged_heads,
            **paging,
            **shared,
        )
        # A grid is fixed when its step is recorded, so programs take further blocks in turn if there are more.
        blocks = max(step.rows // (tiling.rows // heads.group) + 1, cdiv(2 * self._chip.processors, kv_heads))
        out, work = self._strided(step, op.out), self._work[heads]
        yield Launch.of(
            attention.attend,
            (kv_heads, blocks),
            self._queries,
            *out,
            pool,
            pool.stride(0),
            work,
            step.pages,
            self._parts,
            GROUP=heads.group,
            SPLIT=_SPLIT_TOKENS,
            TILE=tiling.keys,
            ROWS=tiling.rows,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **paging,
            **shared,
        )
        grid = heads.queries, min(step.rows, cdiv(16 * self._chip.processors, heads.queries))
        yield Launch.of(attention.merge_splits, grid, *out, work, self._parts, num_warps=1, **shared)

    def _convolution(self, op: ops.Convolution, step: Step) -> Launch:
        weight, tails = self._weights[op.weight], self._tensors.state(op.state)
        return Launch.of(
            mamba.convolution,
            (len(step.spans), cdiv(op.x.width, _CONVOLUTION_CHANNELS)),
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
        )

    def _scan(self, op: ops.Scan, step: Step) -> Launch:
        heads, states = op.dt.width, self._tensors.state(op.state)
        return Launch.of(
            mamba.scan,
            (len(step.spans), heads, cdiv(op.x.width // heads, _SCAN_CHANNELS)),
            *self._strided(step, op.x, op.b, op.c, op.dt),
            *(self._weights[one] for one in (op.a, op.d, op.dt_bias)),
            *self._strided(step, op.out),
            states,
            states.stride(0),
            step.spans,
            *(min(limit, torch.finfo(torch.float32).max) for limit in (op.dt_min, op.dt_max)),
            DIM=op.x.width // heads,
            SIZE=op.state_size,
            HEADS_PER_GROUP=heads * op.state_size // op.b.width,
            BLOCK_DIM=_SCAN_CHANNELS,
            BLOCK_SIZE=next_power_of_2(op.state_size),
        )
