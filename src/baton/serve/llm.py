"""The engine inside a Python program."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from numbers import Integral
from os import PathLike, fspath
from typing import Any, Literal, TypeVar

import msgspec
import uvloop

from baton.api.generation import Generation
from baton.api.openai.requests import ChatBody
from baton.api.writer import Blocks
from baton.core.errors import InvalidRequestError, UnavailableError
from baton.core.params import SamplingParams
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.engine.local import LocalEngine
from baton.text.reply import Delta, Reply
from baton.text.truncation import Source, prompt_for

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """With `echo`, the prompt comes first in the text and the lists, and its first token has no logprob."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_token_ids: list[int]
    cached_tokens: int
    # One entry for each of `token_ids`, if logprobs were asked for. The alternatives are by token id, best first.
    logprobs: list[float | None] | None
    top_logprobs: list[dict[int, float]] | None
    # For a chat, these are split off from the text. A call has the shape that a message's `tool_calls` take.
    reasoning: str
    tool_calls: list[dict[str, Any]]


class LLM:
    """Options are the flags of `baton serve`, with underscores. Any thread may call any method."""

    def __init__(self, model: str | PathLike[str], prefill: int = 0, decode: int = 0, **options: Any) -> None:
        # A call waits for its own answer, so there is nobody to turn away.
        settings = Options(prefill=prefill, decode=decode, **{"max_waiting": 2**31, **options})
        self._thread = _EngineThread(fspath(model), settings)
        self._finalizer = weakref.finalize(self, self._thread.stop)
        self._engine = self._thread.started.result()
        self._prompter = self._engine.prompter

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the workers. That also happens when the object is collected or the program exits."""
        self._finalizer()

    def generate(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        params: SamplingParams | None = None,
        **overrides: Any,
    ) -> list[Completion]:
        """Completes one prompt or several, each text or token ids. Keywords replace fields of `params`."""
        given: Any = prompts
        if isinstance(given, str) or (len(given) and not isinstance(given[0], Iterable)):
            given = [given]
        return self._complete(list(map(_plain, given)), dataclasses.replace(params or SamplingParams(), **overrides))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> list[Completion]:
        """Answers one conversation or several. Without `params`, a reply may run to the end of the context."""
        given: Any = messages
        shared = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": chat_template_kwargs}
        try:
            bodies = [
                msgspec.convert({"messages": one, **shared}, ChatBody)
                for one in ([given] if not given or isinstance(given[0], Mapping) else given)
            ]
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"invalid chat: {error}") from error
        chats = [body.conversation() for body in bodies]
        return self._complete(chats, dataclasses.replace(params or SamplingParams(max_tokens=None), **overrides))

    def status(self) -> dict[str, Any]:
        """The workers and their pools, as `GET /status` gives them."""

        async def read() -> dict[str, Any]:
            return dict(msgspec.to_builtins(self._engine.status()))

        return self._thread.call(read)

    def _complete(self, sources: Sequence[Source], params: SamplingParams) -> list[Completion]:
        replies = self._prompter.replies([prompt_for(self._prompter, source, params) for source in sources], params)

        async def collect() -> list[Delta]:
            with Generation(self._engine, replies, secrets.token_hex(12)) as generation:
                return await generation.collect()

        wholes = self._thread.call(collect)
        return [_completion(reply, whole, params) for reply, whole in zip(replies, wholes, strict=True)]


class _EngineThread:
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


def _plain(prompt: Any) -> str | list[int]:
    """numpy's integers are accepted too."""
    if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        raise InvalidRequestError(f"a prompt is text or a list of token ids, not {type(prompt).__name__}", "prompt")
    return prompt if isinstance(prompt, str) else [int(t) if isinstance(t, Integral) else t for t in prompt]


def _completion(reply: Reply, whole: Delta, params: SamplingParams) -> Completion:
    assert whole.finish
    tokens, scored = [placed.token for placed in whole.tokens], params.logprobs is not None
    blocks = Blocks.of(whole.parts)
    return Completion(
        text="".join(block.text for block in blocks if block.kind == "content") if reply.is_chat else whole.text,
        reasoning="".join(block.text for block in blocks if block.kind == "reasoning"),
        tool_calls=[
            {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": block.text}}
            for block in blocks
            if block.kind == "call"
        ],
        token_ids=(reply.request.tokens if params.echo and not scored else []) + [token.id for token in tokens],
        finish_reason=whole.finish,
        prompt_token_ids=reply.request.tokens,
        cached_tokens=reply.cached_tokens,
        logprobs=[token.logprob for token in tokens] if scored else None,
        top_logprobs=[dict(token.top_logprobs) for token in tokens] if scored else None,
    )
