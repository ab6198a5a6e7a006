"""Reads editions on a thread, while the workers go on serving."""

import asyncio
import logging
import threading
from concurrent.futures import Future

from baton.core.errors import BatonError
from baton.deploy.shelf import Shelf, Stock
from baton.protocol.editions import Edition

_logger = logging.getLogger("baton")


class Stager:
    """The workers of one host share it, and so read an edition once."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self._reading: list[tuple[Edition, asyncio.Future[Stock | str]]] = []

    async def stage(self, edition: Edition) -> Stock | str:
        """Or why it cannot be read."""
        reading = next((future for asked, future in self._reading if asked == edition), None)
        if reading is None:
            outcome: Future[Stock | str] = Future()
            # No pool's thread, because the exit would wait for a disk that has stalled.
            threading.Thread(target=lambda: outcome.set_result(self._read(edition)), name="stage", daemon=True).start()
            self._reading.append(entry := (edition, reading := asyncio.wrap_future(outcome)))
            reading.add_done_callback(lambda _: self._reading.remove(entry))
        return await asyncio.shield(reading)

    def _read(self, edition: Edition) -> Stock | str:
        try:
            return self.shelf.read(edition)
        except Exception as error:
            is_expected = isinstance(error, BatonError | OSError | MemoryError)
            _logger.warning("cannot load what the router asks for: %s", error, exc_info=not is_expected)
            return str(error) or type(error).__name__
