"""One HTTP connection, with the gaps in uvicorn's handling closed."""

import asyncio
import contextlib
import fcntl
import os
import socket
import termios
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from baton.api.bodies import MAX_BODY_BYTES
from baton.api.errors import Problem
from baton.api.preparation import IS_UNWELCOME
from baton.transport.joining import FRONT_HEADER, SWITCHING, TOO_OLD, UPGRADE_HEADER
from baton.transport.sockets import prepared

HEADERS_DEADLINE_S = 60.0
MAX_PIPELINED = 64
# The URL and the headers together.
MAX_HEAD_BYTES = 64 << 10
_LINGER_S = 5.0
# In a stop, a connection is closed when it has been idle this long. Not a round time, at which a client might poll.
QUIET_S = 0.7


class Stopping(NamedTuple):
    """By the loop's clock."""

    # Later connections are refused their requests.
    welcomes_until: float
    deadline: float


class Connection(HttpToolsProtocol):
    """Headers have a deadline and a size, and a hang-up reaches a running request also with another behind it."""

    # Takes over the sockets of workers that dial in, each with the front that it wants. Only a router has it.
    admit_worker: Callable[[socket.socket, int], object] | None = None
    fronts = 1
    stopping: Stopping | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._unanswered: list[RequestResponseCycle] = []
        # What the parser has taken since it last handed anything on: it keeps headers and trailers without limit.
        self._pending_bytes = 0
        self._refused = False
        self.url = b""
        self._asked_at = self._idle_since = self.loop.time()
        # While this holds, a stopping server waits for it and serves its request.
        self.is_welcome = not self.stopping or self._idle_since < self.stopping.welcomes_until
        self._headers_deadline: asyncio.TimerHandle = self.loop.call_later(HEADERS_DEADLINE_S, transport.close)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._idle_since = self.loop.time()
        if self._headers_deadline.cancelled() and all(cycle.response_complete for cycle in self._unanswered):
            self._headers_deadline = self.loop.call_later(HEADERS_DEADLINE_S, self.transport.close)
        self._pending_bytes += len(data)
        super().data_received(data)
        if self._pending_bytes > MAX_HEAD_BYTES:
            self._refuse_head()
        if self.pipeline:
            self._keep_reading()

    def wind_down(self) -> None:
        """Call throughout a stop. Closing would race a busy client's next request, so the reply to that does it."""
        if self.cycle and not self.cycle.response_complete:
            # A reply whose headers are out can no longer announce the close.
            if not self.cycle.response_started:
                self.cycle.keep_alive = False
        elif self.loop.time() - self._idle_since > QUIET_S and not self._has_unread_bytes():
            self.is_welcome = False
            # Otherwise a request is on its way, and its refusal ends the connection.
            if self._headers_deadline.cancelled():
                self.transport.close()

    def _has_unread_bytes(self) -> bool:
        """After a stall, the loop runs its timers before it reads."""
        if self.transport.is_closing():
            return False
        return any(fcntl.ioctl(self.transport.get_extra_info("socket"), termios.FIONREAD, bytes(4)))

    def on_response_complete(self) -> None:
        now = self._idle_since = self.loop.time()
        # Its next reply might be cut short, which is worse than a request that has to be sent again.
        if self.stopping and not self.pipeline and now + 2 * (now - self._asked_at) > self.stopping.deadline:
            self.transport.close()
        super().on_response_complete()

    def _refuse_head(self) -> None:
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        if not all(cycle.response_complete for cycle in self._unanswered):
            self.transport.abort()
            return
        status, part = (414, "URL is") if len(self.url) > MAX_HEAD_BYTES // 2 else (431, "headers are")
        problem = Problem(status, f"the {part} too large; the URL and headers have a limit of {MAX_HEAD_BYTES} bytes")
        body = msgspec.json.encode(problem.for_openai())
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
        self.transport.write(b"%s%s\r\n%s" % (STATUS_LINE[status], headers, body))
        # To close on unread data would reset the connection before a client that is still sending sees the reply.
        self.transport.write_eof()
        self._headers_deadline.cancel()
        self._headers_deadline = self.loop.call_later(_LINGER_S, self.transport.abort)

    def send_400_response(self, msg: str) -> None:
        if not self._refused:
            super().send_400_response(msg)

    def _keep_reading(self) -> None:
        """uvicorn stops reading behind a pipelined request, but only a read shows that the client is gone."""
        waiting_bytes = sum(len(cycle.body) for cycle, _ in self.pipeline)
        if len(self.pipeline) > MAX_PIPELINED or waiting_bytes > MAX_BODY_BYTES:
            self.transport.abort()
        else:
            self.flow.resume_reading()

    def on_headers_complete(self) -> None:
        self._pending_bytes = 0
        if len(self.url) + sum(len(b"%s: %s\r\n" % header) for header in self.headers) > MAX_HEAD_BYTES:
            self._refuse_head()
        if self._refused:
            return
        self._headers_deadline.cancel()
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()
            return
        if self.admit_worker and UPGRADE_HEADER in self.headers:
            self._hand_over(self.admit_worker)
            return
        self._asked_at = self.loop.time()
        cast(dict[str, Any], self.scope)[IS_UNWELCOME] = not self.is_welcome
        super().on_headers_complete()
        if self.stopping:
            self.cycle.keep_alive = False
        self._unanswered = [cycle for cycle in (*self._unanswered, self.cycle) if not cycle.response_complete]

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        if not (self._refused or self.transport.is_closing()):
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._pending_bytes = 0
        if not (self._refused or self.transport.is_closing()):
            super().on_message_complete()

    def _hand_over(self, admit: Callable[[socket.socket, int], object]) -> None:
        wanted = dict(self.headers).get(FRONT_HEADER, b"")[:3]
        if self.fronts > 1 and not wanted.isdigit():
            self.transport.write(TOO_OLD)
            self.transport.close()
            return
        with contextlib.suppress(OSError):
            sock = prepared(socket.socket(fileno=os.dup(self.transport.get_extra_info("socket").fileno())))
            sock.send(SWITCHING % self.fronts)
            admit(sock, int(wanted) % self.fronts if self.fronts > 1 else 0)
        self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_deadline.cancel()
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
