"""Keeps one worker running. Its ranks live and die together."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from baton.core.errors import StartupError
from baton.deploy.setup import WorkerSetup
from baton.deploy.shelf import Stock
from baton.node.launching import Process, start_ranks
from baton.node.life import Life
from baton.node.staging import Stager
from baton.protocol.control import Adopt, Adopted, Hello, RankInfo, Report, Stage, Staged, ToWorker, Unstage

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.1, 10.0
# A process that lived this long was not failing at start, so its back-off begins anew.
_STEADY_S = 10.0
_logger = logging.getLogger("baton")


class Backoff:
    """How long to wait before each restart of one process."""

    def __init__(self) -> None:
        self._next_s, self._started_at = _FIRST_BACKOFF_S, time.monotonic()

    async def wait(self, name: str, cause: str) -> None:
        wait_s = _FIRST_BACKOFF_S if time.monotonic() - self._started_at >= _STEADY_S else self._next_s
        _logger.warning("%s ended (%s); restarting it in %g s", name, cause, wait_s)
        await asyncio.sleep(wait_s)
        self._next_s, self._started_at = min(2 * wait_s, _LONGEST_BACKOFF_S), time.monotonic()


class Supervisor:
    def __init__(
        self,
        setup: WorkerSetup,
        stager: Stager,
        processes: list[Process],
        on_message: Callable[[Hello | Report | Staged | Adopted], object],
        on_gone: Callable[[str | None], object],
    ) -> None:
        """`on_gone` gets the fault, or None if the worker left in good order."""
        self.setup = setup
        self.restarts = 0
        self.first_boot: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stager = stager
        # By their holders.
        self._staging: dict[str, asyncio.Task[None]] = {}
        self._staged: dict[str, Stock] = {}
        self._on_message, self._on_gone = on_message, on_gone
        self._life: Life | None = Life(setup, processes, self._receive)

    @property
    def ranks(self) -> list[RankInfo]:
        return self._life.ranks if self._life else self.setup.describe_ranks([None] * len(self.setup.ranks))

    def send(self, message: ToWorker) -> None:
        if isinstance(message, Stage | Unstage):
            self._unstage(message.holder)
            if isinstance(message, Stage):
                self._staging[message.holder] = asyncio.create_task(self._stage(message))
        elif self._life:
            if isinstance(message, Adopt):
                self._stager.shelf.current = next(
                    one for one in self._staged.values() if one.edition == message.edition
                )
                self._life.lend(self._stager.shelf.current)
            self._life.send(message)

    def expel(self, reason: str) -> None:
        if self._life:
            self._life.expel(reason)

    async def run(self) -> None:
        """Runs until it is cancelled, unless the first start fails."""
        backoff = Backoff()
        while True:
            cause = await self._live_once()
            if not self.first_boot.done():
                self.first_boot.set_exception(StartupError(f"{self.setup.id} did not start: {cause}"))
                return
            await backoff.wait(self.setup.id, cause)
            self.restarts += 1

    async def _stage(self, stage: Stage) -> None:
        outcome = await self._stager.stage(stage.edition)
        if isinstance(outcome, str):
            self._on_message(Staged(stage.ask, error=outcome, holder=stage.holder))
        else:
            self._staged[stage.holder] = outcome
            self._on_message(Staged(stage.ask, outcome.edition, holder=stage.holder))

    def _unstage(self, holder: str) -> None:
        if staging := self._staging.pop(holder, None):
            staging.cancel()
        self._staged.pop(holder, None)

    async def _live_once(self) -> str:
        try:
            life = self._life = self._life or Life(self.setup, start_ranks(len(self.setup.ranks)), self._receive)
        except OSError as error:
            return str(error)
        is_cancelled = True
        try:
            with contextlib.suppress(OSError):
                await life.run(self._stager.shelf)
            is_cancelled = False
            self._on_gone(None if life.parting_words else f"{self.setup.id} died")
        finally:
            for holder in list(self._staging):
                self._unstage(holder)
            self._life = None
            cause = await life.end(cleanly=is_cancelled)
        return cause

    def _receive(self, message: Hello | Report | Adopted) -> None:
        self._on_message(message)
        if not self.first_boot.done() and self._life and not self._life.is_over:
            self.first_boot.set_result(None)
