"""Keeps one worker process running."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from baton.core.errors import StartupError
from baton.deploy.setup import WorkerSetup
from baton.deploy.shelf import Stock
from baton.node.staging import Stager
from baton.protocol.control import Adopt, Goodbye, Greet, Hello, Report, Stage, Staged, ToRouter, ToWorker
from baton.transport.frames import Link

# On a GPU, a first start compiles the kernels.
_CPU_BOOT_DEADLINE_S, _GPU_BOOT_DEADLINE_S = 60, 600
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.1, 10.0
# A worker that lived this long was not failing at start, so its back-off begins anew.
_STEADY_S = 10.0
_logger = logging.getLogger("baton")


class Process:
    """Starts at once and then waits for its setup, so that it can import while the model loads."""

    def __init__(self) -> None:
        # Messages go over the first. The second lends memory, which a stream of messages cannot carry.
        (self.sock, theirs), (self._lender, borrower) = (
            socket.socketpair(),
            socket.socketpair(type=socket.SOCK_SEQPACKET),
        )
        self._lender.setblocking(False)
        fds = [theirs.fileno(), borrower.fileno()]
        # Workers find what this process finds. They use none of the BLAS threads that numpy would start.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", "baton.node.process", *map(str, fds)]
        with theirs, borrower:
            # In a session of its own, so that Ctrl-C reaches only the server, which then stops it in good order.
            self._popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=fds, env=environment, start_new_session=True
            )
        self.pid = self._popen.pid

    def lend(self, stock: Stock) -> None:
        """Before the message that tells it to take this edition."""
        socket.send_fds(self._lender, [b"."], [memory.fd for memory in (stock.weights, *stock.adapters)])

    def end(self) -> str:
        """Kills it if it still lives, and says how it ended."""
        self._popen.kill()
        code = self._popen.wait()
        self.sock.close()
        self._lender.close()
        return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}"


@contextlib.contextmanager
def early_processes(count: int) -> Iterator[list[Process]]:
    """They are ended if the block fails."""
    processes = [Process() for _ in range(count)]
    try:
        yield processes
    except BaseException:
        for process in processes:
            process.end()
        raise


class Supervisor:
    def __init__(
        self,
        setup: WorkerSetup,
        stager: Stager,
        process: Process,
        on_message: Callable[[Hello | Report | Staged], object],
        on_gone: Callable[[str | None], object],
    ) -> None:
        """`on_gone` gets the fault, or None if the worker left in good order."""
        self.setup = setup
        self.process: Process | None = process
        self.restarts = 0
        self.first_boot: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stager = stager
        self._staging: asyncio.Task[None] | None = None
        self._staged: Stock | None = None
        self._on_message, self._on_gone = on_message, on_gone
        self._link = Link(ToRouter, self._receive)
        self._boot_deadline_s = _CPU_BOOT_DEADLINE_S if setup.device == "cpu" else _GPU_BOOT_DEADLINE_S
        self._greeted = False
        self._parting_words: str | None = None

    def send(self, message: ToWorker) -> None:
        if isinstance(message, Stage | Greet):
            self._drop_staged()
        if isinstance(message, Stage):
            self._staging = asyncio.create_task(self._stage(message))
            return
        if isinstance(message, Adopt):
            self._adopt()
        self._link.send(message)

    def expel(self, reason: str) -> None:
        self._parting_words = reason
        self._link.close()

    async def run(self) -> None:
        """Runs until it is cancelled, unless the first start fails."""
        backoff_s = _FIRST_BACKOFF_S
        while True:
            started = time.monotonic()
            cause = await self._live_once()
            if not self.first_boot.done():
                self.first_boot.set_exception(StartupError(f"{self.setup.id} did not start: {cause}"))
                return
            if time.monotonic() - started >= _STEADY_S:
                backoff_s = _FIRST_BACKOFF_S
            _logger.warning("%s ended (%s); restarting it in %g s", self.setup.id, cause, backoff_s)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)
            self.restarts += 1

    async def _stage(self, stage: Stage) -> None:
        outcome = await self._stager.stage(stage.edition)
        if isinstance(outcome, str):
            self._on_message(Staged(stage.ask, error=outcome))
        else:
            self._staged = outcome
            self._on_message(Staged(stage.ask, outcome.edition))

    def _adopt(self) -> None:
        """If the process has ended since it was staged, so has its membership."""
        if self.process and self._staged:
            self._stager.shelf.current = self._staged
            try:
                self.process.lend(self._staged)
            except OSError:
                self._link.close()
        self._drop_staged()

    def _drop_staged(self) -> None:
        if self._staging:
            self._staging.cancel()
        self._staging = self._staged = None

    async def _live_once(self) -> str:
        try:
            process = self.process = self.process or Process()
        except OSError as error:
            return str(error)
        link = self._link = Link(ToRouter, self._receive)
        self._greeted, self._parting_words = False, None
        deadline = asyncio.get_running_loop().call_later(self._boot_deadline_s, self._check_boot)
        try:
            with contextlib.suppress(OSError):
                shelf = self._stager.shelf
                process.lend(shelf.current)
                link.send(replace(self.setup, config=self.setup.config.with_edition(shelf.current.edition)))
                await link.attach(socket.socket(fileno=process.sock.detach()))
                await link.closed.wait()
            self._on_gone(None if self._parting_words else f"{self.setup.id} died")
        finally:
            deadline.cancel()
            link.close()
            self._drop_staged()
            self.process = None
            ending = await asyncio.to_thread(process.end)
        return self._parting_words or ending

    def _check_boot(self) -> None:
        if not self._greeted:
            self.expel(f"it was not ready within {self._boot_deadline_s} s")

    def _receive(self, message: ToRouter) -> None:
        if isinstance(message, Goodbye):
            self.expel(message.reason)
            return
        self._greeted = True
        self._on_message(message)
        if not self.first_boot.done() and not self._link.closed.is_set():
            self.first_boot.set_result(None)
