"""What a backend offers once it has loaded a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from baton.backends.memory import SharedMemory
from baton.core.state import Kind


class Capacity(NamedTuple):
    """What an executor makes room for: the rows and spans of a step, a sequence's tokens, and pages or slots."""

    max_rows: int
    max_spans: int
    max_length: int
    page_tokens: int
    pool_sizes: dict[Kind, int]
    # Tokens from here on are never picked.
    vocab_size: int


class BatchSpan(NamedTuple):
    """A row of `Batch.spans`. The kernels read it in this order."""

    first_row: int
    start: int
    length: int
    # Where the sequence's page 0 stands, or would stand, in `Batch.pages`.
    full_table: int
    window_table: int
    source_slot: int
    target_slot: int
    # The last so many rows leave no trace in the target slot. There are fewer of them than `length`.
    drafts: int = 0


SPAN_FIELDS = len(BatchSpan._fields)


class Batch(NamedTuple):
    """The tokens of several sequences, end to end."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    spans: NDArray[np.int32]
    pages: NDArray[np.int32]
    # The digest of each span's adapter, or an empty string. It may be left out if none has one.
    adapters: Sequence[str] = ()

    def row_adapters(self, addresses: Mapping[str, int], rows: int) -> NDArray[np.int64]:
        """Where each row's adapter lies, or 0, padded to so many rows."""
        found = np.zeros(rows, np.int64)
        if any(self.adapters):
            found[: len(self.tokens)] = np.repeat(
                [addresses[one] if one else 0 for one in self.adapters], self.spans[:, 2]
            )
        return found

    def of_rows(self, rows: NDArray[np.int64]) -> "Batch":
        """Each of these rows as a span of its own, for ops that only read state."""
        positions, spans = self.positions[rows], self.spans[self.spans[:, 0].searchsorted(rows, "right") - 1]
        spans[:, 0], spans[:, 1], spans[:, 2] = range(len(rows)), positions, 1
        return Batch(self.tokens[rows], positions, spans, self.pages)


class Adjustment(NamedTuple):
    """Changes to a row of logits, in this order. They steer the pick, but not the logprobs."""

    history: NDArray[np.int32]
    # Where the output begins in `history`.
    output_from: int
    # Divides the positive logits of the tokens in `history`, and multiplies the negative ones.
    repetition_penalty: float
    # Subtracted once from each token in the output, and once for each time that it is there.
    presence_penalty: float
    frequency_penalty: float
    biased_tokens: NDArray[np.int32]
    biases: NDArray[np.float32]
    # A bit for each token that may be picked. Empty allows all.
    allowed: NDArray[np.int32]


class Pick(NamedTuple):
    """How to get a token from one row of logits."""

    # The token to score, or -1 to sample one.
    known_token: int
    temperature: float
    top_k: int
    top_p: float
    # The row's only randomness, in [0, 1).
    uniform: float
    # -1 for no logprobs at all.
    top_logprobs: int
    min_p: float = 0.0
    adjustment: Adjustment | None = None


class Picked(NamedTuple):
    # -1 if the logits were not finite.
    token: int
    logprob: float
    # The likeliest tokens, with their logprobs.
    top: list[tuple[int, float]]
    # Its place among all tokens, from 1. Only with logprobs.
    rank: int = 0


class Executor(Protocol):
    # Set from any thread to cut the running step short. Its results are then meaningless.
    interrupted: bool
    # For the transports: the `SharedMemory` of each pool, or a device's `DevicePages`.
    pages: Any

    @property
    def progress(self) -> int:
        """Rises for as long as a step is getting on. Readable from any thread."""

    def check(self) -> None:
        """After a step has raised: raises if no later step could succeed either."""

    def replace_weights(self, weights: SharedMemory) -> None:
        """Between two steps, with others for the same graph."""

    def set_adapters(self, adapters: Mapping[str, SharedMemory]) -> None:
        """Between two steps. They are all that later batches may name, by digest."""

    def copy_page(self, kind: Kind, source: int, destination: int) -> None:
        """Takes effect before the next `forward`."""

    def forward(self, batch: Batch) -> None:
        """Runs the body of the graph, which updates the state that the batch names."""

    def pick(self, rows: Sequence[int], picks: Sequence[Pick]) -> list[Picked]:
        """Runs the head on these rows of the last batch and picks a token from each."""


@runtime_checkable
class QueueingExecutor(Executor, Protocol):
    """Its calls only queue work for a device. In its batches, token ~i stands for the i-th token of the last pick."""

    def begin_pick(self, rows: Sequence[int], picks: Sequence[Pick]) -> Callable[[], list[Picked]]:
        """What it returns waits for the step, and may be called on another thread."""
