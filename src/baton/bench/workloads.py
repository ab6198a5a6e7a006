"""The workloads. Each returns its figures, by names that carry their units."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from baton.bench.client import BenchError, Client, Timing
from baton.bench.prompts import Prompts
from baton.bench.trace import TraceEntry

Figures = dict[str, float]


class Targets(NamedTuple):
    """A request counts towards goodput if it meets all three."""

    first_token_ms: float
    per_token_ms: float
    worst_gap_ms: float = math.inf


@dataclass(frozen=True)
class Workloads:
    client: Client
    prompts: Prompts
    targets: Targets

    async def single(self) -> Figures:
        timing = await self.ask(self.prompts.fresh(128), 128)
        if len(timing.arrivals) < 2:
            raise BenchError("the server sent its whole reply at once, so decoding cannot be timed")
        return {"decode_tokens_per_s": 1 / timing.per_token_s}

    async def prefill(self) -> Figures:
        return {"prompt_tokens_per_s": 2048 / (await self.ask(self.prompts.fresh(2048), 1)).first_token_s}

    async def batch(self) -> Figures:
        async def user() -> int:
            return sum([(await self.ask(self.prompts.fresh(128), 128)).output_tokens for _ in range(2)])

        began = time.monotonic()
        tokens = sum(await asyncio.gather(*(user() for _ in range(16))))
        return {"output_tokens_per_s": tokens / (time.monotonic() - began)}

    async def mixed(self) -> Figures:
        flowing = [asyncio.Event() for _ in range(4)]

        async def long_prompts() -> list[Timing]:
            await asyncio.gather(*(event.wait() for event in flowing))
            return [await self.ask(self.prompts.fresh(1024), 1) for _ in range(3)]

        streams = asyncio.gather(*(self.ask(self.prompts.fresh(32), 384, event.set) for event in flowing))
        timings, arrivals = await asyncio.gather(streams, long_prompts())
        gaps_s = [gap for timing in timings for gap in timing.gaps_s]
        return {
            **_percentiles("gap", gaps_s, median=50, p99=99, worst=100),
            **_percentiles("first_token", [timing.first_token_s for timing in arrivals], median=50),
        }

    async def chat(self) -> Figures:
        system = self.prompts.fresh(512)

        async def conversation() -> None:
            history = list(system)
            for _ in range(3):
                history += self.prompts.fresh(64)
                # Servers answer in text. Each turn has the same length, whatever that text comes back to in tokens.
                reply = self.prompts.encode((await self.ask(list(history), 32)).text)
                history += (reply + self.prompts.fresh(32))[:32]

        began = time.monotonic()
        await asyncio.gather(*(conversation() for _ in range(8)))
        return {"total_s": time.monotonic() - began}

    async def poisson(self, rate_per_s: float, requests: int, prompt_tokens: int, output_tokens: int) -> Figures:
        times_s = poisson_times_s(rate_per_s, requests)
        return await self._open_loop((at_s, self.prompts.fresh(prompt_tokens), output_tokens) for at_s in times_s)

    async def replay(self, trace: Sequence[TraceEntry]) -> Figures:
        blocks: dict[int, list[int]] = {}
        return await self._open_loop(
            (
                (entry.timestamp - trace[0].timestamp) / 1000,
                entry.prompt(self.prompts, blocks),
                entry.output_length or 1,
            )
            for entry in trace
        )

    async def ask(self, prompt: list[int], output_tokens: int, on_token: Callable[[], object] = bool) -> Timing:
        """For the fixed workloads, whose figures mean nothing unless every request is served in full."""
        timing = await self.client.complete(prompt, output_tokens, on_token)
        if timing.error:
            raise BenchError(f"a request of {len(prompt)} tokens failed: {timing.error}")
        if timing.output_tokens < output_tokens:
            raise BenchError(f"a reply had {timing.output_tokens} of {output_tokens} tokens; is ignore_eos supported?")
        return timing

    async def _open_loop(self, arrivals: Iterable[tuple[float, list[int], int]]) -> Figures:
        began = time.monotonic()
        requests: list[Awaitable[Timing]] = []
        for at_s, prompt, output_tokens in arrivals:
            await asyncio.sleep(began + at_s - time.monotonic())
            requests.append(asyncio.create_task(self.client.complete(prompt, output_tokens)))
        timings = await asyncio.gather(*requests)
        duration_s = time.monotonic() - began
        if not (served := [timing for timing in timings if not timing.error]):
            raise BenchError(f"every request failed: {timings[0].error}")
        good = sum(
            1000 * timing.first_token_s <= self.targets.first_token_ms
            and 1000 * timing.per_token_s <= self.targets.per_token_ms
            and 1000 * max(timing.gaps_s, default=0) <= self.targets.worst_gap_ms
            for timing in served
        )
        return {
            "goodput_requests_per_s": good / duration_s,
            "output_tokens_per_s": sum(timing.output_tokens for timing in served) / duration_s,
            **_percentiles("first_token", [timing.first_token_s for timing in served], median=50, p99=99),
            **_percentiles("per_token", [timing.per_token_s for timing in served], median=50, p99=99),
            "failed_requests": len(timings) - len(served),
        }


# How many requests each of the fixed workloads sends.
FIXED_WORKLOADS = {"single": 1, "prefill": 1, "batch": 32, "mixed": 7, "chat": 24}


def poisson_times_s(rate_per_s: float, requests: int) -> list[float]:
    """The same for every server and every plan, so that runs compare."""
    chance = random.Random(0)
    return list(itertools.accumulate((chance.expovariate(rate_per_s) for _ in range(requests - 1)), initial=0.0))


def _percentiles(name: str, seconds: Sequence[float], **ranks: float) -> Figures:
    return {f"{label}_{name}_ms": 1000 * float(np.percentile(seconds or [0], rank)) for label, rank in ranks.items()}
