"""A front's process: a router and its HTTP server, which get their connections from the parent."""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import socket
import sys
from typing import assert_never

import uvloop

from baton.core.errors import UnavailableError
from baton.engine.census import Account, Census
from baton.engine.front import FrontEngine, WholeServer
from baton.node.booting import die_with_parent
from baton.node.collecting import collect_rarely
from baton.node.hide_torch import hide_torch
from baton.serve.fronts.setup import Ask, Poll, Polled, Start, Stop, ToFront, Told
from baton.serve.server import HttpServer
from baton.telemetry.logs import configure_log
from baton.text.files import import_transformers
from baton.transport.doors import Door
from baton.transport.frames import Link, receive_frame
from baton.transport.tasks import Tasks

_CENSUS_DEADLINE_S = 5.0
# The parent deals connections to a front until it has heard of its SIGTERM.
_WELCOME_S = 0.7


class FrontProcess(HttpServer):
    def __init__(self, start: Start, clients: Door, workers: Door) -> None:
        order, front = start.unpack()
        configure_log(order.wiring.log_format, order.wiring.log_requests, start.name)
        self._front = FrontEngine(
            order.model,
            order.options,
            order.wiring.secret,
            order.http.names[0],
            front,
            started_at=order.http.started_at,
            has_own_workers=order.has_own_workers,
            on_workers_changed=self._give_account,
        )
        admit = None if order.has_own_workers else self._pass_on
        super().__init__(self._front, order.http, admit, order.fronts, self._survey)
        self._clients, self._workers = clients, workers
        self._parent = Link(ToFront, self._receive)
        self._asks: dict[int, asyncio.Future[Census]] = {}
        self._numbers = itertools.count()
        self._awaits_siblings = False
        self._tasks = Tasks()

    async def live(self, sock: socket.socket) -> None:
        async with self._front:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.stop, _WELCOME_S)
            await self._parent.attach(sock)
            self._tasks.spawn(self._end_with_parent())
            self._workers.attend(lambda worker, _: self._front.admit(worker))
            self._clients.attend(lambda client, _: self._tasks.spawn(self.adopt(client)))
            gc.freeze()
            self._give_account()
            await self.serve([])
        self._give_account()
        # The loop writes at the end of its turn.
        await asyncio.sleep(0)

    def stop(self, welcome_s: float = 0) -> None:
        """A service manager signals every process, so this may come twice for one stop."""
        super().stop(welcome_s)
        self._give_account()

    async def on_tick(self, counter: int) -> bool:
        """In a stop of the whole server, one that is done keeps answering until the parent says that all are."""
        is_done = await super().on_tick(counter)
        if is_done and self._awaits_siblings and not self.should_exit:
            self._give_account()
            return False
        return is_done

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._clients.close()
        await super().shutdown(sockets)

    async def _end_with_parent(self) -> None:
        await self._parent.closed.wait()
        os._exit(1)

    def _pass_on(self, worker: socket.socket, front: int) -> None:
        # It dials again if this fails.
        with worker, contextlib.suppress(OSError):
            self._workers.put(worker, front)

    async def _survey(self, *, with_activity: bool = False) -> WholeServer:
        self._parent.send(Ask(number := next(self._numbers), with_activity))
        self._asks[number] = asyncio.get_running_loop().create_future()
        try:
            return WholeServer(self._front, await asyncio.wait_for(self._asks[number], _CENSUS_DEADLINE_S))
        except TimeoutError:
            raise UnavailableError("the server's main process does not answer") from None
        finally:
            del self._asks[number]

    def _account(self) -> Account:
        return self._front.account(is_done=self._is_done())

    def _give_account(self) -> None:
        self._parent.send(Polled(self._account()))

    def _receive(self, message: ToFront) -> None:
        match message:
            case Poll(number, with_activity):
                self._parent.send(Polled(self._account(), number, self._front.activity() if with_activity else None))
            case Told(number, census):
                if (ask := self._asks.get(number)) and not ask.done():
                    ask.set_result(census)
            case Stop("abort"):
                self.stop_now()
            case Stop(stage):
                self._awaits_siblings = stage == "refuse"
                self.stop()
            case _:
                assert_never(message)


async def _run(parent: socket.socket, clients: socket.socket, workers: socket.socket) -> None:
    parent.setblocking(False)
    await FrontProcess(await receive_frame(parent, Start), Door(clients), Door(workers)).live(parent)
    # Without the interpreter's clean-up, which takes a while and has nothing to save.
    os._exit(0)


if __name__ == "__main__":
    die_with_parent()
    hide_torch()
    collect_rarely()
    import_transformers()
    with contextlib.suppress(ConnectionError):
        uvloop.run(_run(*(socket.socket(fileno=int(fd)) for fd in sys.argv[1:])))
