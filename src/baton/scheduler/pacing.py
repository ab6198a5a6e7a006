"""Predicts a step's time from the steps before it, so that prefill chunks do not stall running streams.

A step pays for the weights that it reads and for its work. Work is counted in tokens at the start of a sequence: one
further in counts for more, as its attention is longer.
"""

import math
from bisect import bisect_left, bisect_right

from baton.core.experts import Sparsity
from baton.core.step import StepPlan

# Steps vary, so the aim is below the target.
_AIM = 0.85
# Of the speed that a prompt would have alone. It comes before the target, which streams alone may already miss.
_LEAST_PROMPT_SPEED = 1 / 3
# The estimates follow a slower step quickly, and a faster one slowly.
_RISE, _FALL = 0.6, 0.25
# Until steps show better, reading a token's weights is taken to last as long as this much work.
_WORK_PER_READ = 16.0
_DENSE = Sparsity()


class Pacer:
    def __init__(self, target_step_s: float, tokens_per_doubling: float, sparsity: Sparsity = _DENSE) -> None:
        self._target_step_s = target_step_s
        self._tokens_per_doubling = tokens_per_doubling
        self._sparsity = sparsity
        self._read_s = self._work_s = 0.0

    def token_work(self, position: float) -> float:
        return 1 + position / self._tokens_per_doubling

    def span_work(self, start: int, end: int) -> float:
        return (end - start) * self.token_work((start + end) / 2)

    def prefill_allowance(self, rows: int, work: float, position: int, most_tokens: int) -> float:
        """The work that a prompt at `position` may add to a step that has these rows and this work."""
        if self._target_step_s == math.inf:
            return math.inf
        each = self.token_work(position)
        if not self._work_s:
            return 2 * _WORK_PER_READ

        def step_s(tokens: int) -> float:
            return self._seconds(rows + tokens, work + tokens * each)

        counts = range(1, most_tokens + 1)
        on_time = bisect_right(counts, _AIM * self._target_step_s, key=step_s)
        # With experts, a short chunk reads nearly as much as a long one, so it takes more than a third of the tokens.
        least_per_s = _LEAST_PROMPT_SPEED * most_tokens / self._seconds(most_tokens, most_tokens * each)
        too_slow = bisect_left(counts, least_per_s, key=lambda tokens: tokens / step_s(tokens))
        return each * max(on_time, too_slow + 1)

    def observe(self, plan: StepPlan, duration_s: float) -> None:
        """Each estimate takes its share of the error: decode teaches the cost of reading, prefill that of work."""
        if duration_s <= 0:
            return
        rows = sum(span.length for span in plan)
        work = sum(self.span_work(span.start, span.start + span.length) for span in plan)
        if not self._work_s:
            self._work_s = duration_s / math.hypot(_WORK_PER_READ * self._sparsity.reads(rows), work)
            self._read_s = _WORK_PER_READ * self._work_s
        expected_s = self._seconds(rows, work)
        correction = (duration_s / expected_s) ** (_RISE if duration_s > expected_s else _FALL)
        work_share = (work * self._work_s / expected_s) ** 2
        self._work_s *= correction**work_share
        self._read_s *= correction ** (1 - work_share)

    def _seconds(self, rows: int, work: float) -> float:
        """Reading and arithmetic overlap, so this is near the longer of the two."""
        return math.hypot(self._sparsity.reads(rows) * self._read_s, work * self._work_s)
