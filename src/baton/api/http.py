"""JSON in and out, errors in OpenAI's shape, and responses that notice a hang-up."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api.generation import Generation
from baton.core.errors import BatonError, InvalidRequestError, OverloadedError, UnavailableError

T = TypeVar("T")
MAX_BODY_BYTES = 32 << 20
_BODY_DEADLINE_S = 60
_logger = logging.getLogger("baton")


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, InvalidRequestError):
        status, param, code = 404 if error.code == "model_not_found" else 400, error.param, error.code
    elif isinstance(error, OverloadedError):
        status, code = 429, "rate_limit_exceeded"
    elif isinstance(error, UnavailableError):
        status = 503
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif not isinstance(error, BatonError):
        _logger.error("a request hit a bug in Baton", exc_info=error)
        message = "an internal error occurred; the server's log has the details"
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else dict(getattr(error, "headers", None) or {})
    return json_response(body, status, headers)


async def read_body(request: Request, expected: type[T]) -> T:
    too_large = HTTPException(413, f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_DEADLINE_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the request body did not arrive within {_BODY_DEADLINE_S} s") from None
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=expected)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(\w+)|required field `(\w+)`$", str(error))
        raise InvalidRequestError(f"invalid request: {error}", field and (field[1] or field[2])) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"the request body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise InvalidRequestError("the request body is nested too deeply") from error


class _WatchedResponse(Response):
    """Ends the generation when the response ends, also if that is because the client hung up."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._generation:
            tasks = asyncio.create_task(self._respond(scope, receive, send)), asyncio.create_task(hang_up())
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeResponse(_WatchedResponse):
    def __init__(self, generation: Generation, content: Callable[[], Awaitable[object]]) -> None:
        super().__init__(generation)
        self._content = content

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._content())
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)


class EventStream(_WatchedResponse):
    def __init__(self, generation: Generation, events: AsyncIterator[object]) -> None:
        super().__init__(generation)
        self._events = events

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b""
        try:
            async for event in self._events:
                await send({"type": "http.response.body", "body": _event(event), "more_body": True})
        except Exception as error:
            last = _event(describe_error(error)[1])
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})


def _event(content: object) -> bytes:
    # JSON may leave these bare, but clients that split lines the Unicode way would cut the event at them.
    data = msgspec.json.encode(content)
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + data + b"\n\n"
