"""A worker's first process: carries out the actions of one `Worker` with real sockets, threads and time."""

import asyncio
import logging
import os
import queue
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, assert_never

from msgspec.structs import replace

from baton.backends.executor import Executor
from baton.backends.memory import SharedMemory
from baton.core.state import Unit
from baton.core.step import Constraint, StepPlan, StepResult
from baton.deploy.setup import WorkerSetup
from baton.node.booting import boot
from baton.node.borrowing import Borrowed
from baton.node.build import build_digest
from baton.node.executors import load_edition, start_executor, start_porter
from baton.node.launching import Inheritance
from baton.node.lockstep import Leading, leading
from baton.node.porters import DistantPorter
from baton.node.storing import StoreRunner
from baton.protocol.control import Adopted, Goodbye, Hello, Report, ToWorker
from baton.protocol.editions import Edition
from baton.protocol.messages import Send
from baton.runner.steps import run_steps
from baton.telemetry.logs import note, warn
from baton.text.constraints import Compiler, deep_stacks
from baton.text.restrictions import start_constraint
from baton.transport.dialling import Dialler
from baton.transport.frames import Link
from baton.transport.peers import Peers
from baton.transport.porter import AnyPorter
from baton.transport.whole_pools import WholePools
from baton.worker.actions import (
    Action,
    CompileGrammar,
    Exit,
    InterruptStep,
    LoadEdition,
    Note,
    RunStep,
    RunStoreTask,
    StartCopy,
    StopCompiling,
    StopCopy,
    Warn,
)
from baton.worker.worker import Worker

_TICK_S, _FLUSH_CHECK_S = 0.1, 0.005
_logger = logging.getLogger("baton")


class WorkerProcess:
    """The logic runs on the event loop. Steps run on a thread of their own, so no message waits for one."""

    def __init__(self, setup: WorkerSetup, given: Inheritance) -> None:
        name, wiring, runs = f"{setup.id}#{secrets.token_hex(4)}", setup.wiring, [rank.runs for rank in setup.ranks]
        self._loop = asyncio.get_running_loop()
        self._borrowed = Borrowed(given.borrower)
        if len(hardware := {setup.backend.hardware(rank.device) for rank in setup.ranks}) > 1:
            raise RuntimeError(f"its ranks would round differently: {' and '.join(sorted(hardware))}")
        own, pools = start_executor(setup, given.team, self._borrowed)
        self._executor: Executor = leading(own, [wires.steps for wires in given.wires]) if given.team else own
        porters: list[AnyPorter] = [
            start_porter(setup, 0, pools, locate=self._locate, on_reading=self._reading_from),
            *(DistantPorter(wires, locate=self._locate, on_reading=self._reading_from) for wires in given.wires),
        ]
        store, spec = setup.config.store, setup.config.spec
        self._store = StoreRunner(store, spec, WholePools(porters, runs, spec.unit_bytes)) if store else None
        self._peers = Peers(
            name,
            Dialler(wiring.secret, setup.transport),
            porters,
            runs,
            on_message=lambda peer, message: self._handle(self._worker.from_peer, peer, message),
            on_lost=lambda peer_name: self._handle(self._worker.peer_lost, peer_name),
            host=wiring.host,
            port=wiring.port,
        )
        (own_hardware,) = hardware
        config = replace(setup.config, rounding=f"{own_hardware} {build_digest(setup.backend)}")
        self._worker: Worker = Worker(self._peers.address, config, own_hardware)
        self._router = Link(ToWorker, partial(self._handle, self._worker.from_router))
        self._compiler = Compiler(setup.vocabulary)
        self._compiler.index_vocabulary()
        self._compiling: dict[str, Future[Constraint]] = {}
        self._copies: dict[str, asyncio.Task[None]] = {}
        self._plans: queue.SimpleQueue[StepPlan | Callable[[], None]] = queue.SimpleQueue()
        self._kernels = setup.backend.kernels
        self._ticking = False

    async def serve(self, sock: socket.socket) -> None:
        """Returns when its parent has hung up, and what was pending is stored."""
        with deep_stacks():
            threading.Thread(target=self._run_steps, name="steps", daemon=True).start()
        self._loop.add_signal_handler(signal.SIGTERM, self._leave)
        self._carry_out(self._worker.hello())
        await self._router.attach(sock)
        await self._router.closed.wait()
        await self._flush()

    def _leave(self) -> None:
        # The router has all that it takes to continue each request elsewhere.
        self._router.send(Goodbye("it was told to stop"))
        if not self._store:
            os._exit(0)

    async def _flush(self) -> None:
        """The parent waits for this only if the stop is a clean one."""
        if store := self._worker.config.store:
            self._handle(self._worker.stop)
            give_up_at = self._loop.time() + store.flush_s
            while not self._worker.is_flushed:
                if self._loop.time() >= give_up_at:
                    warn(f"the stored cache lacks what its disk did not take within {store.flush_s:g} s of the stop")
                    return
                await asyncio.sleep(_FLUSH_CHECK_S)

    def _handle(self, event: Any, *arguments: object) -> None:
        try:
            # The loop's clock counts whole milliseconds, and a step may take less.
            for action in event(*arguments, time.monotonic()):
                self._carry_out(action)
        except Exception:
            # The books may no longer add up. A fresh worker is the safe way on.
            _logger.exception("the worker hit a bug in Baton")
            os._exit(1)
        if self._worker.needs_ticks and not self._ticking:
            self._ticking = True
            self._loop.call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self._handle(self._worker.tick, self._executor.progress)

    def _carry_out(self, action: Action) -> None:
        match action:
            case Report() | Adopted():
                self._router.send(action)
            case Hello():
                self._router.send(replace(action, pid=os.getpid(), kernels=self._kernels))
            case RunStep(plan):
                self._executor.interrupted = False
                self._plans.put(plan)
            case InterruptStep():
                self._executor.interrupted = True
            case LoadEdition(edition):
                self._plans.put(partial(self._load, edition, *self._borrowed.take(edition)))
            case CompileGrammar(attempt, request):
                compiling = self._compiling[attempt] = start_constraint(self._compiler, request)
                compiling.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._grammar_done, attempt))
            case StopCompiling(attempt):
                self._compiling[attempt].cancel()
            case Send(peer, message):
                self._peers.send(peer, message)
            case StartCopy(transfer, sender, units, destinations):
                copy = self._copies[transfer] = asyncio.create_task(
                    self._peers.pull(sender, transfer, units, destinations)
                )
                copy.add_done_callback(partial(self._copy_done, transfer))
            case StopCopy(transfer):
                self._copies[transfer].cancel()
            case RunStoreTask(number, task):
                assert self._store
                self._store.start(task, partial(self._handle, self._worker.store_task_done, number))
            case Warn(text, about):
                warn(text, about)
            case Note(text, about):
                note(text, about)
            case Exit(reason):
                _logger.error("giving up: %s", reason)
                os._exit(1)
            case _:
                assert_never(action)

    async def _locate(self, transfer: str, units: list[Unit]) -> list[int] | None:
        return self._worker.exports.locate(transfer, units)

    def _reading_from(self, sender_name: str, transport: str, setback: str) -> None:
        self._handle(self._worker.reading_from, sender_name, transport, setback)

    def _grammar_done(self, attempt: str) -> None:
        compiling = self._compiling.pop(attempt)
        error = asyncio.CancelledError() if compiling.cancelled() else compiling.exception()
        self._handle(self._worker.grammar_ready, attempt, error or compiling.result())

    def _copy_done(self, transfer: str, copy: asyncio.Task[None]) -> None:
        del self._copies[transfer]
        error = asyncio.CancelledError() if copy.cancelled() else copy.exception()
        self._handle(self._worker.copy_done, transfer, error and (str(error) or type(error).__name__))

    def _run_steps(self) -> None:
        run_steps(
            self._executor, self._next_plan, lambda outcome: self._loop.call_soon_threadsafe(self._step_ended, outcome)
        )

    def _next_plan(self) -> StepPlan:
        while callable(work := self._plans.get()):
            work()
        return work

    def _load(self, edition: Edition, weights: SharedMemory | None, adapters: dict[str, SharedMemory]) -> None:
        try:
            if isinstance(self._executor, Leading):
                self._executor.announce(edition)
            load_edition(self._executor, weights, adapters)
        except Exception as error:
            self._carry_out(Exit(f"it could not take the new weights or adapters: {error}"))

    def _step_ended(self, outcome: StepResult | Exception) -> None:
        if isinstance(outcome, Exception):
            self._step_failed(f"{type(outcome).__name__}: {outcome}")
        else:
            self._handle(self._worker.step_done, outcome)

    def _step_failed(self, cause: str) -> None:
        try:
            self._executor.check()
        except RuntimeError as error:
            self._carry_out(Exit(f"no step can follow one that failed ({cause}): {error}"))
        self._handle(self._worker.step_failed, cause)


if __name__ == "__main__":
    boot(WorkerProcess)
