"""Any backend's executor, in this process and with pools that are full of NaN."""

from array import array

import numpy as np

from baton.backends.cpu.executor import CpuExecutor
from baton.backends.cpu.weights import PackedLayout, instruction_sets
from baton.backends.layout import WeightLayout
from baton.backends.torch.executor import TorchExecutor
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.runner.runner import run_step
from support import DEVICE

ALL_KERNELS = [*instruction_sets(), "torch", "triton"]


def start_executor(kernels, graph, weights, *, sequences, length, threads=1, **sizes):
    pages = sequences * -(-length // sizes["page_tokens"])
    sizes |= {"threads": threads, "pool_sizes": {"full": pages, "window": pages, "state": 2 * sequences}}
    if kernels in ("torch", "triton"):
        memory, device = WeightLayout(graph).store(weights)[0], DEVICE if kernels == "triton" else "cpu"
        settings = {"device": device, "triton": kernels == "triton", "max_spans": sequences, "max_length": length}
        executor = TorchExecutor(graph, memory, **settings, **sizes | {"threads": 1})
        pools = executor.tensors.pools.values()
    else:
        executor = CpuExecutor(graph, PackedLayout(graph, kernels).store(weights)[0], instruction_set=kernels, **sizes)
        pools = [memory.bytes for memory in executor.pool_memory.values()]
    for pool in pools:
        pool[:] = 0xFF
    return executor


def score(kernels, model, tokens):
    """The logprob of each token but the first: two chunks, and then two single tokens."""
    sizes = {"max_rows": len(tokens), "page_tokens": 16, "vocab_size": model.graph.logits.width}
    executor = start_executor(kernels, model.graph, model.weights, sequences=1, length=len(tokens), **sizes)
    table, scores, start = PageTable(0, array("i", range(-(-len(tokens) // 16)))), [], 0
    for end in (len(tokens) // 3, len(tokens) - 3, len(tokens) - 2, len(tokens) - 1):
        placement = Placement({"full": table, "window": table}, 0 if start else -1, 0)
        span = Span("", start, end - start, tokens[start : end + 1], placement, 1, Sampling(top_logprobs=0))
        scores += [token.logprob for token in run_step(executor, (span,)).tokens[""]]
        start = end
    return np.array(scores)
