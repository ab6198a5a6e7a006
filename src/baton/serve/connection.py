"""One HTTP connection, with two gaps in uvicorn's handling closed."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEADERS_DEADLINE_S = 60.0


class Connection(HttpToolsProtocol):
    """Headers have a deadline, and a hang-up reaches the running request also when another is pipelined behind it."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._unanswered: list[RequestResponseCycle] = []
        self._headers_deadline: asyncio.TimerHandle = self.loop.call_later(HEADERS_DEADLINE_S, transport.close)

    def data_received(self, data: bytes) -> None:
        if self._headers_deadline.cancelled() and all(cycle.response_complete for cycle in self._unanswered):
            self._headers_deadline = self.loop.call_later(HEADERS_DEADLINE_S, self.transport.close)
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._headers_deadline.cancel()
        super().on_headers_complete()
        self._unanswered = [cycle for cycle in (*self._unanswered, self.cycle) if not cycle.response_complete]

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_deadline.cancel()
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
