"""The router on an event loop. Its subclasses bring the workers."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, assert_never

from msgspec.structs import replace

from baton.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from baton.core.request import Request, Update
from baton.deploy.front import Front
from baton.deploy.options import Options
from baton.engine.steering import Steering
from baton.engine.tickets import Tickets
from baton.protocol.control import Join, News, Role, ToWorker
from baton.router.actions import Changed, Expel, Moved, Reassigned, RouterAction, Tell
from baton.router.records import Loan, Member
from baton.router.router import TICK_S, Router
from baton.telemetry.ledger import Ledger
from baton.telemetry.logs import engine_id
from baton.telemetry.metrics import Metrics
from baton.transport.sockets import reachable_at
from baton.transport.tasks import Tasks

_logger = logging.getLogger("baton")


class RouterEngine:
    """Serves inside `async with`."""

    def __init__(self, front: Front, options: Options, secret: bytes, model_name: str, source: str = "") -> None:
        """`source` names the model to a worker that is refused."""
        self.prompter = front.prompter
        self.is_stopping, self.closed = False, asyncio.Event()
        self._router = Router(
            options.max_waiting,
            front.identity,
            source,
            target_first_token_s=options.target_ttft_ms / 1000,
            moves_roles=options.auto_roles,
        )
        self.steering = Steering(self._router, self._carry_out)
        self._max_waiting = options.max_waiting
        self._most_rows = 0
        self._metrics = Metrics(model_name, self._router)
        self._ledger = Ledger(self._metrics)
        self._tickets = Tickets(secret, repr(sorted(front.identity.items())).encode(), options.lease_seconds)
        self._listeners: dict[str, Callable[[Update], object]] = {}
        # A worker may outlive its router, and must not take a new request for an old one.
        self._incarnation, self._numbers = secrets.token_hex(4), itertools.count()
        self._ticking = False
        self._tasks = Tasks()

    @property
    def rows(self) -> int:
        """The most requests that have been able to run at once."""
        return self._most_rows

    async def __aenter__(self) -> Self:
        raise NotImplementedError

    async def __aexit__(self, *_: object) -> None:
        self.abort_requests()
        self.prompter.compiler.sandbox.close()
        await self._tasks.cancel()

    def describe(self) -> list[str]:
        """For the banner."""
        raise NotImplementedError

    def submit(
        self, requests: Sequence[Request], on_update: Callable[[Update], object], label: str, ticket: str | None
    ) -> list[str]:
        would_be_held = self.steering.paused or not self._router.members
        if self.closed.is_set() or (self.is_stopping and would_be_held):
            raise UnavailableError("the engine is shutting down")
        if not self._most_rows:
            raise UnavailableError("no worker has joined yet")
        if len(requests) > (most := self._most_rows + self._max_waiting):
            limit = f"--max-num-seqs and --max-waiting allow {most}"
            raise InvalidRequestError(f"{len(requests)} choices can never be taken at once: {limit}", "n")
        if not self._router.has_room_for(len(requests)):
            raise OverloadedError(f"the queue is full: its limit is {self._max_waiting} requests (--max-waiting)")
        ids = [engine_id(label, f"{self._incarnation}-{next(self._numbers)}") for _ in requests]
        loan = self._tickets.redeem(requests[0], ticket, ids[0]) if ticket and requests else None
        for request_id, request in zip(ids, requests, strict=True):
            self._listeners[request_id] = on_update
            self._ledger.arrived(request_id, request)
            own_loan = loan if loan and request.tokens == requests[0].tokens else None
            self._carry_out(self._router.submit(request_id, request, own_loan, more=request_id != ids[-1]))
        return ids

    def cancel(self, request_id: str, *, answered: bool = False) -> None:
        self._ledger.cancelled(request_id, answered=answered)
        self._carry_out(self._router.cancel(request_id))

    def abort_requests(self) -> None:
        """Ends every request with an error, and takes no more."""
        self.is_stopping = True
        self.closed.set()
        self.steering.close()
        listeners, self._listeners = self._listeners, {}
        for request_id, listener in listeners.items():
            listener(Update(request_id, [], 0, "error", "the engine shut down before the reply was finished"))
            self.cancel(request_id)

    def issue_ticket(self, request: Request, cached_tokens: int, local_host: str) -> str | None:
        if (holder := self._router.holder_of(request)) is None:
            return None
        lender = replace(holder.as_sender, peer=reachable_at(holder.hello.peer, local_host))
        return self._tickets.issue(request, Loan(lender, cached_tokens))

    def change_worker(self, worker: str, role: Role | None, draining: bool | None) -> dict[str, Any]:
        if (member := self._router.members.get(worker)) is None:
            known = ", ".join(list(self._router.members)[:20]) or "none"
            raise InvalidRequestError(
                f"there is no live worker {worker[:200]!r}; there are: {known}", None, "not_found"
            )
        if role is not None:
            _logger.info("%s changes its role from %s to %s", worker, member.role, role)
            self._carry_out(self._router.set_role(worker, role, time.time_ns()))
        if draining is not None:
            _logger.info("%s %s", worker, "is told to drain" if draining else "is no longer draining")
            self._carry_out(self._router.set_draining(worker, draining, time.time_ns()))
        return self._member_status(member)

    def healthy(self) -> bool:
        self._carry_out(self._router.probe())
        return not self.is_stopping and self._router.healthy

    def status(self) -> dict[str, Any]:
        hardware = {member.hello.hardware for member in self._router.members.values()}
        same_answer = len(hardware) <= 1 and "torch" not in hardware
        edition = self.steering.edition
        return {
            "requests": len(self._router.jobs),
            "same_answer": same_answer,
            "paused": self.steering.paused,
            "weights": edition.weights,
            "adapters": edition.adapters,
            "workers": self._worker_statuses(),
            "workers_needed": self._router.demand.workers_needed,
        }

    def load(self) -> int:
        return len(self._router.jobs)

    def metrics(self) -> bytes:
        return self._metrics.render()

    def activity(self) -> dict[str, Any]:
        return self._ledger.activity()

    def _worker_statuses(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _tell(self, worker: str, message: ToWorker) -> None:
        raise NotImplementedError

    def _expel(self, worker: str, reason: str) -> None:
        raise NotImplementedError

    def _member_status(self, member: Member) -> dict[str, Any]:
        status, state = member.status, "ready" if member.responsive else "stuck"
        if member.draining and member.responsive:
            state = "drained" if member.is_idle else "draining"
        if member.edition != self._router.editions.current and member.responsive:
            state = "stale" if member.lacks == self._router.editions.current else "updating"
        return {
            "id": member.id,
            "role": member.role,
            "pid": member.hello.pid,
            "ranks": member.hello.ranks,
            "host": member.hello.peer.tcp_address and member.hello.peer.tcp_address[0],
            "hardware": member.hello.hardware,
            "kernels": member.hello.kernels,
            "state": state,
            "routers": 1 + member.others.routers,
            "running": status.running,
            "waiting": status.waiting,
            "pools": status.pools,
            "counters": status.counters,
            "stored_cache": status.store,
            "transports": {name.rpartition("#")[0]: transport for name, transport in status.transports.items()},
        }

    def _join(self, join: Join) -> None:
        self._carry_out(self._router.join(join))
        self._most_rows = max(self._most_rows, self._router.decode_rows)

    def _report(self, worker: str, report: News) -> None:
        self._carry_out(self._router.report(worker, report))

    def _leave(self, worker: str, fault: str | None) -> None:
        self._carry_out(self._router.leave(worker, fault))

    def _tick(self) -> None:
        self._ticking = False
        self._carry_out(self._router.tick())

    def _carry_out(self, actions: list[RouterAction]) -> None:
        for action in actions:
            match action:
                case Update():
                    self._ledger.updated(action)
                    find = self._listeners.pop if action.finish else self._listeners.get
                    if listener := find(action.request, None):
                        listener(action)
                case Moved():
                    self._ledger.moved(action)
                case Tell(worker, message):
                    self._tell(worker, message)
                case Expel(worker, reason):
                    self._expel(worker, reason)
                case Reassigned(worker, role):
                    _logger.info("%s changes its role to %s, to follow the traffic", worker, role)
                case Changed():
                    self.steering.changed(action)
                case _:
                    assert_never(action)
        self.steering.check_pauses()
        if self._router.needs_ticks and not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_S, self._tick)
