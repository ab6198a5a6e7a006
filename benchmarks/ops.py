"""Milliseconds for each kind of native op, in a few shapes of step.

usage: ops.py [MODEL [int8]]
"""

import sys
import timeit
from functools import partial

import numpy as np
from harness import MODEL

from baton.backends.cpu import _native
from baton.backends.cpu.executor import CpuExecutor
from baton.backends.cpu.weights import PackedLayout, instruction_sets
from baton.backends.executor import Batch
from baton.models.loader import load_model
from baton.serve.host import physical_cores

model, kernels = load_model((sys.argv[1:] or [MODEL])[0], int8="int8" in sys.argv[2:]), instruction_sets()[0]
graph, threads = model.graph, len(physical_cores())
weights, _ = PackedLayout(graph, kernels, threads).store(model.weights)
pool_sizes = {pool: 16 if pool == "state" else 256 for pool in graph.state_bytes}
settings = {"instruction_set": kernels, "threads": threads, "max_rows": 128, "page_tokens": 16}
executor = CpuExecutor(graph, weights, pool_sizes=pool_sizes, vocab_size=graph.logits.width, **settings)
programs = {type(op).__name__: _native.Program(executor._machine) for op in graph.body}
for op in graph.body:
    executor._record(programs[type(op).__name__], op)

for sequences, length, start in [(1, 1, 192), (16, 1, 192), (1, 128, 896)]:
    pages = (start + length) // 16 + 1
    spans = [[index * length, start, length, index * pages, index * pages, index, index] for index in range(sequences)]
    positions = np.tile(np.arange(start, start + length), sequences)
    batch = Batch(*(np.array(one, np.int32) for one in (positions, positions, spans, range(sequences * pages))))
    executor.forward(batch)
    works = {name: partial(program.run, *batch) for name, program in programs.items()}
    works["head"] = partial(executor._head.run_rows, sequences)
    times = (f"{name} {1000 * np.median(timeit.repeat(work, number=1, repeat=9)):.1f}" for name, work in works.items())
    print(f"{sequences} x {length} tokens after {start}:", ", ".join(times))
