"""Carries out the actions of a router and of a worker on a virtual clock, for both the simulator and the planner."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import assert_never

from baton.core.errors import GenerationError
from baton.core.request import Update
from baton.core.step import StepPlan
from baton.protocol.control import Adopted, FromRouter, Hello, Report
from baton.protocol.messages import Send
from baton.router.actions import Changed, Expel, Moved, Reassigned, RouterAction, Tell
from baton.sim.clock import Clock
from baton.sim.model import AnyText
from baton.worker import actions
from baton.worker.worker import Worker

# Takes the time.
Event = Callable[[float], list[actions.Action]]


class VirtualRouter(ABC):
    def route(self, router_actions: list[RouterAction]) -> None:
        for action in router_actions:
            match action:
                case Update() | Moved():
                    self._to_client(action)
                case Tell(worker, message):
                    self._tell(worker, message)
                case Expel(worker, reason):
                    self._expel(worker, reason)
                case Reassigned():
                    self._note_move(action)
                case Changed():
                    self._to_operator(action)
                case _:
                    assert_never(action)

    def _note_move(self, move: Reassigned) -> None:
        raise AssertionError(f"roles are fixed, but got {move}")

    def _to_operator(self, outcome: Changed) -> None:
        raise AssertionError(f"nobody asked for a change, but got {outcome}")

    @abstractmethod
    def _to_client(self, news: Update | Moved) -> None: ...

    @abstractmethod
    def _tell(self, worker: str, message: FromRouter) -> None: ...

    @abstractmethod
    def _expel(self, worker: str, reason: str) -> None: ...


class VirtualWorker(ABC):
    def __init__(self, worker: Worker, clock: Clock, tick_s: float, compile_s: float = 0.0) -> None:
        self.worker, self.name = worker, worker.peer.name
        self._clock, self._tick_s, self._compile_s = clock, tick_s, compile_s
        self._ticks, self._ticking = 0, False
        # For the steps that are asked for from now on.
        self._edition = worker.config.edition
        self._compiling: set[str] = set()

    def handle(self, event: Event) -> None:
        for action in event(self._clock.now):
            self._carry_out(action)
        if not self._ticking and self.worker.needs_ticks:
            self._ticking = True
            self.later(self._tick_s, self._tick)

    def later(self, delay_s: float, event: Event) -> None:
        self._clock.after(delay_s, partial(self.handle, event))

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case Report() | Hello() | Adopted():
                self._to_router(action)
            case actions.RunStep():
                self._run_step(action.plan)
            case actions.LoadEdition(edition):
                self._edition = edition
            case Send():
                self._to_peer(action)
            case actions.StartCopy():
                self._start_copy(action)
            case actions.RunStoreTask():
                self._run_store_task(action)
            case actions.Note() | actions.Warn():
                pass
            case actions.InterruptStep() | actions.StopCopy():
                self._cut_short(action)
            case actions.CompileGrammar(attempt):
                self._compiling.add(attempt)
                self.later(self._compile_s, partial(self._compiled, attempt, AnyText()))
            case actions.StopCompiling(attempt):
                self.later(0, partial(self._compiled, attempt, GenerationError("it was stopped")))
            case actions.Exit(reason):
                raise AssertionError(f"{self.name} gave up: {reason}")
            case _:
                assert_never(action)

    def _run_store_task(self, run: actions.RunStoreTask) -> None:
        raise AssertionError(f"{self.name} has no stored cache")

    def _tick(self, now: float) -> list[actions.Action]:
        self._ticks, self._ticking = self._ticks + 1, False
        return self.worker.tick(self._ticks, now)

    def _compiled(self, attempt: str, outcome: AnyText | GenerationError, now: float) -> list[actions.Action]:
        if attempt not in self._compiling:
            return []
        self._compiling.remove(attempt)
        return self.worker.grammar_ready(attempt, outcome, now)

    @abstractmethod
    def _to_router(self, message: Hello | Report | Adopted) -> None: ...

    @abstractmethod
    def _to_peer(self, send: Send) -> None: ...

    @abstractmethod
    def _run_step(self, plan: StepPlan) -> None: ...

    @abstractmethod
    def _start_copy(self, copy: actions.StartCopy) -> None: ...

    @abstractmethod
    def _cut_short(self, action: actions.InterruptStep | actions.StopCopy) -> None: ...
