"""What the scheduler asks of the runner, and what it gets back."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.core.request import Sampling, Token
from baton.core.state import Kind


class PageTable(NamedTuple):
    """The ids of a sequence's pages from index `first` on."""

    first: int
    ids: array[int]


class Placement(NamedTuple):
    """Where a span's state lies."""

    tables: dict[Kind, PageTable]
    # The recurrence reads one slot and writes another, or the same. A source of -1 is the zero state.
    source_slot: int
    target_slot: int


class Span(NamedTuple):
    """Tokens `start` to `start + length` of one sequence."""

    sequence_id: str
    start: int
    length: int
    # The span's tokens, and the one after them if it is already known.
    tokens: list[int]
    placement: Placement
    # The first position whose token is to be reported. Each comes from the logits of the position before it.
    report_from: int
    sampling: Sampling
    # This many of the span's last tokens are guesses. A token is sampled in the place of each, to check it.
    drafts: int = 0

    def known_token(self, position: int) -> int | None:
        index = position - self.start
        return self.tokens[index] if index < len(self.tokens) - self.drafts else None

    @property
    def reported_positions(self) -> range:
        return range(max(self.report_from, self.start + 1), self.start + self.length + 1)


StepPlan = tuple[Span, ...]


@dataclass(slots=True)
class StepResult:
    """By sequence id: the tokens at its reported positions, or why it failed."""

    tokens: dict[str, list[Token]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
