"""Keeps one front running."""

import asyncio
import contextlib
import itertools
import socket
import subprocess
import time
from collections.abc import Callable
from typing import Any, Protocol

import psutil
from msgspec.structs import replace

from baton.api.engine import FrontStatus
from baton.core.errors import StartupError
from baton.engine.census import Account
from baton.node.launching import describe_exit, start_module
from baton.node.supervisor import Backoff
from baton.serve.fronts.setup import Ask, Poll, Polled, Start, Stop, ToParent
from baton.telemetry.tally import Tally, added
from baton.transport.doors import door_pair
from baton.transport.frames import Link
from baton.transport.tasks import first_of

# A front that takes longer to answer, or to take a connection, is passed over until it speaks again.
PATIENCE_S = 0.5
# Counted in checks, so that a pause of this process blames nobody.
_IDLE_CHECKS, _BUSY_CHECKS, _CHECK_S = 5, 60, 1.0


class Child:
    """One process. It starts at once and then waits for its `Start`, so that it can import while the model loads."""

    def __init__(self) -> None:
        # This process keeps both ends of the first door, to take back what a front that fails has not taken.
        (self.clients, self.untaken), (self.workers, workers) = door_pair(), door_pair()
        self.sock, theirs = socket.socketpair()
        with theirs, workers.sock:
            fds = [theirs.fileno(), self.untaken.sock.fileno(), workers.sock.fileno()]
            self.process = start_module("baton.serve.fronts.process", list(map(str, fds)), fds)

    @property
    def cpu_s(self) -> float:
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system

    def end(self, grace_s: float = 0) -> str:
        """Says how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_s)
        self.process.kill()
        return describe_exit(self.process.wait())


class Owner(Protocol):
    def front_changed(self) -> None: ...

    def take_back(self, client: socket.socket) -> None: ...

    def pass_on(self, worker: socket.socket, front: int) -> None: ...

    def answer(self, ask: Ask, reply: Callable[[object], None]) -> None: ...


class Keeper:
    def __init__(self, start: Start, child: Child, owner: Owner) -> None:
        # The last that it gave. None until its process is up.
        self.account: Account | None = None
        self.is_up = asyncio.Event()
        self.is_late = False
        self._start, self._owner = start, owner
        self._child: Child | None = child
        self._link = Link(ToParent, self._receive)
        self._earlier_tally: Tally = {}
        self._polls: dict[int, asyncio.Future[Polled]] = {}
        self._numbers = itertools.count()
        self._silent_checks = 0
        self._has_started = False
        self._stopped = asyncio.Event()
        self._door_check: asyncio.TimerHandle | None = None

    @property
    def name(self) -> str:
        return self._start.name

    @property
    def tally(self) -> Tally:
        """Over all its lives. All that was ever shown came through here, so no counter goes back."""
        return added(self._earlier_tally, self.account.tally) if self.account else self._earlier_tally

    def status(self, *, needs_workers: bool) -> FrontStatus:
        account, pid = self.account or Account(), self._child.process.pid if self._child else None
        status = FrontStatus(self.name, pid, "ready", account.requests, self._start.restarts)
        if not self.account or (needs_workers and not account.has_had_workers):
            return replace(status, state="starting")
        return replace(status, state="stuck" if self.is_late else "stopping" if account.is_stopping else "ready")

    async def run(self) -> None:
        """Returns once it has been stopped. Raises if the first start fails."""
        backoff = Backoff()
        while not self._stopped.is_set():
            cause = await self._live_once()
            if self._stopped.is_set():
                return
            if not self._has_started:
                raise StartupError(f"{self.name} did not start: {cause}")
            await first_of(backoff.wait(self.name, cause), self._stopped.wait())
            self._start = replace(self._start, restarts=self._start.restarts + 1)

    def stop(self, stop: Stop) -> None:
        self._stopped.set()
        if self.account:
            self._link.send(stop)
        else:
            self._link.close()

    def give_client(self, client: socket.socket) -> None:
        """Raises OSError if too many are waiting for it."""
        assert self._child
        self._child.clients.put(client, time.monotonic_ns())
        self._door_check = self._door_check or asyncio.get_running_loop().call_later(PATIENCE_S, self._check_door)

    def give_worker(self, worker: socket.socket) -> None:
        """It dials again if this fails."""
        with worker, contextlib.suppress(OSError):
            if self._child and self.account:
                self._child.workers.put(worker)

    async def poll(self, *, with_activity: bool) -> dict[str, Any] | None:
        """Brings its account up to date if it answers in time, and returns its activity if that is asked for."""
        if not self.account or self.is_late:
            return None
        self._link.send(Poll(number := next(self._numbers), with_activity))
        self._polls[number] = asyncio.get_running_loop().create_future()
        try:
            return (await asyncio.wait_for(self._polls[number], PATIENCE_S)).activity
        except TimeoutError:
            self.is_late = True
            return None
        finally:
            del self._polls[number]

    async def _live_once(self) -> str:
        try:
            child = self._child = self._child or Child()
        except OSError as error:
            return str(error)
        link = self._link = Link(ToParent, self._receive)
        link.send(self._start)
        child.workers.attend(self._owner.pass_on)
        grace_s = 0.0
        try:
            await link.attach(child.sock)
            fault = await self._watch(link, child)
            # One that is crashing closes its link before it has printed why.
            grace_s = _CHECK_S if self.account and not fault else 0
        finally:
            link.close()
            self._earlier_tally, self.account, self._child = self.tally, None, None
            self.is_up.clear()
            for client, _ in list(child.untaken.take_all()):
                self._owner.take_back(client)
            for door in (child.clients, child.untaken, child.workers):
                door.close()
            self._owner.front_changed()
            ending = await asyncio.to_thread(child.end, grace_s)
        return fault or ending

    async def _watch(self, link: Link, child: Child) -> str:
        """Returns when it has ended, or else with why it has to. One that starts or computes may be silent longer."""
        self._silent_checks, idle_checks = 0, 0
        while idle_checks < _IDLE_CHECKS and self._silent_checks < _BUSY_CHECKS:
            if self.account:
                link.send(Poll(next(self._numbers)))
            self._silent_checks += 1
            cpu_s = child.cpu_s
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.closed.wait(), _CHECK_S)
                return ""
            # Any message has set the count back to 0.
            is_silent = self._silent_checks > 0
            self.is_late |= is_silent
            idle_checks = idle_checks + 1 if is_silent and self.account and child.cpu_s == cpu_s else 0
        return f"it did not answer for {self._silent_checks * _CHECK_S:g} s"

    def _check_door(self) -> None:
        self._door_check = None
        if not self._child or (put_at_ns := self._child.untaken.first_number()) is None:
            return
        if (left_s := PATIENCE_S - (time.monotonic_ns() - put_at_ns) / 1e9) > 0:
            self._door_check = asyncio.get_running_loop().call_later(left_s, self._check_door)
            return
        self.is_late = True
        for client, _ in list(self._child.untaken.take_all()):
            self._owner.take_back(client)

    def _receive(self, message: ToParent) -> None:
        if isinstance(message, Ask):
            self._owner.answer(message, self._link.send)
            return
        self.account, self.is_late, self._silent_checks, self._has_started = message.account, False, 0, True
        self.is_up.set()
        if message.number is not None and (poll := self._polls.get(message.number)) and not poll.done():
            poll.set_result(message)
        self._owner.front_changed()
