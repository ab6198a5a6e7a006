"""What a trainer or an operator changes while the engine runs: pauses, weights, adapters and the prefix cache."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from baton.core.errors import InvalidRequestError, UnavailableError
from baton.models.hub import from_anywhere
from baton.protocol.control import PauseMode
from baton.protocol.editions import MAX_ADAPTERS, Edition, Source
from baton.router.actions import Changed, RouterAction
from baton.router.router import Router

_PATH = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,4096}")
_logger = logging.getLogger("baton")


class Steering:
    """Each call returns once it has taken effect on every worker. Changes are made one at a time."""

    def __init__(self, router: Router, carry_out: Callable[[list[RouterAction]], None]) -> None:
        self._router, self._carry_out = router, carry_out
        self._turn = asyncio.Lock()
        self._outcome: asyncio.Future[Changed | None] | None = None
        self._pausing: list[asyncio.Future[None]] = []
        self._is_closed = False
        # Other fronts of the same server, which hear of a pause only through a worker.
        self.has_siblings = False

    @property
    def paused(self) -> bool:
        return bool(self._router.gate.paused)

    @property
    def edition(self) -> Edition:
        return self._router.editions.current or Edition()

    @property
    def adapter_paths(self) -> Mapping[str, str]:
        return {name: adapter.path for name, adapter in self.edition.adapters.items()}

    async def pause(self, mode: PauseMode) -> None:
        if self.has_siblings and not self._router.members:
            raise UnavailableError("there is no worker to carry the pause to the other fronts")
        _logger.info("paused (%s)", mode)
        self._pausing.append(stillness := asyncio.get_running_loop().create_future())
        self._carry_out(self._router.pause(mode, time.time_ns()))
        await stillness

    async def resume(self) -> None:
        _logger.info("resumed")
        self._carry_out(self._router.pause(None, time.time_ns()))

    async def reset_prefix_cache(self) -> None:
        # By the clock, because a stored cache remembers the resets of earlier runs and other servers.
        await self._change(lambda now: replace(now, cache_epoch=max(now.cache_epoch + 1, time.time_ns())))

    async def update_weights(self, path: str) -> None:
        source = _source(path)
        await self._change(lambda now: replace(now, weights=source))
        _logger.info("serving the weights in %s", source.path)

    async def load_adapter(self, name: str, path: str, *, in_place: bool = False) -> None:
        source = _source(path)
        if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
            raise InvalidRequestError("an adapter's name is 1 to 200 printable characters", "lora_name")

        def with_adapter(now: Edition) -> Edition:
            if name in now.adapters and not in_place:
                raise InvalidRequestError(f"the adapter {name!r} is loaded already; load_inplace replaces it")
            if len(adapters := now.adapters | {name: source}) > MAX_ADAPTERS:
                raise InvalidRequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit; unload one")
            return replace(now, adapters=adapters)

        await self._change(with_adapter)
        _logger.info("serving the adapter %s from %s", name, source.path)

    async def unload_adapter(self, name: str) -> None:
        def without_adapter(now: Edition) -> Edition:
            if name not in now.adapters:
                raise InvalidRequestError(f"there is no adapter {name[:200]!r}", "lora_name", "not_found")
            return replace(now, adapters={other: source for other, source in now.adapters.items() if other != name})

        await self._change(without_adapter)
        _logger.info("unloaded the adapter %s", name)

    def changed(self, outcome: Changed | None) -> None:
        if self._outcome and not self._outcome.done():
            self._outcome.set_result(outcome)

    def check_pauses(self) -> None:
        """Call after every event."""
        if self._pausing and (self._is_closed or not self.paused or self._router.is_still):
            for stillness in self._pausing:
                if not stillness.done():
                    stillness.set_result(None)
            self._pausing.clear()

    def close(self) -> None:
        self._is_closed = True
        self.changed(None)
        self.check_pauses()

    async def _change(self, edit: Callable[[Edition], Edition]) -> None:
        # The router sees a change through even if its caller gives up, so the turn is kept until then.
        await asyncio.shield(self._change_in_turn(edit))

    async def _change_in_turn(self, edit: Callable[[Edition], Edition]) -> None:
        async with self._turn:
            # It would be made to an edition that is about to be replaced.
            while self._router.editions.change and not self._is_closed:
                await self._next_outcome()
            if not self._router.members and not self._is_closed:
                raise UnavailableError("there is no worker to make the change")
            outcome = None
            if not self._is_closed:
                # By the clock, so that of changes made at two routers the later one stands.
                draft, waiting = replace(edit(self.edition), number=time.time_ns()), self._next_outcome()
                self._carry_out(self._router.change(draft))
                outcome = await waiting
        if outcome is None:
            raise UnavailableError("the engine is shutting down")
        if outcome.is_overtaken:
            raise UnavailableError("a change at another router has taken its place; /status shows what is served")
        if outcome.error:
            raise InvalidRequestError(f"{outcome.error}; nothing was changed")

    def _next_outcome(self) -> asyncio.Future[Changed | None]:
        self._outcome = asyncio.get_running_loop().create_future()
        return self._outcome


def _source(path: str) -> Source:
    if not _PATH.fullmatch(path):
        raise InvalidRequestError("a path is 1 to 4096 characters, none of them a control character")
    return Source(from_anywhere(path))
