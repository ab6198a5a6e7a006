"""What the scheduler asks of the runner, and what it gets back."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from baton.core.errors import GenerationError
from baton.core.request import Sampling, Token
from baton.core.state import Kind


class PageTable(NamedTuple):
    """The ids of a sequence's pages from index `first` on."""

    first: int
    ids: array[int]


class PageCopy(NamedTuple):
    kind: Kind
    source: int
    destination: int


class Placement(NamedTuple):
    """Where a span's state lies."""

    tables: dict[Kind, PageTable]
    # The recurrence reads one slot and writes another, or the same. A source of -1 is the zero state.
    source_slot: int
    target_slot: int
    # Pages to copy before the step.
    copies: tuple[PageCopy, ...] = ()


class Constraint(Protocol):
    """A compiled grammar, or whatever else masks the tokens of one sequence."""

    def masks(self, history: list[int], drafts: list[int]) -> list[bytes | None]:
        """A bit for each token that may follow `history`, and then each draft. None allows all.

        The list ends early at a draft that cannot be checked.
        """


class Span(NamedTuple):
    """Tokens `start` to `start + length` of one sequence."""

    sequence_id: str
    start: int
    length: int
    # The span's tokens, and the one after them if it is already known. Empty if the step before has yet to pick it.
    tokens: list[int]
    placement: Placement
    # The first position whose token is to be reported. Each comes from the logits of the position before it.
    report_from: int
    sampling: Sampling
    # This many of the span's last tokens are guesses. A token is sampled in the place of each, to check it.
    drafts: int = 0
    # The sequence's own list of tokens, without the drafts. It does not grow while a step that reads it runs.
    history: list[int] = []  # noqa: RUF012
    constraint: Constraint | None = None
    # This many of its last tokens leave no trace in recurrent state, so those that stand are computed again.
    tentative: int = 0
    adapter: str = ""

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
    errors: dict[str, GenerationError] = field(default_factory=dict)


def continue_from(previous: StepResult, plan: StepPlan) -> StepPlan:
    """Fills in the tokens of a step that was planned while the one before it was running."""
    if plan[0].tokens:
        return plan
    spans = []
    for span in plan:
        # A sequence that failed has ended, and what is computed for it now is thrown away.
        failed = span.sequence_id in previous.errors or span.sequence_id not in previous.tokens
        token = 0 if failed else previous.tokens[span.sequence_id][-1].id
        history = [*span.history[: span.start], token] if span.sampling.shaping else []
        spans.append(span._replace(tokens=[token], history=history))
    return tuple(spans)
