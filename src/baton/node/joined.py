"""Keeps one worker running, and keeps it joined to its routers."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import NoReturn, assert_never

from msgspec.structs import replace

from baton.core.errors import StartupError
from baton.deploy.setup import WorkerSetup
from baton.node.launching import Process
from baton.node.staging import Stager
from baton.node.supervisor import Supervisor
from baton.protocol.control import FromRouter, Join, Role
from baton.transport.frames import Link
from baton.transport.handshake import RefusedError
from baton.transport.joining import ask_to_join
from baton.transport.sockets import reachable_at
from baton.transport.tasks import Tasks
from baton.worker.actions import Exit
from baton.worker.liaison import Liaison
from baton.worker.lines import Dial, GiveUp, HangUp, LiaisonAction, SetTimer, TellProcess, TellRouter, Waiting

# Gives a connection to a router, and that router's id.
Way = Callable[[], Awaitable[tuple[socket.socket, str]]]
_logger = logging.getLogger("baton")


@dataclass
class _Call:
    """One try of one address."""

    link: Link
    # None if the liaison hangs up first.
    join: asyncio.Future[Join | None] = field(default_factory=asyncio.Future)
    has_joined: bool = False


class JoinedWorker:
    """Carries out a `Liaison`'s actions. Its subclasses find the routers."""

    # Whether to log how it stands with each router.
    logs_lines = True

    def __init__(self, setup: WorkerSetup, stager: Stager, processes: list[Process], model: str) -> None:
        self.id = setup.id
        self._setup, self._stager, self._processes, self._model = setup, stager, processes, model
        self._liaison = Liaison(setup.id, setup.role, secrets.token_hex(8), model)
        self._calls: dict[str, _Call] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._tasks = Tasks()

    @property
    def is_joined(self) -> bool:
        return any(call.has_joined for call in self._calls.values())

    @property
    def role(self) -> Role:
        return self._liaison.duty.role

    async def run(self) -> NoReturn:
        """Until it is cancelled, which moves its requests elsewhere. Raises if its routers refuse it."""
        liaison = self._liaison
        self._refusal: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._supervisor = Supervisor(
            self._setup,
            self._stager,
            self._processes,
            on_message=lambda message: self._carry_out(liaison.from_process(message)),
            on_gone=lambda fault: self._carry_out(liaison.process_gone(fault)),
        )
        supervising = asyncio.create_task(self._supervisor.run())
        try:
            await self._supervisor.first_boot
            self._find_routers()
            raise StartupError(await self._refusal)
        finally:
            self._carry_out(liaison.process_gone(None))
            supervising.cancel()
            await asyncio.gather(self._tasks.cancel(), supervising, return_exceptions=True)

    def _find_routers(self) -> None:
        """Sees to it that `_set_addresses` is called, now or later."""
        raise NotImplementedError

    def _way_to(self, address: str) -> Way:
        raise NotImplementedError

    def _set_addresses(self, addresses: Collection[str]) -> None:
        self._carry_out(self._liaison.set_addresses(addresses))

    async def _keep_line(self, address: str, way: Way, call: _Call) -> None:
        problem, is_refused = "", False
        try:
            await self._serve_router(address, way, call)
        except OSError as error:
            problem, is_refused = describe_failure(error), isinstance(error, RefusedError)
        finally:
            self._calls.pop(address).link.close()
        self._carry_out(self._liaison.link_ended(address, problem, is_refused=is_refused))

    async def _serve_router(self, address: str, way: Way, call: _Call) -> None:
        sock, router_id = await way()
        with sock:
            self._carry_out(self._liaison.reached(address, router_id))
            # The router would place requests on a process that has ended, and blame them for its death.
            if (join := await call.join) is None or call.link.closed.is_set():
                return
            if sock.family != socket.AF_UNIX:
                peer = reachable_at(join.hello.peer, sock.getsockname()[0])
                join = replace(join, hello=replace(join.hello, peer=peer))
            await ask_to_join(sock, join)
            await call.link.attach(socket.socket(fileno=sock.detach()))
        if self.logs_lines:
            _logger.info("%s joined the router at %s", join.worker, address)
        call.has_joined = True
        await call.link.closed.wait()

    def _dial(self, address: str) -> None:
        link = Link(FromRouter, lambda message: self._carry_out(self._liaison.from_router(address, message)))
        self._calls[address] = _Call(link)
        self._tasks.spawn(self._keep_line(address, self._way_to(address), self._calls[address]))

    def _ring(self, name: str) -> None:
        del self._timers[name]
        self._carry_out(self._liaison.timer_fired(name))

    def _carry_out(self, actions: list[LiaisonAction]) -> None:
        for action in actions:
            match action:
                case TellRouter(address, Join() as join):
                    self._calls[address].join.set_result(join)
                case TellRouter(address, message):
                    self._calls[address].link.send(message)
                case TellProcess(message):
                    self._supervisor.send(message)
                case Dial(address):
                    self._dial(address)
                case HangUp(address):
                    (call := self._calls[address]).link.close()
                    if not call.join.done():
                        call.join.set_result(None)
                case SetTimer(name, delay_s):
                    if name in self._timers:
                        self._timers[name].cancel()
                    self._timers[name] = asyncio.get_running_loop().call_later(delay_s, self._ring, name)
                case Exit(reason):
                    self._supervisor.expel(reason)
                case Waiting(address, problem):
                    if self.logs_lines:
                        _logger.warning("waiting for the router at %s: %s", address, problem)
                case GiveUp(address, refusal):
                    if not self._refusal.done():
                        self._refusal.set_result(f"cannot join the router at {address} with {self._model}: {refusal}")
                case _:
                    assert_never(action)


def describe_failure(error: OSError) -> str:
    return error.strerror or str(error) or "no answer"
