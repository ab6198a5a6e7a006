"""Milliseconds for each kind of native op, in a few shapes of step.

usage: ops.py [MODEL [int8]]
"""

import statistics
import sys
import time
from array import array
from collections import Counter
from functools import partial

from harness import MODEL, prompts

from baton.backends.cpu.backend import NativeBackend, instruction_sets
from baton.backends.executor import Capacity
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.deploy.host import physical_cores
from baton.models.loader import load_model
from baton.runner.runner import build_batch

model = load_model((sys.argv[1:] or [MODEL])[0], quantization="int8" if "int8" in sys.argv[2:] else None)
threads, backend = len(physical_cores()), NativeBackend(instruction_sets()[0])
graph = backend.paged(model.graph)
weights, _ = backend.layout(graph, threads).store(model.weights)
pool_sizes = {kind: 16 if kind == "state" else 256 for kind in graph.state_bytes}
executor = backend.start(graph, weights, Capacity(512, 16, 2048, 16, pool_sizes, graph.logits.width), "cpu", threads)
programs = [(type(op).__name__, executor.program([op])) for op in graph.storing_body]


def span(index: int, start: int, length: int) -> Span:
    pages = (start + length) // 16 + 1
    table = PageTable(0, array("i", range(index * pages, (index + 1) * pages)))
    placement = Placement({"full": table, "window": table}, index, index)
    return Span("", start, length, prompts().fresh(length + 8)[8:], placement, 0, Sampling())


def one_step(sequences: int, start: int, length: int) -> Counter[str]:
    """The ops run in the model's order, on text, because which experts are read depends on the values."""
    batch, nanoseconds = build_batch(tuple(span(index, start, length) for index in range(sequences))), Counter[str]()
    works = [(name, partial(executor._machine.run, program, batch)) for name, program in programs]
    executor._batch, last_rows = batch, range(length - 1, sequences * length, length)
    for name, work in [*works, ("head and what follows the last state", partial(executor.logits, last_rows))]:
        began = time.perf_counter_ns()
        work()
        nanoseconds[name] += time.perf_counter_ns() - began
    return nanoseconds


for sequences, length, start in [(1, 1, 192), (16, 1, 192), (1, 128, 896), (1, 512, 768)]:
    steps = [one_step(sequences, start, length) for _ in range(9 if length == 1 else 3)]
    times = (f"{name} {statistics.median(step[name] for step in steps) / 1e6:.1f}" for name in steps[0])
    print(f"{sequences} x {length} tokens after {start}:", ", ".join(times))
