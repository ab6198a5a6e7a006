"""Runs a graph with PyTorch. Nothing in a step waits for the device until its tokens are fetched at the end."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from baton.backends.executor import SPAN_FIELDS, Batch, Pick, Picked
from baton.backends.graph import Graph, Op, Pool
from baton.backends.memory import SharedMemory
from baton.backends.torch.inputs import Inputs, Step
from baton.backends.torch.pages import DevicePages
from baton.backends.torch.plain_ops import PlainOps
from baton.backends.torch.sampling import pick_tokens
from baton.backends.torch.tensors import HEAD_ROWS, Tensors, upload

_NOTHING = np.zeros(0, np.int32)


class TorchExecutor:
    def __init__(
        self,
        graph: Graph,
        weights: SharedMemory,
        *,
        device: str,
        triton: bool,
        threads: int,
        max_rows: int,
        max_spans: int,
        max_length: int,
        page_tokens: int,
        pool_sizes: Mapping[Pool, int],
        vocab_size: int,
    ) -> None:
        self.interrupted, self.progress = False, 0
        self._graph, self._device, self._max_rows = graph, torch.device(device), max_rows
        self._on_gpu = self._device.type == "cuda"
        self._vocab_size = min(vocab_size, graph.logits.width)
        self._recordings: dict[int, torch.cuda.CUDAGraph] = {}
        torch.set_num_threads(threads)
        # Triton's interpreter multiplies bf16 wrongly.
        narrow_types = {torch.float16, *[torch.bfloat16] * self._on_gpu} if triton else set()
        with self._on_device():
            # A span has a table for each of the two paged pools.
            self._inputs = Inputs(self._device, max_rows, max_spans, 2 * max_spans * -(-max_length // page_tokens))
            rows = max(max_rows, self._inputs.buckets[-1])
            self.tensors = Tensors(graph, weights, self._device, narrow_types, rows, page_tokens, pool_sizes)
            self._ops = PlainOps(self.tensors)
            if triton:
                from baton.backends.torch.triton_ops import TritonOps

                self._ops = TritonOps(self.tensors, max_length)
            self.pages = DevicePages(self.tensors, self._ops)
            self.hidden = self.tensors.rows(graph.hidden, rows)
            if self._on_gpu:
                self.warm_up()
                self._record_decoding()

    def warm_up(self) -> None:
        """Compiles every variant of every kernel, on steps that are all padding, so that no request waits for one."""
        self._inputs.load(Batch(_NOTHING, _NOTHING, _NOTHING.reshape(0, SPAN_FIELDS), _NOTHING))
        for size in self._inputs.buckets:
            self._run(self._graph.body, self._inputs.step(size, size, decoding=True))
        for rows in (1, self._max_rows):
            self._run(self._graph.body, self._inputs.step(rows, 1, decoding=False))
        self.pick([0], [Pick(-1, 1.0, 0, 0.5, 0.5, 1)])
        for pool in self.tensors.pools:
            staged = self.pages.staging(pool, 1)
            self.pages.read(pool, [0], staged)
            self.pages.write(pool, [0], staged)

    def check(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)

    def copy_page(self, pool: Pool, source: int, destination: int) -> None:
        with self._on_device():
            self.tensors.pools[pool][destination].copy_(self.tensors.pools[pool][source])

    def forward(self, batch: Batch) -> None:
        if not 0 < len(batch.tokens) <= self._max_rows:
            raise ValueError(f"a step of {len(batch.tokens)} tokens does not fit {self._max_rows} rows")
        # On a GPU, an index out of range would end the whole context.
        if not 0 <= batch.tokens.min() <= batch.tokens.max() < self._graph.embedded_tokens:
            raise ValueError("a token is outside the embedding table")
        with self._on_device():
            step = self._inputs.load(batch)
            if step.decoding and self._recordings:
                self._recordings[step.rows].replay()
                self.progress += 1
            else:
                self._run(self._graph.body, step)

    def pick(self, rows: Sequence[int], picks: Sequence[Pick]) -> list[Picked]:
        top_count = min(self._vocab_size, max((pick.top_logprobs for pick in picks), default=0))
        top_count, parts = max(0, top_count), []
        with self._on_device():
            for first in range(0, len(rows), HEAD_ROWS):
                some = upload(np.array(rows[first : first + HEAD_ROWS], np.int64), self._device)
                self.tensors.rows(self._graph.selected, len(some)).copy_(self.hidden[some])
                self._run(self._graph.head, self._inputs.step(len(some), 0, decoding=False))
                logits = self.tensors.rows(self._graph.logits, len(some))
                parts.append(pick_tokens(logits, self._vocab_size, picks[first : first + HEAD_ROWS], top_count))
            return as_picked(self._fetch(parts), picks, top_count)

    def _fetch(self, parts: list[torch.Tensor]) -> list[list[float]]:
        """A step without tokens waits too: once it is answered, its pages may be read or reused."""
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        return torch.cat(parts).tolist() if parts else []

    def _run(self, ops: Sequence[Op], step: Step) -> None:
        for op in ops:
            if self.interrupted:
                return
            self._ops.run(op, step)
            self.progress += 1

    def _record_decoding(self) -> None:
        memory = torch.cuda.graph_pool_handle()
        for size in reversed(self._inputs.buckets):
            self._recordings[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._recordings[size], memory, torch.cuda.Stream(self._device)):
                self._run(self._graph.body, self._inputs.step(size, size, decoding=True))

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """The current device belongs to the thread, and steps run on another than the one that loaded."""
        try:
            with torch.cuda.device(self._device if self._on_gpu else -1):
                yield
        except torch.OutOfMemoryError:
            advice = "lower --kv-cache-tokens or --max-num-batched-tokens, or end other programs that use it"
            raise MemoryError(f"{self._device} ran out of memory: {advice}") from None


def as_picked(rows: list[list[float]], picks: Sequence[Pick], top_count: int) -> list[Picked]:
    """From the rows that `pick_tokens` gives."""
    return [
        (
            int(token),
            logprob,
            list(zip(map(int, top[:top_count]), top[top_count:], strict=True))[: max(0, pick.top_logprobs)],
        )
        for (token, logprob, *top), pick in zip(rows, picks, strict=True)
    ]
