"""Records a graph as native programs and replays them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import assert_never

import numpy as np

from baton.backends import graph as ops
from baton.backends.buffers import allocate_buffers
from baton.backends.cpu import _native
from baton.backends.cpu.weights import PackedLayout, native_matrix
from baton.backends.executor import Batch, Pick, Picked
from baton.backends.graph import Graph, Op, Pool, Rows, WeightId
from baton.backends.memory import SharedMemory
from baton.backends.weight import Array

# Logits are made this many rows at a time, so scoring a whole prompt needs no more memory than one step of decode.
_HEAD_ROWS = 48
# The attention kernel reads up to four vectors past the last page.
_POOL_PADDING_BYTES = 256
_LINE_FLOATS = 16


def _aligned_rows(rows: int, width: int) -> Array:
    # An odd number of cache lines per row keeps the rows of a tile out of each other's cache sets.
    stride = (-(-width // _LINE_FLOATS) | 1) * _LINE_FLOATS
    flat = np.zeros(rows * stride + _LINE_FLOATS, np.float32)
    start = -flat.ctypes.data // flat.itemsize % _LINE_FLOATS
    return flat[start : start + rows * stride].reshape(rows, stride)[:, :width]


class CpuExecutor:
    def __init__(
        self,
        graph: Graph,
        weights: SharedMemory,
        *,
        instruction_set: str,
        threads: int,
        max_rows: int,
        page_tokens: int,
        pool_sizes: Mapping[Pool, int],
        vocab_size: int,
    ) -> None:
        self._graph = graph
        self._weights = weights
        self._max_rows = max_rows
        self._page_tokens = page_tokens
        self._vocab_size = min(vocab_size, graph.logits.width)
        self._machine = _native.Machine(instruction_set, threads)
        self._layout = PackedLayout(graph, instruction_set)
        self.pool_memory: dict[Pool, SharedMemory] = {}
        # A row of bytes per page or slot.
        self.pools: dict[Pool, Array] = {}
        for pool, unit_bytes in graph.unit_bytes(page_tokens).items():
            size_bytes = pool_sizes[pool] * unit_bytes
            self.pool_memory[pool] = SharedMemory.create(pool, size_bytes + _POOL_PADDING_BYTES)
            self.pools[pool] = self.pool_memory[pool].bytes[:size_bytes].reshape(-1, unit_bytes)
        self._buffers = {
            **allocate_buffers(graph.body, graph.buffer_widths, partial(_aligned_rows, max_rows), [graph.hidden]),
            **allocate_buffers(
                graph.head, graph.buffer_widths, partial(_aligned_rows, _HEAD_ROWS), [graph.selected, graph.logits]
            ),
        }
        self._body, self._head = _native.Program(self._machine), _native.Program(self._machine)
        for op in graph.body:
            self._record(self._body, op)
        for op in graph.head:
            self._record(self._head, op)
        self.hidden, self._selected = self._rows(graph.hidden), self._rows(graph.selected)
        self._logits = self._rows(graph.logits)

    @property
    def interrupted(self) -> bool:
        return self._machine.interrupted

    @interrupted.setter
    def interrupted(self, value: bool) -> None:
        self._machine.interrupted = value

    @property
    def progress(self) -> int:
        return self._machine.ops_done

    def check(self) -> None:
        """A failed step leaves nothing behind on a CPU."""

    def copy_page(self, pool: Pool, source: int, destination: int) -> None:
        self.pools[pool][destination] = self.pools[pool][source]

    def forward(self, batch: Batch) -> None:
        if not 0 < len(batch.tokens) <= self._max_rows:
            raise ValueError(f"a step of {len(batch.tokens)} tokens does not fit {self._max_rows} rows")
        self._body.run(*batch)

    def pick(self, rows: Sequence[int], picks: Sequence[Pick]) -> list[Picked]:
        picked: list[Picked] = []
        for first in range(0, len(rows), _HEAD_ROWS):
            some = rows[first : first + _HEAD_ROWS]
            self._selected[: len(some)] = self.hidden[some]
            self._head.run_rows(len(some))
            picked += self._machine.pick(self._logits, self._vocab_size, picks[first : first + _HEAD_ROWS])
        return picked

    def _rows(self, rows: Rows) -> Array:
        return self._buffers[rows.buffer][:, rows.column : rows.column + rows.width]

    def _weight(self, weight: WeightId) -> Array:
        return self._layout.view(self._weights, weight)

    def _bias(self, weight: WeightId | None) -> Array | None:
        return None if weight is None else self._weight(weight)

    def _matrix(self, weight: WeightId) -> tuple[_native.Matrix, Array]:
        return native_matrix(self._graph.weights[weight]), self._weight(weight)

    def _record(self, program: _native.Program, op: Op) -> None:
        rows, weight, out = self._rows, self._weight, self._rows(op.out)
        match op:
            case ops.Embed():
                program.embed(out, *self._matrix(op.table), op.by_position, op.accumulate, op.scale)
            case ops.Norm():
                gate = None if op.gate is None else rows(op.gate)
                affine = weight(op.weight), self._bias(op.bias)
                program.norm(rows(op.x), out, gate, *affine, op.group_width, op.epsilon, op.centered, op.accumulate)
            case ops.Linear():
                matrix, activation = self._matrix(op.matrix), _native.Activation[op.activation]
                program.linear(rows(op.x), out, *matrix, self._bias(op.bias), activation, op.accumulate, op.scale)
            case ops.RopeAngles():
                program.rope_angles(out, weight(op.frequencies), op.scale)
            case ops.Rope():
                program.rope(out, rows(op.angles))
            case ops.Attention():
                inputs = rows(op.q), rows(op.k), rows(op.v)
                pages = self.pools[op.pool][:, op.offset_token_bytes * self._page_tokens :]
                program.attention(*inputs, out, pages, op.head_dim, self._page_tokens, op.window_tokens, op.scale)
            case ops.Convolution():
                slots = self.pools["state"][:, op.offset_bytes :]
                program.convolution(rows(op.x), out, slots, weight(op.weight), self._bias(op.bias))
            case ops.Scan():
                signals = rows(op.x), rows(op.b), rows(op.c), rows(op.dt)
                slots = self.pools["state"][:, op.offset_bytes :]
                per_head = weight(op.a), weight(op.d), weight(op.dt_bias)
                program.scan(*signals, out, slots, *per_head, op.state_size, *op.dt_limits)
            case _:
                assert_never(op)
