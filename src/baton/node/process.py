"""A worker process: carries out the actions of one `Worker` with real sockets, threads and time."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import queue
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn, assert_never

import uvloop
from msgspec.structs import replace

from baton.backends.memory import SharedMemory
from baton.core.step import Constraint, StepPlan, StepResult
from baton.deploy.setup import WorkerSetup
from baton.node.borrowing import Borrowed
from baton.node.executors import start_executor
from baton.node.hide_torch import hide_torch
from baton.protocol.control import Goodbye, Hello, Report, ToWorker
from baton.protocol.messages import Send
from baton.runner.steps import run_steps
from baton.telemetry.logs import configure_log, note, warn
from baton.text.constraints import Compiler, deep_stacks
from baton.text.restrictions import start_constraint
from baton.transport.frames import Link, frame, receive_frame
from baton.transport.peers import Peers
from baton.worker.actions import (
    Action,
    CompileGrammar,
    Exit,
    InterruptStep,
    LoadEdition,
    Note,
    RunStep,
    StartCopy,
    StopCompiling,
    StopCopy,
    Warn,
)
from baton.worker.worker import Worker

_TICK_S = 0.1
_PR_SET_PDEATHSIG = 1
_logger = logging.getLogger("baton")


class WorkerProcess:
    """The logic runs on the event loop. Steps run on a thread of their own, so no message waits for one."""

    def __init__(self, setup: WorkerSetup, borrowed: Borrowed) -> None:
        name, wiring = f"{setup.id}#{secrets.token_hex(4)}", setup.wiring
        self._loop = asyncio.get_running_loop()
        self._borrowed = borrowed
        weights, adapters = borrowed.take(setup.config.edition)
        assert weights
        self._executor, pools = start_executor(setup, weights)
        self._executor.set_adapters(adapters)
        self._peers = Peers(
            name,
            wiring.secret,
            setup.transport,
            pools,
            on_message=lambda peer, message: self._handle(self._worker.from_peer, peer, message),
            on_lost=lambda peer_name: self._handle(self._worker.peer_lost, peer_name),
            locate=lambda transfer, units: self._worker.exports.locate(transfer, units),
            on_reading=lambda sender, way, setback: self._handle(self._worker.reading_from, sender, way, setback),
            host=wiring.host,
            port=wiring.port,
        )
        self._worker: Worker = Worker(self._peers.address, setup.config, setup.backend.hardware(setup.device))
        self._router = Link(ToWorker, partial(self._handle, self._worker.from_router))
        self._compiler = Compiler(setup.vocabulary)
        self._compiler.index_vocabulary()
        self._compiling: dict[str, Future[Constraint]] = {}
        self._copies: dict[str, asyncio.Task[None]] = {}
        self._plans: queue.SimpleQueue[StepPlan | Callable[[], None]] = queue.SimpleQueue()
        self._kernels = setup.backend.kernels
        self._ticking = False

    async def serve(self, sock: socket.socket) -> None:
        """Returns when the router is gone."""
        with deep_stacks():
            threading.Thread(target=self._run_steps, name="steps", daemon=True).start()
        self._loop.add_signal_handler(signal.SIGTERM, self._leave)
        self._carry_out(self._worker.hello())
        await self._router.attach(sock)
        await self._router.closed.wait()

    def _leave(self) -> NoReturn:
        # Nothing needs saving: the router has all that it takes to continue each request elsewhere.
        self._router.send(Goodbye("it was told to stop"))
        os._exit(0)

    def _handle(self, event: Any, *arguments: object) -> None:
        try:
            for action in event(*arguments, self._loop.time()):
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
            case Report():
                self._router.send(action)
            case Hello():
                self._router.send(replace(action, pid=os.getpid(), kernels=self._kernels))
            case RunStep(plan):
                self._executor.interrupted = False
                self._plans.put(plan)
            case InterruptStep():
                self._executor.interrupted = True
            case LoadEdition(edition):
                self._plans.put(partial(self._load, *self._borrowed.take(edition)))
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
            case Warn(text, about):
                warn(text, about)
            case Note(text, about):
                note(text, about)
            case Exit(reason):
                _logger.error("giving up: %s", reason)
                os._exit(1)
            case _:
                assert_never(action)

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

    def _load(self, weights: SharedMemory | None, adapters: dict[str, SharedMemory]) -> None:
        try:
            if weights:
                self._executor.replace_weights(weights)
            self._executor.set_adapters(adapters)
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
        except RuntimeError:
            self._carry_out(Exit(f"its device is unusable: {cause}"))
        self._handle(self._worker.step_failed, cause)


async def _run(sock: socket.socket, borrowed: Borrowed) -> None:
    setup: WorkerSetup = await receive_frame(sock, WorkerSetup)
    configure_log(setup.wiring.log_format, setup.wiring.log_requests, setup.id)
    if not setup.backend.uses_torch:
        hide_torch()
    if setup.cpus:
        # The cores may have been taken from this container since they were shared out.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, setup.cpus)
    try:
        process = WorkerProcess(setup, borrowed)
    except Exception as error:
        sock.sendall(frame(Goodbye(" ".join(f"{type(error).__name__}: {error}".split())[:500])))
        return
    gc.freeze()
    await process.serve(sock)
    # Without the interpreter's clean-up, which would wait for a running step.
    os._exit(0)


def main() -> None:
    # A closed link ends a worker too, but not one that is frozen.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sock, borrower = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    sock.setblocking(False)
    borrower.setblocking(False)
    with contextlib.suppress(ConnectionError):
        uvloop.run(_run(sock, Borrowed(borrower)))


if __name__ == "__main__":
    main()
