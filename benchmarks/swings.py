"""Simulated traffic that swings between long prompts and long replies, for the benchmarks of roles and the tests."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from baton.core.request import Request
from baton.core.state import StateSpec
from baton.plan.costs import StepCosts
from baton.plan.fleet import Fleet, Hardware, Timing
from baton.router.router import Router
from baton.worker.config import WorkerConfig

FIRST_TOKEN_S, PER_TOKEN_S = 4.0, 0.15
_READ_S, _ROW_S, _ROWS, _STEP_TOKENS = 0.1, 0.005, 64, 128
_FULL_STREAMS = (PER_TOKEN_S - _READ_S) / _ROW_S
HARDWARE = Hardware(StepCosts([(0, _READ_S), (1, _READ_S + _ROW_S)], [(1, 0), (2, 0)], 0, 0, 0), 1e9)
CONFIG = WorkerConfig(
    StateSpec(64, {"full": 1}), {}, {"full": 512}, 2048, _ROWS, _STEP_TOKENS, 32, 10, target_step_s=PER_TOKEN_S
)
# Whatever has not ended by then has missed a target.
_GRACE_S = 35


class Phase(NamedTuple):
    name: str
    prompt_tokens: int
    reply_tokens: int

    @property
    def worker_s(self) -> float:
        """What a request costs workers whose every step is full."""
        prefill_s = self.prompt_tokens * (_READ_S / _STEP_TOKENS + _ROW_S)
        return prefill_s + self.reply_tokens * PER_TOKEN_S / _FULL_STREAMS


LONG_PROMPTS, LONG_REPLIES = Phase("long prompts", 256, 16), Phase("long replies", 64, 128)
KINDS = LONG_PROMPTS, LONG_REPLIES
# Of the benchmarks.
LOAD, PHASE_S = 0.65, 300


def arrivals(
    phase: Phase, workers: int, load: float, phase_s: float, draw: int = 0
) -> Iterator[tuple[float, int, int]]:
    """Each request's time, prompt and reply. They are Poisson, at `load` of what full steps could serve."""
    chance, at_s = random.Random(f"{phase.name}{draw or ''}"), 0.0
    while (at_s := at_s + chance.expovariate(load * workers / phase.worker_s)) < phase_s:
        prompt_tokens, reply_tokens = (round(mean * chance.uniform(0.5, 1.5)) for mean in phase[1:])
        yield at_s, prompt_tokens, reply_tokens


class Run(NamedTuple):
    fleet: Fleet
    # For each phase: the requests that came in it, and those of them that met both targets.
    offered: list[int]
    good: list[int]


def run_phases(
    phases: Sequence[Phase],
    workers: int,
    prefill: int,
    load: float,
    phase_s: float,
    *,
    moves: bool,
    config: WorkerConfig = CONFIG,
    gives_up: bool = False,
    draw: int = 0,
) -> Run:
    """A phase has the same arrivals wherever its `draw` is run. With `gives_up`, it ends once it is swamped."""
    router = Router(2**31, target_first_token_s=FIRST_TOKEN_S, moves_roles=moves)
    roles = ["decode"] * (workers - prefill) + ["prefill"] * prefill
    fleet, words, offered = Fleet([(role, config) for role in roles], HARDWARE, router=router), itertools.count(2), []
    for index, phase in enumerate(phases):
        for at_s, length, reply in (requests := list(arrivals(phase, workers, load, phase_s, draw))):
            request = Request([next(words)] * length, length, length + reply)
            fleet.clock.at(index * phase_s + at_s, partial(fleet.submit, request))
        offered.append(len(requests))
    fleet.tick_until(end_s := len(phases) * phase_s + _GRACE_S)
    for now_s in (*range(10, math.ceil(end_s), 10), end_s):
        fleet.clock.run(until=now_s)
        if gives_up and _is_swamped(fleet, now_s):
            break
    unended, timings = router.jobs, iter(fleet.timings.items())
    good = [sum(_is_good(one) and key not in unended for key, one in itertools.islice(timings, n)) for n in offered]
    return Run(fleet, offered, good)


def _is_swamped(fleet: Fleet, now_s: float) -> bool:
    """Every request of some time has begun late. A fixed split does not recover from that, and is slow to simulate."""
    due_s = now_s - FIRST_TOKEN_S
    recent = [one for one in fleet.timings.values() if due_s - _GRACE_S < one.sent < due_s]
    return bool(recent) and all(one.first - one.sent > FIRST_TOKEN_S for one in recent)


def _is_good(timing: Timing) -> bool:
    is_steady = timing.last - timing.first <= PER_TOKEN_S * (timing.output_tokens - 1)
    return timing.first - timing.sent <= FIRST_TOKEN_S and is_steady


def print_ratios(workers: int, good: Sequence[int], fixed: Sequence[Sequence[int]], draw: int = 0) -> None:
    """`good` has a count for each of KINDS, and so has each of the fixed splits."""
    for index, kind in enumerate(KINDS):
        offered, best = len(list(arrivals(kind, workers, LOAD, PHASE_S, draw))), max(one[index] for one in fixed)
        print(f"{workers} workers, {kind.name}: {good[index]} of {offered}, {good[index] / best:.1%} of the best")
    print(f"in all, {sum(good) / max(map(sum, fixed)):.2f} times the best single split")
