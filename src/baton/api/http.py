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
        writer, stream = self._writer, _EventStream(send, self._writer.names_events)
        await stream.begin()
        last = b"" if writer.names_events else b"data: [DONE]\n\n"
        keeping_alive = asyncio.create_task(stream.keep_alive(self._keep_alive_s, writer.keep_alive_event))
        try:
            async for event in writer.events():
                await stream.send(event)
        except Exception as error:
            last = b"".join(_encode(one, writer.names_events) for one in writer.error_events(describe(error))) + last
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": last})


class _EventStream:
    def __init__(self, send: Send, names_events: bool) -> None:
        self._send, self._names_events = send, names_events
        # Events may be numbered, so none may pass one that waits for a slow reader.
        self._turn = asyncio.Lock()
        self._last_sent_s = time.monotonic()

    async def begin(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def send(self, event: Json | None) -> None:
        """None stands for a comment, which clients pass over."""
        data = b": keep-alive\n\n" if event is None else _encode(event, self._names_events)
        async with self._turn:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._last_sent_s = time.monotonic()

    async def keep_alive(self, interval_s: float, new_event: Callable[[], Json | None]) -> None:
        while interval_s:
            await asyncio.sleep(self._last_sent_s + interval_s - time.monotonic())
            if time.monotonic() >= self._last_sent_s + interval_s:
                await self.send(new_event())


def _encode(event: Json, named: bool) -> bytes:
    data = msgspec.json.encode(event)
    # JSON may leave these bare, but clients that split lines the Unicode way would cut the event at them.
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"%sdata: %s\n\n" % (b"event: %s\n" % event["type"].encode() if named else b"", data)
