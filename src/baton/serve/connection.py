"""One HTTP connection, with two gaps in uvicorn's handling closed."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from baton.api.bodies import MAX_BODY_BYTES
from baton.transport.joining import SWITCHING, UPGRADE_HEADER
from baton.transport.sockets import prepared

HEADERS_DEADLINE_S = 60.0
MAX_PIPELINED = 64


class Connection(HttpToolsProtocol):
    """Headers have a deadline, and a hang-up reaches the running request also when another is pipelined behind it."""

    # Takes over the sockets of workers that dial in. Only a router has it.
    admit_worker: Callable[[socket.socket], object] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._unanswered: list[RequestResponseCycle] = []
        self._headers_deadline: asyncio.TimerHandle = self.loop.call_later(HEADERS_DEADLINE_S, transport.close)

    def data_received(self, data: bytes) -> None:
        if self._headers_deadline.cancelled() and all(cycle.response_complete for cycle in self._unanswered):
            self._headers_deadline = self.loop.call_later(HEADERS_DEADLINE_S, self.transport.close)
        super().data_received(data)
        if self.pipeline:
            self._keep_reading()

    def _keep_reading(self) -> None:
        """uvicorn stops reading behind a pipelined request, but only a read shows that the client is gone."""
        waiting_bytes = sum(len(cycle.body) for cycle, _ in self.pipeline)
        if len(self.pipeline) > MAX_PIPELINED or waiting_bytes > MAX_BODY_BYTES:
            self.transport.abort()
        else:
            self.flow.resume_reading()

    def on_headers_complete(self) -> None:
        self._headers_deadline.cancel()
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()
            return
        if self.admit_worker and UPGRADE_HEADER in self.headers:
            self._hand_over(self.admit_worker)
            return
        super().on_headers_complete()
        self._unanswered = [cycle for cycle in (*self._unanswered, self.cycle) if not cycle.response_complete]

    def on_body(self, body: bytes) -> None:
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.transport.is_closing():
            super().on_message_complete()

    def _hand_over(self, admit: Callable[[socket.socket], object]) -> None:
        with contextlib.suppress(OSError):
            sock = prepared(socket.socket(fileno=os.dup(self.transport.get_extra_info("socket").fileno())))
            sock.send(SWITCHING)
            admit(sock)
        self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_deadline.cancel()
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
