"""What hang-ups cost under each `--cancel`, and how soon pools and streams recover."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx
from harness import HANDOFF, Server, prompts, serve

REQUESTS, CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 30, 6, 256, 16


def seconds_until(condition: Callable[[], object]) -> float:
    began = time.monotonic()
    while not condition():
        time.sleep(0.002)
    return time.monotonic() - began


def is_idle(server: Server) -> bool:
    return not any(worker["waiting"] or worker["pools"]["full"]["used"] for worker in server.workers())


def hang_up(server: Server, prompt_tokens: int, after_s: float) -> None:
    body = {"prompt": prompts().fresh(prompt_tokens), "max_tokens": 4000, "ignore_eos": True}
    with contextlib.suppress(httpx.TimeoutException):
        server.http.post("/v1/completions", json=body, timeout=after_s)


def load_with_hang_ups(server: Server) -> str:
    chance = random.Random(0)
    patience_s = {index: chance.uniform(0.1, 1) for index in chance.sample(range(REQUESTS), REQUESTS * 3 // 10)}

    def client(index: int) -> object:
        if index in patience_s:
            return hang_up(server, PROMPT_TOKENS, patience_s[index])
        return server.complete(prompts().fresh(PROMPT_TOKENS), OUTPUT_TOKENS)

    began = sampled = time.monotonic()
    slot_seconds = 0.0
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, index) for index in range(REQUESTS)]
        while not all(one.done() for one in clients) or not is_idle(server):
            time.sleep(0.05)
            previous, sampled = sampled, time.monotonic()
            slot_seconds += (sampled - previous) * sum(worker["running"] for worker in server.workers())
    served = sum(one.result() is not None for one in clients)
    wasted = server.counter("prefill_tokens") - served * PROMPT_TOKENS
    goodput = served / (time.monotonic() - began)
    return f"{wasted} prefill tokens wasted, {slot_seconds:.0f} slot-seconds, {goodput:.2f} requests/s"


def recovery_s(server: Server, how: signal.Signals) -> float:
    """From the fault until the other worker has taken the request."""
    seconds_until(lambda: all(worker["state"] == "ready" for worker in server.workers()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.complete, prompts().fresh(16), 100)
        time.sleep(0.5)
        os.kill(server.workers()[1]["pid"], how)
        return seconds_until(lambda: server.workers()[0]["running"])


for mode in ("fast", "deferred"):
    with serve(*HANDOFF, "--cancel", mode) as server:
        print(f"--cancel {mode}: {load_with_hang_ups(server)}", flush=True)

with serve(*HANDOFF) as server:
    delays_s = []
    for prompt_tokens, after_s in [(2000, 0.05), (2000, 0.7), (2000, 1.5), (64, 0.6), (16, 0.3)]:
        hang_up(server, prompt_tokens, after_s)
        delays_s.append(seconds_until(lambda: is_idle(server)))
    print(f"idle after a hang-up: {1000 * max(delays_s):.0f} ms at worst")
    with serve(*HANDOFF) as fresh:
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda index: hang_up(server, 40 + index, 0.02 + index % 17 / 50), range(500)))
        took_s = [[one.token_times(prompts().fresh(256), 64)[-1] for one in (fresh, server)] for _ in range(5)]
    fresh_s, stormed_s = map(sum, zip(*took_s, strict=True))
    print(f"speed after 500 hang-ups: {fresh_s / stormed_s:.2f} of a fresh server's")
    for how in (signal.SIGKILL, signal.SIGSTOP):
        print(f"recomputing after {how.name}: {recovery_s(server, how):.3f} s")
