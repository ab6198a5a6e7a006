"""Predicts a step's time from the steps before it, so that prefill chunks do not stall running streams.

Work is counted in tokens at the start of a sequence. A token further in counts for more, as its attention is longer.
"""

import math

from baton.core.step import StepPlan

# Steps vary, so the aim is below the target.
_AIM = 0.85
# A step with less prefill than this is mostly the fixed cost of reading the weights, and would mislead.
_LEAST_PREFILL_WORK = 8.0
# The estimate follows a slower step quickly, and a faster one slowly.
_RISE, _FALL = 0.5, 0.15
_WORK_BEFORE_ANY_MEASUREMENT = 32.0


class Pacer:
    def __init__(self, target_step_s: float, tokens_per_doubling: float) -> None:
        self._target_step_s = target_step_s
        self._tokens_per_doubling = tokens_per_doubling
        self._seconds_per_work: float | None = None

    def token_work(self, position: float) -> float:
        return 1 + position / self._tokens_per_doubling

    def prefill_allowance(self, stream_work: float) -> float:
        """Prompts always get a third of the step, so streams that alone miss the target cannot starve them."""
        if self._seconds_per_work:
            total = _AIM * self._target_step_s / self._seconds_per_work
        else:
            total = _WORK_BEFORE_ANY_MEASUREMENT if self._target_step_s < math.inf else math.inf
        return max(total - stream_work, stream_work / 2, _LEAST_PREFILL_WORK + 1)

    def observe(self, plan: StepPlan, duration_s: float) -> None:
        works = [(span.length * self.token_work(span.start + span.length / 2), span) for span in plan]
        if sum(work for work, span in works if span.length - span.drafts > 1) < _LEAST_PREFILL_WORK / 2:
            return
        measured = duration_s / sum(work for work, _ in works)
        known = self._seconds_per_work or measured
        self._seconds_per_work = known + (measured - known) * (_RISE if measured > known else _FALL)
