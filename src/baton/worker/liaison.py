"""Stands between a worker's process and a router on another host, so that each may outlive the other."""

from enum import Enum, auto
from typing import NamedTuple

from baton.protocol.control import Duty, Goodbye, Greet, Hello, Join, Report, Role, Staged, ToWorker
from baton.worker.actions import Exit, Warn

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 1.0
_GREETING_DEADLINE_S = 5.0


class TellProcess(NamedTuple):
    message: ToWorker


class HangUp(NamedTuple):
    """Close the link. It must still be answered."""


class SetTimer(NamedTuple):
    """Answer with `timer_fired`, unless another takes its place first."""

    delay_s: float


# A `Join` is sent over a new link, and answered with `link_ended`. Reports and a goodbye follow it there.
LiaisonAction = Join | Report | Staged | Goodbye | HangUp | TellProcess | SetTimer | Exit | Warn


class _Link(Enum):
    # It needs a fresh hello from the process first.
    WANTED = auto()
    OPEN = auto()
    CLOSING = auto()
    # Until the next try.
    RESTING = auto()


class Liaison:
    def __init__(self, worker: str, role: Role, incarnation: str, model: str) -> None:
        self._worker, self._incarnation, self._model = worker, incarnation, model
        self._duty = Duty(role)
        self._link = _Link.WANTED
        self._process_is_up = False
        self._retry_s, self._last_problem = _FIRST_RETRY_S, ""

    def from_process(self, message: Hello | Report | Staged) -> list[LiaisonAction]:
        if not isinstance(message, Hello):
            return [message] if self._link is _Link.OPEN else []
        if not self._process_is_up:
            self._process_is_up = True
            return self._greet()
        self._link = _Link.OPEN
        return [Join(self._worker, self._duty, self._incarnation, message, self._model)]

    def from_router(self, message: ToWorker) -> list[LiaisonAction]:
        if isinstance(message, Duty):
            self._duty = message
            return []
        return [TellProcess(message)]

    def process_gone(self, fault: str | None) -> list[LiaisonAction]:
        """`fault` is None if it left in good order."""
        self._process_is_up = False
        if self._link is not _Link.OPEN:
            return []
        self._link = _Link.CLOSING
        return [HangUp()] if fault else [Goodbye("it was told to stop"), HangUp()]

    def link_ended(self, problem: str | None) -> list[LiaisonAction]:
        """`problem` says why it could not join. It is None if it had joined."""
        if problem is None:
            self._retry_s, problem = _FIRST_RETRY_S, "the link broke"
        pause, is_news = SetTimer(self._retry_s), problem != self._last_problem or self._retry_s == _FIRST_RETRY_S
        self._link = _Link.RESTING
        self._retry_s, self._last_problem = min(2 * self._retry_s, _LONGEST_RETRY_S), problem
        return [Warn(problem), pause] if is_news else [pause]

    def timer_fired(self) -> list[LiaisonAction]:
        if self._link is _Link.RESTING:
            self._link = _Link.WANTED
            return self._greet()
        if self._link is _Link.WANTED and self._process_is_up:
            self._process_is_up = False
            return [Exit(f"it did not answer for {_GREETING_DEADLINE_S:g} s")]
        return []

    def _greet(self) -> list[LiaisonAction]:
        """Also shows whether it was the process, and not the network, that fell silent."""
        is_due = self._link is _Link.WANTED and self._process_is_up
        return [TellProcess(Greet()), SetTimer(_GREETING_DEADLINE_S)] if is_due else []
