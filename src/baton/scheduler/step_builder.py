"""Shares one step's tokens among the sequences that are in it."""

import math

from baton.cache.cache import Cache
from baton.core.step import Span
from baton.scheduler.pacing import Pacer
from baton.scheduler.sequence import Sequence


class StepBuilder:
    def __init__(self, cache: Cache, budget: int) -> None:
        self.budget = budget
        # Those that are not streams.
        self.prompts: list[Sequence] = []
        self._cache = cache
        self._ends: dict[Sequence, int] = {}
        self._drafts: dict[Sequence, list[int]] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._ends

    @property
    def has_spare_budget(self) -> bool:
        return sum(prompt.goal - self._ends[prompt] for prompt in self.prompts) < self.budget

    def extend(self, sequence: Sequence, most_tokens: int, limit: int | None = None) -> int:
        """Lengthens the sequence's span, up to its goal or `limit`, and returns by how much."""
        assert sequence.holding
        start = self._ends.get(sequence, sequence.holding.length)
        limit = limit or sequence.fork_at or sequence.goal
        end = self._cache.grow(sequence.holding, min(limit, start + min(most_tokens, self.budget)))
        if end > start:
            if sequence not in self._ends and not sequence.is_stream:
                self.prompts.append(sequence)
            self._ends[sequence] = end
            self.budget -= end - start
        return end - start

    def complete_streams(self) -> None:
        """A stream gets its next token only from a span that has all those before it."""
        for sequence in self._ends:
            if sequence.remaining > 1 and sequence.is_stream:
                self.extend(sequence, sequence.remaining)

    def share_among_prompts(self, pacer: Pacer) -> None:
        """Half goes to the oldest, so that it cannot starve, and the rest to those that are nearest their end."""
        if not self.prompts or not self.budget:
            return
        oldest, allowance = min(self.prompts), math.inf
        # An export's last token is no stream: nobody is waiting for it in rhythm.
        if any(sequence.is_stream and not sequence.yields_snapshot for sequence in self._ends):
            rows = sum(end - sequence.computed for sequence, end in self._ends.items())
            work = sum(pacer.span_work(sequence.computed, end) for sequence, end in self._ends.items())
            allowance = pacer.prefill_allowance(rows, work, oldest.computed, self.budget)
        turns = [(oldest, 0.5), *((prompt, 1) for prompt in sorted(self.prompts, key=_nearness))]
        for prompt, share in turns:
            work = pacer.token_work(self._ends[prompt])
            allowance -= work * self.extend(prompt, math.ceil(share * min(self.budget, max(0, allowance) / work)))
        # Drafts would make the step late just as prompts would.
        self.budget = int(min(self.budget, max(0, allowance) / pacer.token_work(oldest.computed)))

    def add_drafts(self, most_tokens: int) -> None:
        """Drafts get only what prompts have left, in tokens, time and pages."""
        for sequence, end in list(self._ends.items()):
            if sequence.is_stream and sequence.report_from == end == len(sequence.tokens):
                drafts = sequence.drafter.draft(sequence.tokens, most_tokens)
                self._drafts[sequence] = drafts[: self.extend(sequence, len(drafts), sequence.request.max_length - 1)]

    def spans(self) -> list[tuple[Sequence, Span]]:
        return [(sequence, self._span(sequence, end)) for sequence, end in self._ends.items()]

    def _span(self, sequence: Sequence, end: int) -> Span:
        assert sequence.holding
        start, drafts = sequence.holding.length, self._drafts.get(sequence, [])
        tokens, placement = sequence.tokens[start : end + 1] + drafts, self._cache.placement(sequence.holding)
        return Span(
            sequence.id,
            start,
            end - start,
            tokens,
            placement,
            sequence.report_from,
            sequence.request.sampling,
            drafts=len(drafts),
            history=sequence.tokens,
            constraint=sequence.constraint,
            tentative=self._cache.tentative(sequence.holding, end, len(drafts)),
            adapter=sequence.request.adapter,
        )


def _nearness(prompt: Sequence) -> tuple[int, int]:
    return prompt.remaining, prompt.arrival
