"""Runs the lines of a batch file through the same routes as HTTP requests, with no socket between."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import xxhash
from starlette.types import ASGIApp, Message

from baton.api.app import GENERATING, create_app
from baton.api.bodies import MAX_BODY_BYTES
from baton.api.guard import Keys
from baton.core.errors import UnavailableError
from baton.deploy.progress import progress
from baton.engine.base import RouterEngine
from baton.serve.batch_files import BatchFiles, Line, Response, Result

# Of the engine's rows: so many requests run or queue, and so many may be ahead of the oldest that has no result.
_RUNNING_SHARE, _AHEAD_SHARE = 2, 32
_MOST_HELD_BYTES, _MOST_TRIES = 64 << 20, 5
_WORKER_DEADLINE_S = 60


class _Named(msgspec.Struct):
    custom_id: Any = None


class _Request(_Named, kw_only=True):
    custom_id: str | int
    url: str
    body: dict[str, msgspec.Raw]
    method: Literal["POST", "post"] = "POST"


async def answer_all(engine: RouterEngine, model_names: Sequence[str], files: BatchFiles, seed: int | None) -> None:
    app, room = create_app(engine, model_names, Keys()), asyncio.Semaphore(_RUNNING_SHARE * engine.rows)
    ahead: deque[tuple[int, asyncio.Task[Result]]] = deque()
    held_bytes = 0

    async def answer(line: Line) -> Result:
        async with room:
            result = await _answer(app, line, seed)
            if not result.response or result.response.status_code < 500:
                return result
            # Only a failure that comes again, once there is a worker, is the line's own.
            await _wait_for_worker(engine)
            return await _answer(app, line, seed)

    with progress("requests", files.total, "{:,}".format) as show:

        async def write_oldest() -> None:
            nonlocal held_bytes
            files.write(await ahead[0][1])
            held_bytes -= ahead.popleft()[0]
            show(files.done)

        try:
            for line in files:
                ahead.append((len(line.data), asyncio.create_task(answer(line))))
                held_bytes += len(line.data)
                while len(ahead) >= _AHEAD_SHARE * engine.rows or held_bytes > _MOST_HELD_BYTES:
                    await write_oldest()
            while ahead:
                await write_oldest()
        finally:
            for _, task in ahead:
                task.cancel()


async def _wait_for_worker(engine: RouterEngine) -> None:
    for _ in range(_WORKER_DEADLINE_S):
        if engine.healthy():
            return
        await asyncio.sleep(1)
    raise UnavailableError("no worker is left; run the same command again to go on")


async def _answer(app: ASGIApp, line: Line, seed: int | None) -> Result:
    custom_id = None
    try:
        if len(line.data) > MAX_BODY_BYTES:
            raise ValueError(f"it is longer than the limit of {MAX_BODY_BYTES} bytes")
        custom_id = msgspec.json.decode(line.data, type=_Named).custom_id
        request = msgspec.json.decode(line.data, type=_Request)
        if request.url not in GENERATING:
            raise ValueError(f"its url must be one of {', '.join(GENERATING)}")
        if msgspec.json.decode(request.body.get("stream", b"null")) not in (None, False, "false"):
            raise ValueError("a batch cannot be streamed")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        problem = {"code": "invalid_request", "message": f"line {line.number}: {str(error)[:500]}", "line": line.number}
        return Result(line.id, custom_id, None, problem)
    if seed is not None and bytes(request.body.get("seed", b"null")) == b"null":
        # By its number, so that neither the threads' order nor an interruption changes it.
        request.body["seed"] = msgspec.Raw(b"%d" % (xxhash.xxh3_64_intdigest(b"%d %d" % (seed, line.number)) >> 1))
    # Its text may have waited too long for a thread, behind that of others.
    for _ in range(_MOST_TRIES):
        if (response := await _post(app, request.url, msgspec.json.encode(request.body), line.id)).status_code != 429:
            break
    return Result(line.id, custom_id, response)


async def _post(app: ASGIApp, path: str, body: bytes, request_id: str) -> Response:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    outgoing: asyncio.Queue[Message] = asyncio.Queue()
    headers = [(b"x-request-id", request_id.encode())]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "server": ("127.0.0.1", 0)}
    await app(scope, incoming.get, outgoing.put)
    return Response(outgoing.get_nowait()["status"], request_id, msgspec.Raw(outgoing.get_nowait()["body"]))
