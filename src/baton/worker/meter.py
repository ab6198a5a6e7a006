"""Books each step's time to the work that it did, so that a router can tell how many workers each role needs."""

from baton.core.step import StepPlan
from baton.protocol.control import Effort
from baton.scheduler.scheduler import Scheduler
from baton.worker.config import WorkerConfig

# A target that the fixed part of a step all but misses is not met by adding workers, so rows may always add this much.
_LEAST_SLOWDOWN = 1.25
# The weights of a new step in the recent time, and in the fit. The first steps are left out, as they may compile.
_RECENT, _FITTED, _COLD_STEPS = 0.2, 0.005, 2
# A step counts as at most this many times the recent ones, unless it is as short as a busy host's hiccups, which recur.
_OUTLIER, _HICCUP_S = 3, 0.1
# The rows must vary by this part of their mean to tell what one costs. Until they have, this many double a step.
_LEAST_SPREAD, _ROWS_PER_DOUBLING = 0.1, 16


class _StreamSteps:
    """The time of steps without a long prompt, as a fixed part and a part for each row."""

    def __init__(self) -> None:
        self.recent_s = self._recent_rows = 0.0
        self._count = -_COLD_STEPS
        self._mean_s = self._mean_rows = self._variance = self._covariance = 0.0
        self._row_s: float | None = None

    @property
    def rows_s(self) -> float:
        """The part of `recent_s` that is not fixed."""
        row_s = self.recent_s / (self._recent_rows + _ROWS_PER_DOUBLING) if self._row_s is None else self._row_s
        return min(row_s * self._recent_rows, 0.9 * self.recent_s)

    def observe(self, rows: int, duration_s: float) -> None:
        self._count += 1
        if self._count <= 0:
            return
        if self.recent_s:
            duration_s = min(duration_s, max(_HICCUP_S, _OUTLIER * self.recent_s))
        recent, fitted = max(_RECENT, 1 / self._count), max(_FITTED, 1 / self._count)
        self.recent_s += recent * (duration_s - self.recent_s)
        self._recent_rows += recent * (rows - self._recent_rows)
        more_rows, more_s = rows - self._mean_rows, duration_s - self._mean_s
        self._mean_rows, self._mean_s = self._mean_rows + fitted * more_rows, self._mean_s + fitted * more_s
        self._variance = (1 - fitted) * (self._variance + fitted * more_rows * more_rows)
        self._covariance = (1 - fitted) * (self._covariance + fitted * more_rows * more_s)
        if self._variance > (_LEAST_SPREAD * self._mean_rows) ** 2:
            self._row_s = max(0, self._covariance / self._variance)


class Meter:
    def __init__(self, config: WorkerConfig, scheduler: Scheduler) -> None:
        self._config, self._scheduler = config, scheduler
        self._steps = _StreamSteps()
        self.effort = Effort()

    def observe(self, plan: StepPlan, duration_s: float) -> None:
        """Call before the step's result is applied. Prompts too short for a handoff count as streams."""
        exported, own, streams, rows = 0, 0, len(plan), len(plan)
        for span in plan:
            is_one_token = span.length == 1 and span.start + 1 >= span.report_from
            if not is_one_token and (sequence := self._scheduler.sequences.get(span.sequence_id)):
                rows += span.length - 1
                uncached_tokens = len(sequence.tokens) - (sequence.cached_tokens or 0)
                if sequence.yields_snapshot:
                    exported, streams = exported + span.length, streams - 1
                elif uncached_tokens > self._config.max_local_prefill and not sequence.is_stream:
                    own, streams = own + span.length, streams - 1
        token_s = 0.0
        if exported or own:
            token_s = max(0, duration_s - (self._steps.recent_s if streams else 0)) / (exported + own)
        else:
            self._steps.observe(rows, duration_s)
        before, stream_s = self.effort, self._stream_s(streams) if streams and self._steps.recent_s else 0
        self.effort = Effort(
            before.export_s + exported * token_s, before.own_prompt_s + own * token_s, before.stream_s + stream_s
        )

    def _stream_s(self, streams: int) -> float:
        """Their rows, and of the fixed part their share in a step as full as the rows, pools and target allow."""
        scheduler, rows_s = self._scheduler, self._steps.rows_s
        fixed_s = self._steps.recent_s - rows_s
        longest_step_s = max(self._config.target_step_s, _LEAST_SLOWDOWN * fixed_s)
        held = max(pool.used / pool.total for pool in scheduler.cache.pools.values())
        fullness = max(
            streams / scheduler.max_sequences,
            held * streams / max(streams, len(scheduler.sequences) - scheduler.waiting_count),
            min(streams, rows_s / (longest_step_s - fixed_s)),
        )
        return rows_s + fixed_s * fullness
