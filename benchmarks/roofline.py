"""Decode and prefill through HTTP, as fractions of this machine's limits measured in alternation with them.

usage: roofline.py [MODEL [ROUNDS [FLAG...]]]
"""

import math
import statistics
import sys

from harness import MODEL, limits, serve

from baton.backends.cpu.weights import instruction_sets, packed_bytes
from baton.backends.graph import Linear
from baton.models.loader import load_model

model, rounds, flags = (sys.argv[1:2] or [MODEL])[0], int((sys.argv[2:3] or [5])[0]), sys.argv[3:]
graph = load_model(model, int8="int8" in flags).graph
# On average, 192 tokens of cache are read beside the weights, and a token of the prompt attends to 1,024.
decode_bytes = packed_bytes(graph, instruction_sets()[0]) + 192 * graph.state_bytes["full"]
matrix_flops = 2 * sum(math.prod(graph.weights[op.matrix].shape) for op in graph.body if isinstance(op, Linear))
prefill_flops = matrix_flops * (1 + 1024 / graph.tokens_per_doubling)

with serve(*flags, model=model) as server:
    print(f"ready in {server.ready_s:.1f} s")
    measured = []
    for _ in range(rounds):
        limit, figures = limits(), server.bench("single", "prefill")
        decode, prefill = figures["single"]["decode_tokens_per_s"], figures["prefill"]["prompt_tokens_per_s"]
        bandwidth, gflops = limit["read_gb_per_s"], limit["fp32_gflops"]
        measured.append(
            (
                decode,
                decode * decode_bytes / 1e9 / bandwidth,
                bandwidth,
                prefill,
                prefill * prefill_flops / 1e9 / gflops,
                gflops,
            )
        )
    line = "decode {:.1f} tokens/s, {:.0%} of {:.1f} GB/s; prefill {:.0f} tokens/s, {:.0%} of {:.0f} GFLOPS"
    print(*(line.format(*row) for row in measured), sep="\n")
    print("median:", line.format(*map(statistics.median, zip(*measured, strict=True))))
