"""An engine on an event loop of its own, for a program that has none."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from baton.core.errors import UnavailableError
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.engine.local import LocalEngine

T = TypeVar("T")


class EngineThread:
    def __init__(self, model: str, options: Options) -> None:
        self.started: Future[LocalEngine] = Future()
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        # Orders calls against the stop, so that none is left on a loop that no longer runs.
        self._lock = threading.RLock()
        self._open = True
        self._thread = threading.Thread(target=self._run, args=(model, options), name="baton", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        with self._lock:
            if not self._open:
                raise UnavailableError("this LLM is closed")
            future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            # After Ctrl-C, the workers should not go on for nobody.
            future.cancel()

    def stop(self) -> None:
        with self._lock:
            if self._open:
                self._open = False
                self._loop.call_soon_threadsafe(self._stopping.set)
        if self.started.done() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, model: str, options: Options) -> None:
        try:
            self._loop.run_until_complete(
                self._serve(LocalEngine(model, options, Wiring(secrets.token_bytes(32)), model))
            )
        except BaseException as error:
            self.started.set_exception(error)
        finally:
            with self._lock:
                self._open = False
            self._loop.close()

    async def _serve(self, engine: LocalEngine) -> None:
        async with engine:
            self.started.set_result(engine)
            await self._stopping.wait()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
