"""The product's router and workers in virtual time, with true step costs and no faults. It tells how fast they are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from baton.core.request import Request, Token, Update
from baton.core.state import Kind
from baton.core.step import StepPlan, StepResult
from baton.plan.costs import StepCosts, work_of
from baton.protocol.control import Adopted, Duty, Hello, Join, Report, Role, ToWorker
from baton.protocol.messages import Peer, Send
from baton.router.actions import Moved, Reassigned
from baton.router.router import TICK_S, Router
from baton.sim.clock import Clock
from baton.sim.interpreter import VirtualRouter, VirtualWorker
from baton.worker.actions import InterruptStep, StartCopy, StopCopy
from baton.worker.config import WorkerConfig
from baton.worker.worker import Worker

REPLY_TOKEN = 1
_REPLY = [Token(REPLY_TOKEN)]
_MESSAGE_S, _WORKER_TICK_S = 0.0002, 0.5


class Hardware(NamedTuple):
    costs: StepCosts
    # To and from each rank, in a handoff.
    link_bytes_per_s: float
    # For workers on one host: what a step of one row reads, and what all of them can read together.
    weight_bytes: float = 0
    shared_bytes_per_s: float = math.inf
    ranks: int = 1
    # One rank's part of a page or slot. None is the whole.
    rank_unit_bytes: dict[Kind, int] | None = None


@dataclass(slots=True)
class Timing:
    sent: float
    on_end: Callable[[], object]
    first: float = math.inf
    last: float = math.inf
    output_tokens: int = 0
    worst_gap_s: float = 0.0


class Fleet(VirtualRouter):
    def __init__(
        self,
        workers: Sequence[tuple[Role, WorkerConfig]],
        hardware: Hardware,
        prefill_hardware: Hardware | None = None,
        router: Router | None = None,
    ) -> None:
        self.hardware, self.clock, self.router = hardware, Clock(), router or Router(max_waiting=2**31)
        self.moves: list[tuple[float, Reassigned]] = []
        self.timings: dict[str, Timing] = {}
        self.seats: dict[str, Seat] = {}
        for index, (role, config) in enumerate(workers):
            own = prefill_hardware if role == "prefill" else None
            seat = self.seats[f"w{index}"] = Seat(self, Worker(Peer(f"w{index}"), config), own)
            self.route(self.router.join(Join(seat.name, Duty(role), seat.name, seat.worker.hello())))

    def submit(self, request: Request, on_end: Callable[[], object] = bool) -> None:
        request_id = f"r{len(self.timings)}"
        self.timings[request_id] = Timing(self.clock.now, on_end)
        self.route(self.router.submit(request_id, request))

    def run(self) -> list[Timing]:
        self.clock.run(until=math.inf)
        return list(self.timings.values())

    def tick_until(self, end_s: float) -> None:
        """For a router that is to measure the demand. Nothing fails here, so no other needs ticks."""
        for tick in range(1, int(end_s / TICK_S) + 1):
            self.clock.at(tick * TICK_S, lambda: self.route(self.router.tick()))

    def _note_move(self, move: Reassigned) -> None:
        self.moves.append((self.clock.now, move))

    def _to_client(self, news: Update | Moved) -> None:
        if isinstance(news, Update):
            timing, now = self.timings[news.request], self.clock.now
            timing.worst_gap_s = max(timing.worst_gap_s, now - timing.last)
            timing.first, timing.last = min(timing.first, now), now
            timing.output_tokens += len(news.tokens)
            if news.finish:
                self.clock.after(0, timing.on_end)

    def _tell(self, worker: str, message: ToWorker) -> None:
        self.seats[worker].later(_MESSAGE_S, partial(self.seats[worker].worker.from_router, message))

    def _expel(self, worker: str, reason: str) -> None:
        raise AssertionError(f"{worker} was expelled: {reason}")


class Seat(VirtualWorker):
    def __init__(self, fleet: Fleet, worker: Worker, hardware: Hardware | None = None) -> None:
        super().__init__(worker, fleet.clock, _WORKER_TICK_S)
        self.busy_s = self._busy_until = self._bytes_per_s = self._link_busy_until = 0.0
        self._fleet, self._hardware = fleet, hardware or fleet.hardware

    def _to_router(self, message: Hello | Report | Adopted) -> None:
        assert isinstance(message, Report), "nothing here greets a worker"
        self._fleet.route(self._fleet.router.report(self.name, message))

    def _to_peer(self, send: Send) -> None:
        other = self._fleet.seats[send.peer.name]
        other.later(_MESSAGE_S, partial(other.worker.from_peer, self.worker.peer, send.message))

    def _run_step(self, plan: StepPlan) -> None:
        hardware, config, now = self._hardware, self.worker.config, self._clock.now
        work = work_of(hardware.costs.attending, plan)
        duration_s = hardware.costs.seconds(work)
        if hardware.shared_bytes_per_s < math.inf:
            seats = self._fleet.seats.values()
            taken = sum(one._bytes_per_s for one in seats if one is not self and one._busy_until > now)
            left = max(hardware.shared_bytes_per_s - taken, hardware.shared_bytes_per_s / len(seats))
            # A slot is read and written.
            state_bytes = work.read_bytes + 2 * work.spans * config.spec.unit_bytes.get("state", 0)
            moved_bytes = hardware.weight_bytes * config.sparsity.reads(work.rows) + state_bytes
            duration_s = max(duration_s, moved_bytes / left)
            self._bytes_per_s = moved_bytes / duration_s
        self.busy_s, self._busy_until = self.busy_s + duration_s, max(now, self._busy_until) + duration_s
        tokens = {span.sequence_id: _REPLY for span in plan if span.start + span.length >= span.report_from}
        self.later(self._busy_until - now, partial(self.worker.step_done, StepResult(tokens)))

    def _start_copy(self, copy: StartCopy) -> None:
        own, sender, now = self._hardware, self._fleet.seats[copy.sender.name]._hardware, self._clock.now
        unit_bytes = own.rank_unit_bytes or self.worker.config.spec.unit_bytes
        # Every rank pulls its own part at once, and a narrower sender has fewer links to serve them with.
        link_bytes = sum(unit_bytes[kind] for kind, _ in copy.units) * max(1, own.ranks / sender.ranks)
        self._link_busy_until = max(now, self._link_busy_until) + link_bytes / own.link_bytes_per_s
        self.later(self._link_busy_until - now + 2 * _MESSAGE_S, partial(self.worker.copy_done, copy.transfer, None))

    def _cut_short(self, action: InterruptStep | StopCopy) -> None:
        """Work that has begun is charged in full."""
