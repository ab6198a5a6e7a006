"""Decode and prefill through HTTP, as fractions of this machine's limits measured in alternation with them.

usage: roofline.py [MODEL [ROUNDS [FLAG...]]]
"""

import statistics
import sys

from harness import MODEL, decode_bytes, limits, prefill_flops, serve

from baton.backends.cpu.backend import NativeBackend, instruction_sets
from baton.models.loader import load_model

model, rounds, flags = (sys.argv[1:2] or [MODEL])[0], int((sys.argv[2:3] or [5])[0]), sys.argv[3:]
backend = NativeBackend(instruction_sets()[0])
graph = backend.paged(load_model(model, quantization="int8" if "int8" in flags else None).graph)
token_bytes = decode_bytes(graph, backend.layout(graph).total_bytes)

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
                decode * token_bytes / 1e9 / bandwidth,
                bandwidth,
                prefill,
                prefill * prefill_flops(graph) / 1e9 / gflops,
                gflops,
            )
        )
    line = "decode {:.1f} tokens/s, {:.0%} of {:.1f} GB/s; prefill {:.0f} tokens/s, {:.0%} of {:.0f} GFLOPS"
    print(*(line.format(*row) for row in measured), sep="\n")
    print("median:", line.format(*map(statistics.median, zip(*measured, strict=True))))
