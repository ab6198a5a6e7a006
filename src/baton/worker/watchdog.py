"""Notices, on a clock, that a worker has work and is not getting on."""

from enum import Enum, auto

# Cancelling is not progress: after this many in a row, the fault is the worker's.
_STRIKES = 3


class Verdict(Enum):
    FINE = auto()
    CANCEL_BLOCKER = auto()
    REPLACE_WORKER = auto()


class Watchdog:
    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        # Set well before the verdict, so that `/health` tells first.
        self.stuck = False
        self._stalled_since: float | None = None
        self._step_progress = 0
        self._strikes = 0

    def step_finished(self, made_progress: bool) -> None:
        self._stalled_since, self.stuck = None, False
        if made_progress:
            self._strikes = 0

    def check(self, now: float, *, stepping: bool, step_progress: int, blocked: bool) -> Verdict:
        """`blocked` is having work, no step, and no wait that will end by a deadline of its own."""
        stalled = step_progress == self._step_progress if stepping else blocked
        self._step_progress = step_progress
        if not stalled:
            self._stalled_since, self.stuck = None, False
            return Verdict.FINE
        if self._stalled_since is None:
            self._stalled_since = now
        self.stuck = now - self._stalled_since >= self.limit_s / 3
        if now - self._stalled_since < self.limit_s:
            return Verdict.FINE
        self._stalled_since, self.stuck = None, False
        self._strikes += 1
        return Verdict.REPLACE_WORKER if stepping or self._strikes >= _STRIKES else Verdict.CANCEL_BLOCKER
