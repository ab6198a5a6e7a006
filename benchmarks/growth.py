"""What the Python around the kernels costs, and whether that or memory grows with load."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness import prompts, serve

from baton.cache.cache import Cache
from baton.core.request import Request, Token
from baton.core.state import StateSpec
from baton.core.step import StepResult
from baton.scheduler.pacing import Pacer
from baton.scheduler.scheduler import Scheduler


def scheduler_us_per_sequence(running: int, waiting: int, steps: int = 200) -> float:
    scheduler = Scheduler(
        Cache(StateSpec(16, {"full": 1}), {"full": 100_000}), running, 10**6, Pacer(math.inf, math.inf)
    )
    for index in range(running + waiting):
        scheduler.add(str(index), Request([index] * 128, 128, 1000))
    result = StepResult({str(index): [Token(1)] for index in range(running)})
    for step in range(1 + steps):
        if step == 1:
            began = time.perf_counter()
        scheduler.schedule()
        scheduler.apply(result)
    return (time.perf_counter() - began) / steps / running * 1e6


def event_loop_seconds(pid: int) -> float:
    """The CPU time of HTTP, text, routing and scheduling."""
    server = psutil.Process(pid)
    worker_loop = server.children()[0].threads()[0]
    return sum(server.cpu_times()[:2]) + worker_loop.user_time + worker_loop.system_time


for running, waiting in [(25, 0), (250, 0), (25, 2500), (250, 2500)]:
    best_us = min(scheduler_us_per_sequence(running, waiting) for _ in range(3))
    print(f"scheduler, {running} running and {waiting} waiting: {best_us:.1f} µs a sequence")

with serve() as server, ThreadPoolExecutor(16) as pool:
    for fields in ({}, {"temperature": 1, "top_p": 0.9}) * 2:
        before, began = event_loop_seconds(server.pid), time.monotonic()
        list(pool.map(lambda one: server.token_times(prompts().fresh(4), 128, **one), [fields] * 16))
        took_s, loops_s = time.monotonic() - began, event_loop_seconds(server.pid) - before
        print(
            f"16 streams {fields}: {took_s / 128 * 1000:.1f} ms a step, {loops_s / took_s:.1%} of it in the event loops"
        )

with serve("--kv-cache-tokens", "4096", "--quantization", "int8") as server, ThreadPoolExecutor(32) as pool:
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    for done in range(4000, 20_001, 4000):
        list(pool.map(lambda _: server.token_times(prompts().fresh(1), 1), range(4000)))
        print(f"after {done} requests:", *(f"{one.memory_info().rss / 2**20:.1f} MiB" for one in processes), flush=True)
