"""`roles.py` with real processes: servers of eight workers, side by side for 16 minutes. Needs PyTorch.

They run a toy model and sleep out the rest of each step, so that two cores can stand in for 72.
"""

import asyncio
import contextlib
import os
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import aiohttp
from harness import Server, serve
from random_checkpoint import write_checkpoint
from swings import CONFIG, FIRST_TOKEN_S, KINDS, LOAD, LONG_REPLIES, PER_TOKEN_S, PHASE_S, Phase, arrivals, print_ratios

from baton.bench.client import Client

WORKERS = 8
FLAGS = {
    "--threads": 1,
    "--max-num-seqs": CONFIG.max_sequences,
    "--max-num-batched-tokens": CONFIG.step_tokens,
    "--max-local-prefill": CONFIG.max_local_prefill,
    "--kv-cache-tokens": CONFIG.pool_sizes["full"] * CONFIG.spec.page_tokens,
    "--target-ttft-ms": round(1000 * FIRST_TOKEN_S),
    "--target-itl-ms": round(1000 * PER_TOKEN_S),
}


async def good_requests(server: Server, phases: Sequence[Phase]) -> list[int]:
    """Those that are still running a minute after the last phase have missed a target, and are hung up on."""

    async def is_good(at_s: float, prompt_tokens: int, reply_tokens: int) -> bool:
        await asyncio.sleep(began + at_s - time.monotonic())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(began + len(phases) * PHASE_S + 60 - time.monotonic()):
                timing = await client.complete(random.choices(range(256, 2000), k=prompt_tokens), reply_tokens)
                return not timing.error and timing.first_token_s <= FIRST_TOKEN_S and timing.per_token_s <= PER_TOKEN_S
        return False

    async def count(index: int, phase: Phase) -> int:
        requests = (is_good(index * PHASE_S + at_s, *sizes) for at_s, *sizes in arrivals(phase, WORKERS, LOAD, PHASE_S))
        return sum(await asyncio.gather(*requests))

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        client, began = Client(session, server.url, bool), time.monotonic()
        client.model = server.model
        return await asyncio.gather(*(count(index, phase) for index, phase in enumerate(phases)))


async def compare(moving: Server, fixed: Sequence[Server]) -> None:
    async def from_idle(server: Server) -> list[int]:
        return [(await good_requests(server, [kind]))[0] for kind in KINDS]

    (_, *good), *others = await asyncio.gather(good_requests(moving, [LONG_REPLIES, *KINDS]), *map(from_idle, fixed))
    for prefill, counts in enumerate(others):
        print(f"{prefill} + {WORKERS - prefill}, fixed: {counts}")
    print_ratios(WORKERS, good, others)


def start(prefill: int, *extra: str) -> Server:
    flags = FLAGS | {"--prefill": prefill, "--decode": WORKERS - prefill}
    return stack.enter_context(serve(*(str(word) for pair in flags.items() for word in pair), *extra, model=model))


here = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (here / "paced", here)))
with tempfile.TemporaryDirectory() as model, contextlib.ExitStack() as stack:
    write_checkpoint("toy", model)
    asyncio.run(compare(start(WORKERS // 2, "--auto-roles"), [start(prefill) for prefill in range(WORKERS)]))
