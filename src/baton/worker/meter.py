"""Books each step's time to the work that it did, so that a router can tell how many workers each role needs."""

import math

from baton.core.step import StepPlan
from baton.protocol.control import Effort
from baton.scheduler.scheduler import Scheduler
from baton.worker.config import WorkerConfig

_SMOOTHING = 0.2
# A target that a lone stream all but misses cannot be met by adding workers, so a step may always take this much more.
_LEAST_SLOWDOWN = 1.25


class Meter:
    def __init__(self, config: WorkerConfig, scheduler: Scheduler) -> None:
        self._config, self._scheduler = config, scheduler
        self._export_s = self._own_prompt_s = self._stream_s = 0.0
        # Of steps without a long prompt: the recent time, and the least that it has been, which every step pays.
        self._step_s, self._fixed_s = 0.0, math.inf

    @property
    def effort(self) -> Effort:
        return Effort(self._export_s, self._own_prompt_s, self._stream_s)

    def observe(self, plan: StepPlan, duration_s: float) -> None:
        """Call before the step's result is applied. Prompts too short for a handoff count as streams."""
        exported, own, streams = 0, 0, len(plan)
        for span in plan:
            if span.length > 1 and (sequence := self._scheduler.sequences.get(span.sequence_id)):
                uncached_tokens = len(sequence.tokens) - (sequence.cached_tokens or 0)
                if sequence.yields_snapshot:
                    exported, streams = exported + span.length, streams - 1
                elif uncached_tokens > self._config.max_local_prefill and not sequence.is_stream:
                    own, streams = own + span.length, streams - 1
        if streams == len(plan):
            self._step_s += _SMOOTHING * (duration_s - self._step_s) if self._step_s else duration_s
            self._fixed_s = min(self._fixed_s, self._step_s)
        else:
            prompts_s = max(0, duration_s - self._step_s) if streams else duration_s
            self._export_s += prompts_s * exported / (exported + own)
            self._own_prompt_s += prompts_s * own / (exported + own)
        if streams and self._step_s:
            self._stream_s += self._step_s - self._fixed_s * (1 - self._fullness(streams))

    def _fullness(self, streams: int) -> float:
        """These streams as a part of the most that its rows, its pools and its target allow."""
        scheduler, slack_s = self._scheduler, max(self._config.target_step_s, _LEAST_SLOWDOWN * self._fixed_s)
        held = max(pool.used / pool.total for pool in scheduler.cache.pools.values())
        return max(
            streams / scheduler.max_sequences,
            held * streams / max(streams, len(scheduler.sequences) - scheduler.waiting_count),
            (self._step_s - self._fixed_s) / (slack_s - self._fixed_s),
        )
