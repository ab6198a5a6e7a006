"""A batch on the device. It always lies at the same addresses, so that a recorded step can be replayed on the next."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.backends.executor import SPAN_FIELDS, Batch
from baton.backends.torch.tensors import upload

_LARGEST_BUCKET = 256


class Step(NamedTuple):
    rows: int
    tokens: Tensor
    positions: Tensor
    # -1 for a row that only pads the step. Such a row has a span of its own, of length 0.
    row_spans: Tensor
    spans: Tensor
    pages: Tensor
    # Every span is one token, and the rows are padded to a bucket.
    decoding: bool


def buckets(max_spans: int) -> list[int]:
    """The sizes to which steps of single tokens are padded."""
    sizes = [1, 2, 4, 8, *range(16, 64, 16), *range(64, _LARGEST_BUCKET + 1, 32)]
    return sizes[: 1 + sum(size < max_spans for size in sizes)]


class Inputs:
    def __init__(self, device: torch.device, max_rows: int, max_spans: int, max_pages: int) -> None:
        self.buckets = buckets(max_spans)
        # Multiples of four keep each part aligned.
        self._row_room, self._span_room = (-(-max(count, self.buckets[-1]) // 4) * 4 for count in (max_rows, max_spans))
        self._pages_from = 3 * self._row_room + SPAN_FIELDS * self._span_room
        self._words = torch.zeros(self._pages_from + max_pages + 1, dtype=torch.int32, device=device)

    def load(self, batch: Batch) -> Step:
        rows, span_count = len(batch.tokens), len(batch.spans)
        words = np.zeros(self._pages_from + len(batch.pages), np.int32)
        tokens, positions, row_spans = words[: 3 * self._row_room].reshape(3, -1)
        spans = words[3 * self._row_room : self._pages_from].reshape(-1, SPAN_FIELDS)
        tokens[:rows], positions[:rows], words[self._pages_from :] = batch.tokens, batch.positions, batch.pages
        row_spans[:rows], row_spans[rows:] = np.repeat(np.arange(span_count), batch.spans[:, 2]), -1
        spans[:span_count], spans[span_count:, 0] = batch.spans, np.arange(rows, rows + len(spans) - span_count)
        self._words[: len(words)].copy_(upload(words, self._words.device))
        if rows == span_count and rows <= self.buckets[-1]:
            bucket = next(size for size in self.buckets if size >= rows)
            return self.step(bucket, bucket, decoding=True)
        return self.step(rows, span_count, decoding=False)

    def step(self, rows: int, span_count: int, *, decoding: bool) -> Step:
        tokens, positions, row_spans = self._words[: 3 * self._row_room].view(3, -1)[:, :rows]
        spans = self._words[3 * self._row_room : self._pages_from].view(-1, SPAN_FIELDS)[:span_count]
        return Step(rows, tokens, positions, row_spans, spans, self._words[self._pages_from :], decoding)
