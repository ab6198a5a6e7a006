"""Responses: JSON, errors, and those that notice a hang-up."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api.errors import describe
from baton.api.writer import Json, Writer

_STREAM_HEADERS = (b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")
_MOST_UNSENT_BYTES = 8 << 10


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    problem = describe(error)
    headers = {"Retry-After": "1"} if problem.status in (429, 503) else dict(getattr(error, "headers", None) or {})
    return json_response(problem.for_path(scope["path"]), problem.status, headers)


def events_response(events: list[Json]) -> Response:
    return Response(b"".join(_encode(event, True) for event in events), media_type="text/event-stream")


async def hang_up(receive: Receive) -> None:
    """Returns when the client is gone. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class GeneratedResponse(Response):
    """Ends the generation when the response ends, also if that is because the client hung up."""

    def __init__(
        self, writer: Writer, *, streamed: bool, last_fields: Callable[[], Json] = dict, keep_alive_s: float = 0
    ) -> None:
        """`last_fields` is called when a whole reply is ready. `keep_alive_s` of 0 lets a stream stay silent."""
        self._writer, self._last_fields, self._keep_alive_s = writer, last_fields, keep_alive_s
        self._respond = self._stream if streamed else self._whole

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._writer.generation:
            tasks = asyncio.create_task(self._respond(scope, receive, send)), asyncio.create_task(hang_up(receive))
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._writer.whole() | self._last_fields())
        except Exception as error:
            response = error_response(error, scope)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, stream = self._writer, _EventStream(send)
        names_events, writer.generation.on_lull = writer.names_events, stream.flush
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping_alive = asyncio.create_task(self._keep_alive(stream))
        try:
            async for event in writer.events():
                stream.unsent += _encode(event, names_events)
                if len(stream.unsent) > _MOST_UNSENT_BYTES:
                    await stream.flush()
        except Exception as error:
            stream.unsent += b"".join(_encode(one, names_events) for one in writer.error_events(describe(error)))
        finally:
            keeping_alive.cancel()
        await send(
            {"type": "http.response.body", "body": stream.unsent + (b"" if names_events else b"data: [DONE]\n\n")}
        )

    async def _keep_alive(self, stream: "_EventStream") -> None:
        """It leaves the sending to the stream's own task. Events may be numbered, so none may pass another."""
        while interval_s := self._keep_alive_s:
            await asyncio.sleep(interval_s - stream.silent_s)
            if stream.silent_s >= interval_s:
                # Clients pass over a comment.
                event = self._writer.keep_alive_event()
                stream.unsent += _encode(event, self._writer.names_events) if event else b": keep-alive\n\n"
                self._writer.generation.nudge()


class _EventStream:
    """A write costs about as much as all else that is done for a token, so events that are ready together share one."""

    def __init__(self, send: Send) -> None:
        self.unsent = b""
        self._send = send
        # None while a write waits for a slow reader.
        self._sent_at: float | None = time.monotonic()

    @property
    def silent_s(self) -> float:
        return 0 if self.unsent or self._sent_at is None else time.monotonic() - self._sent_at

    async def flush(self) -> None:
        if self.unsent:
            data, self.unsent, self._sent_at = self.unsent, b"", None
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._sent_at = time.monotonic()


def _encode(event: Json, named: bool) -> bytes:
    data = msgspec.json.encode(event)
    # JSON may leave these bare, but clients that split lines the Unicode way would cut the event at them.
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), data) if named else b"data: %s\n\n" % data
