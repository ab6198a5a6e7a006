"""Runs the choices of one call on an engine."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from baton.api.engine import Engine
from baton.core.errors import GenerationError, InvalidRequestError
from baton.core.request import Update
from baton.text.reply import Delta, Reply


class Generation:
    """Starts at once. As a context manager, it cancels on exit whatever is unfinished."""

    def __init__(self, engine: Engine, replies: Sequence[Reply], label: str, ticket: str | None = None) -> None:
        self.replies = replies
        # Awaited whenever `deltas` has given all that has come, and also after `nudge`.
        self.on_lull: Callable[[], Awaitable[None]] | None = None
        self._engine = engine
        # An asyncio.Queue would cost several times as much for each token.
        self._updates: deque[Update] = deque()
        self._arrival: asyncio.Future[None] | None = None
        indexes = [index for index, reply in enumerate(replies) if reply.needs_engine]
        ids = engine.submit([replies[index].request for index in indexes], self._receive, label, ticket)
        self._unfinished = dict(zip(ids, indexes, strict=True))

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        for request_id in self._unfinished:
            self._engine.cancel(request_id)

    def nudge(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival and not arrival.cancelled():
            arrival.set_result(None)

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yields each choice's index with more of its reply. Raises if one fails."""
        for index, reply in enumerate(self.replies):
            if not reply.needs_engine:
                yield index, reply.take([], ended=True)
        updates, new_future = self._updates, asyncio.get_running_loop().create_future
        while self._unfinished:
            if not updates:
                self._arrival = arrival = new_future()
                if self.on_lull:
                    await self.on_lull()
                await arrival
                continue
            update = updates.popleft()
            index = self._unfinished[update.request]
            reply = self.replies[index]
            reply.cached_tokens = update.cached_tokens
            delta = reply.take(update.tokens, ended=update.finish is not None, cause=update.finish)
            if update.finish:
                del self._unfinished[update.request]
                if update.finish in ("error", "cancelled") and not reply.stopped_in_text:
                    if update.bad_grammar:
                        shaping = reply.request.sampling.shaping
                        param = "response_format" if shaping and shaping.grammar else "bad_words"
                        raise InvalidRequestError(update.error, param)
                    raise GenerationError(update.error or "the request was cancelled")
            elif reply.stopped_in_text:
                self._engine.cancel(update.request, answered=True)
            if delta.text or delta.tokens or delta.finish:
                yield index, delta

    async def collect(self, on_progress: Callable[[int], object] = bool) -> list[Delta]:
        """Each choice's whole reply. `on_progress` is told how many have ended."""
        wholes = [Delta() for _ in self.replies]
        texts: list[list[str]] = [[] for _ in self.replies]
        async for index, delta in self.deltas():
            texts[index].append(delta.text)
            wholes[index].tokens += delta.tokens
            wholes[index].token_ids += delta.token_ids
            wholes[index].parts += delta.parts
            wholes[index].finish = delta.finish
            on_progress(len(wholes) - len(self._unfinished))
        for whole, pieces in zip(wholes, texts, strict=True):
            whole.text = "".join(pieces)
        return wholes

    def _receive(self, update: Update) -> None:
        self._updates.append(update)
        if self._arrival:
            self.nudge()
