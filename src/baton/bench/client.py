"""Sends one streamed completion and notes when its tokens came."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from baton.core.errors import BatonError


class BenchError(BatonError):
    """The benchmark cannot go on."""


@dataclass
class Timing:
    """Times are on the monotonic clock, in seconds."""

    sent: float
    prompt_tokens: int
    output_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    error: str | None = None

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]

    @property
    def per_token_s(self) -> float:
        """By the server's count of tokens, because a chunk may carry several."""
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.output_tokens - 1)


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, on_finished: Callable[[], object]) -> None:
        self.model = ""
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._on_finished = on_finished

    async def first_model(self) -> str:
        try:
            async with self._session.get(f"{self._url}/models", timeout=aiohttp.ClientTimeout(30)) as response:
                response.raise_for_status()
                return str((await response.json(content_type=None))["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"cannot list the models at {self._url}: {error or 'no answer'}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError(f"{self._url}/models does not answer like an OpenAI-compatible server") from error

    async def complete(self, prompt: list[int], max_tokens: int, on_token: Callable[[], object] = bool) -> Timing:
        """A failure is recorded in the result."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        timing = Timing(time.monotonic(), len(prompt))
        try:
            async with self._session.post(f"{self._url}/completions", json=body) as response:
                if response.status != 200:
                    raise BenchError(f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}")
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        _record(timing, msgspec.json.decode(data, type=dict[str, Any]), on_token)
            if not timing.arrivals:
                raise BenchError("the stream had no tokens")
        except (BenchError, aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            timing.error = str(error) or type(error).__name__
        timing.output_tokens = timing.output_tokens or len(timing.arrivals)
        self._on_finished()
        return timing


def _record(timing: Timing, event: dict[str, Any], on_token: Callable[[], object]) -> None:
    if event.get("error"):
        raise BenchError(f"the stream failed: {str(event['error'])[:300]}")
    for choice in event.get("choices") or []:
        # Some servers end with a chunk that carries only the finish reason.
        if choice.get("text") or not choice.get("finish_reason") or not timing.arrivals:
            timing.arrivals.append(time.monotonic())
            timing.text += choice.get("text") or ""
            on_token()
    timing.output_tokens = (event.get("usage") or {}).get("completion_tokens") or timing.output_tokens
