"""The process that holds the port and the weights, and keeps the fronts and the workers running."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from functools import partial

import uvloop
from msgspec.structs import replace

from baton.deploy.deployment import prepare
from baton.deploy.front import Front, load_front_alone
from baton.engine.census import Census
from baton.engine.cluster import HOW_TO_JOIN
from baton.node.launching import early_workers
from baton.node.staging import Stager
from baton.serve.fronts.dealer import Dealer
from baton.serve.fronts.keeper import Child, Keeper
from baton.serve.fronts.setup import Ask, Order, Start, Stop, Told
from baton.serve.fronts.shared_worker import SharedWorker
from baton.serve.server import open_port, stop_on_signals
from baton.telemetry.tally import added
from baton.transport.tasks import Tasks, first_of, together


def serve_fronts(order: Order, sock: socket.socket) -> None:
    model, options = order.model, order.options
    with contextlib.ExitStack() as ending:
        children = []
        for _ in range(order.fronts):
            children.append(Child())
            ending.callback(children[-1].end)
        if not order.has_own_workers:
            uvloop.run(Parent(order, load_front_alone(model, options), children, sock).serve([], [HOW_TO_JOIN]))
            return
        with early_workers(own.tensor_parallel_size for _, _, own in options.workers()) as processes:
            deployment = prepare(model, options, options.workers(), order.wiring)
        parent, stager = Parent(order, deployment.front, children, sock), Stager(deployment.shelf)
        pairs = zip(deployment.workers, processes, strict=True)
        workers = [SharedWorker(setup, stager, ranks, model, parent.keepers) for setup, ranks in pairs]
        uvloop.run(parent.serve(workers, deployment.describe()))


class Parent:
    def __init__(self, order: Order, front: Front, children: Sequence[Child], sock: socket.socket) -> None:
        start = Start.of(order, front)
        self.keepers = [Keeper(replace(start, name=f"front-{n}"), child, self) for n, child in enumerate(children)]
        self._order, self._sock = order, sock
        self._dealer = Dealer(sock, self.keepers, needs_workers=order.has_own_workers)
        self._workers: Sequence[SharedWorker] = ()
        self._is_whole = asyncio.Event()
        self._last_stop: Stop | None = None
        self._tasks = Tasks()

    async def serve(self, workers: Sequence[SharedWorker], banner: list[str]) -> None:
        """The workers stop after the fronts, and store what is pending."""
        self._workers = workers
        try:
            await first_of(self._keep_fronts(banner), *(worker.run() for worker in workers))
        finally:
            await self._tasks.cancel()

    def front_changed(self) -> None:
        if all(one.account and len(one.account.workers) == len(self._workers) for one in self.keepers):
            self._is_whole.set()
        accounts = filter(None, (keeper.account for keeper in self.keepers))
        if self._last_stop == Stop("refuse") and all(one.is_done for one in accounts):
            self._stop(Stop("leave"))

    def take_back(self, client: socket.socket) -> None:
        self._dealer.deal(client)

    def pass_on(self, worker: socket.socket, front: int) -> None:
        self.keepers[front].give_worker(worker)

    def answer(self, ask: Ask, reply: Callable[[object], None]) -> None:
        self._tasks.spawn(self._take_census(ask, reply))

    async def _keep_fronts(self, banner: list[str]) -> None:
        try:
            await together([self._open_when_whole(banner), *(keeper.run() for keeper in self.keepers)])
        finally:
            self._dealer.close()

    async def _open_when_whole(self, banner: list[str]) -> None:
        await self._is_whole.wait()
        stop_on_signals(self._order.http, partial(self._stop, Stop("refuse")), partial(self._stop, Stop("abort")))
        open_port(self._sock, self._order.http, [*banner, f"{len(self.keepers)} fronts share the port"])
        self._dealer.open()

    def _stop(self, stop: Stop) -> None:
        self._last_stop = stop
        for keeper in self.keepers:
            keeper.stop(stop)

    async def _take_census(self, ask: Ask, reply: Callable[[object], None]) -> None:
        keepers = self.keepers
        for worker in self._workers:
            worker.send_digests()
        activities = await asyncio.gather(*(keeper.poll(with_activity=ask.with_activity) for keeper in keepers))
        census = Census(
            [keeper.status(needs_workers=self._order.has_own_workers) for keeper in keepers],
            [replace(keeper.account, tally={}) for keeper in keepers if keeper.account],
            added(*(keeper.tally for keeper in keepers)),
            list(filter(None, activities)),
            {worker.id: worker.describe() for worker in self._workers},
        )
        reply(Told(ask.number, census))
