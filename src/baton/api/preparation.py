"""The work between a request's arrival and the engine: reading, decoding, templates, tokens and grammars.

It runs on threads, so that it stalls no stream. It waits only behind work of its own kind and size, and it ends when
its client leaves, its deadline passes or the engine closes.
"""

import asyncio
import contextlib
import threading
from bisect import bisect_left
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from baton.api.bodies import AnyBody, decode_body, read_body
from baton.api.http import hang_up
from baton.core.errors import OverloadedError, UnavailableError
from baton.text.abandoning import Job

T = TypeVar("T")
DEADLINE_S = 60
MAX_HELD_BYTES = 512 << 20
# True in the scope of a request that has come too late in a stop.
IS_UNWELCOME = "is_unwelcome"
# The borders between sizes of body, and for each size, how many are worked on at once.
_SIZE_BORDERS_BYTES = 16 << 10, 256 << 10, 2 << 20
_TEXT_THREADS, _SLOW_THREADS = (8, 4, 2, 1), (4, 2, 1, 1)


class Preparation:
    def __init__(self, closed: asyncio.Event) -> None:
        self._closed = closed
        self._text_lanes = [asyncio.Semaphore(threads) for threads in _TEXT_THREADS]
        self._slow_lanes = [asyncio.Semaphore(threads) for threads in _SLOW_THREADS]
        self._held_bytes = 0

    async def attend(self, request: Request, prepare: Callable[[bytearray], Coroutine[Any, Any, T]]) -> T:
        """Reads the body and gives it to `prepare`, which is cancelled as soon as its result is of no use."""
        own_bytes = 0

        def hold(more_bytes: int) -> None:
            nonlocal own_bytes
            own_bytes += more_bytes
            self._held_bytes += more_bytes
            if self._held_bytes > MAX_HELD_BYTES and own_bytes > _SIZE_BORDERS_BYTES[0]:
                raise OverloadedError(f"the request bodies in hand have reached the limit of {MAX_HELD_BYTES} bytes")

        self._refuse_if_late(request)
        try:
            return await self._while_wanted(request, prepare(await read_body(request, hold)))
        finally:
            self._held_bytes -= own_bytes

    async def decode(self, request: Request, body_type: type[AnyBody]) -> AnyBody:
        return await self.attend(request, lambda data: self.run(partial(decode_body, data, body_type), len(data)))

    async def run(self, work: Callable[[], T], size_bytes: int, *, slow: bool = False) -> T:
        """`slow` is for work that may take far longer than its size suggests."""
        lane = (self._slow_lanes if slow else self._text_lanes)[bisect_left(_SIZE_BORDERS_BYTES, size_bytes)]
        loop, job = asyncio.get_running_loop(), Job()
        outcome: asyncio.Future[T] = loop.create_future()

        def finish(settle: Callable[[Any], None], value: object) -> None:
            lane.release()
            if not outcome.cancelled():
                settle(value)

        def on_thread() -> None:
            # The loop is closed if the server has stopped meanwhile.
            with contextlib.suppress(RuntimeError):
                try:
                    result = job.run(work)
                except BaseException as error:
                    loop.call_soon_threadsafe(finish, outcome.set_exception, error)
                else:
                    loop.call_soon_threadsafe(finish, outcome.set_result, result)

        await lane.acquire()
        try:
            # No pool's thread, because the exit would wait for it.
            threading.Thread(target=on_thread, name="text", daemon=True).start()
        except RuntimeError as error:
            finish(outcome.set_exception, OverloadedError(f"the server is out of threads: {error}"))
        try:
            return await outcome
        finally:
            job.abandon()

    async def _while_wanted(self, request: Request, work: Coroutine[Any, Any, T]) -> T:
        working, gone = asyncio.create_task(work), asyncio.create_task(hang_up(request.receive))
        tasks = working, gone, asyncio.create_task(self._closed.wait())
        try:
            await asyncio.wait(tasks, timeout=DEADLINE_S, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if working.done():
            return working.result()
        if gone.done():
            raise ClientDisconnect
        self._refuse_if_late(request)
        raise OverloadedError(f"the request's text and grammar were not ready within the limit of {DEADLINE_S} s")

    def _refuse_if_late(self, request: Request) -> None:
        if self._closed.is_set() or request.scope.get(IS_UNWELCOME):
            raise UnavailableError("the server is shutting down")
