"""The product's router and workers in virtual time, with true step costs and no faults. It tells how fast they are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from baton.core.request import Request, Token, Update
from baton.core.step import StepPlan, StepResult
from baton.handoff.control import Report, Role
from baton.handoff.messages import Peer, Send
from baton.router.router import Router, RouterAction, Tell
from baton.sim.clock import Clock
from baton.sim.costs import StepCosts, work_of
from baton.worker.actions import Action, RunStep, StartCopy
from baton.worker.config import WorkerConfig
from baton.worker.worker import Worker

REPLY_TOKEN = 1
_REPLY = [Token(REPLY_TOKEN)]
_MESSAGE_S, _TICK_S = 0.0002, 0.5


class Hardware(NamedTuple):
    costs: StepCosts
    link_bytes_per_s: float
    # For workers on one host: what each step reads, and what all of them can read together.
    weight_bytes: int = 0
    shared_bytes_per_s: float = math.inf


@dataclass(slots=True)
class Timing:
    sent: float
    on_end: Callable[[], object]
    first: float = math.inf
    last: float = math.inf
    output_tokens: int = 0
    worst_gap_s: float = 0.0


@dataclass(eq=False, slots=True)
class Seat:
    worker: Worker
    busy_s: float = 0.0
    busy_until: float = 0.0
    bytes_per_s: float = 0.0
    link_busy_until: float = 0.0
    ticks: int = 0
    ticking: bool = False


@dataclass
class Fleet:
    workers: Sequence[tuple[Role, WorkerConfig]]
    hardware: Hardware
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        self.timings: dict[str, Timing] = {}
        self.seats: dict[str, Seat] = {}
        self._router = Router(max_waiting=2**31)
        for index, (role, config) in enumerate(self.workers):
            seat = self.seats[f"w{index}"] = Seat(Worker(Peer(f"w{index}"), config))
            self._route(self._router.join(f"w{index}", role, seat.worker.hello()))

    def submit(self, request: Request, on_end: Callable[[], object] = bool) -> None:
        request_id = f"r{len(self.timings)}"
        self.timings[request_id] = Timing(self.clock.now, on_end)
        self._route(self._router.submit(request_id, request))

    def run(self) -> list[Timing]:
        self.clock.run(until=math.inf)
        return list(self.timings.values())

    def _route(self, actions: list[RouterAction]) -> None:
        for action in actions:
            if isinstance(action, Update):
                timing = self.timings[action.request]
                timing.worst_gap_s = max(timing.worst_gap_s, self.clock.now - timing.last)
                timing.first, timing.last = min(timing.first, self.clock.now), self.clock.now
                timing.output_tokens += len(action.tokens)
                if action.finish:
                    self.clock.after(0, timing.on_end)
            elif isinstance(action, Tell):
                seat = self.seats[action.worker]
                self._later(_MESSAGE_S, seat, partial(seat.worker.from_router, action.message))

    def _later(self, delay_s: float, seat: Seat, event: Callable[[float], list[Action]]) -> None:
        self.clock.after(delay_s, lambda: self._carry_out(seat, event(self.clock.now)))

    def _carry_out(self, seat: Seat, actions: list[Action]) -> None:
        worker, now = seat.worker, self.clock.now
        for action in actions:
            if isinstance(action, Report):
                self._route(self._router.report(worker.peer.name, action))
            elif isinstance(action, RunStep):
                self._start_step(seat, action.plan)
            elif isinstance(action, Send):
                other = self.seats[action.peer.name]
                self._later(_MESSAGE_S, other, partial(other.worker.from_peer, worker.peer, action.message))
            elif isinstance(action, StartCopy):
                size_bytes = sum(worker.config.spec.unit_bytes[kind] for kind, _ in action.units)
                seat.link_busy_until = max(now, seat.link_busy_until) + size_bytes / self.hardware.link_bytes_per_s
                done = partial(worker.copy_done, action.transfer, None)
                self._later(seat.link_busy_until - now + 2 * _MESSAGE_S, seat, done)
        if not seat.ticking and worker.needs_ticks:
            seat.ticking = True
            self._later(_TICK_S, seat, partial(self._tick, seat))

    def _tick(self, seat: Seat, now: float) -> list[Action]:
        seat.ticking, seat.ticks = False, seat.ticks + 1
        return seat.worker.tick(seat.ticks, now)

    def _start_step(self, seat: Seat, plan: StepPlan) -> None:
        hardware, work, now = self.hardware, work_of(seat.worker.config.spec, plan), self.clock.now
        duration_s = hardware.costs.seconds(work)
        if hardware.shared_bytes_per_s < math.inf:
            taken = sum(one.bytes_per_s for one in self.seats.values() if one is not seat and one.busy_until > now)
            left = max(hardware.shared_bytes_per_s - taken, hardware.shared_bytes_per_s / len(self.seats))
            duration_s = max(duration_s, (hardware.weight_bytes + work.read_bytes) / left)
            seat.bytes_per_s = (hardware.weight_bytes + work.read_bytes) / duration_s
        seat.busy_s, seat.busy_until = seat.busy_s + duration_s, max(now, seat.busy_until) + duration_s
        tokens = {span.sequence_id: _REPLY for span in plan if span.start + span.length >= span.report_from}
        self._later(seat.busy_until - now, seat, partial(seat.worker.step_done, StepResult(tokens)))
