"""Any backend's executor, in this process and with pools that are full of NaN."""

from array import array

import numpy as np
from quick_interpreter import speed_up_the_interpreter

from baton.backends.cpu.backend import NativeBackend, instruction_sets
from baton.backends.executor import Capacity
from baton.backends.torch.backend import TorchBackend
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.models.loader import load_model
from baton.runner.runner import run_step
from support import DEVICE

ALL_KERNELS = [*instruction_sets(), "torch", "triton"]


def backend_of(kernels, same_bits=False):
    return TorchBackend(kernels) if kernels in ("torch", "triton") else NativeBackend(kernels, same_bits=same_bits)


def served_unit_bytes(folder, page_tokens):
    """Of a page or slot of each kind, with the default flags."""
    return backend_of(ALL_KERNELS[0]).paged(load_model(str(folder)).graph).state_spec(page_tokens).unit_bytes


def start_executor(kernels, graph, weights, *, sequences, length, threads=1, page_type=None, same_bits=False, **sizes):
    backend, pages = backend_of(kernels, same_bits), sequences * -(-length // sizes["page_tokens"])
    graph = backend.paged(graph, page_type)
    backend.check(graph)
    if kernels == "triton":
        speed_up_the_interpreter()
    pool_sizes = {"full": pages, "window": pages, "state": 2 * sequences}
    capacity = Capacity(max_spans=sequences, max_length=length, pool_sizes=pool_sizes, **sizes)
    memory, device = backend.layout(graph).store(weights)[0], DEVICE if kernels == "triton" else "cpu"
    executor = backend.start(graph, memory, capacity, device, 1 if backend.uses_torch else threads)
    pools = executor.tensors.pools.values() if backend.uses_torch else [one.bytes for one in executor.pages.values()]
    for pool in pools:
        pool[:] = 0xFF
    return executor


def score(kernels, model, tokens, page_type="float16", adapter=None, new_weights=None):
    """The logprob of each token but the first: two chunks, and then two single tokens.

    By default the pages have the type that every backend runs, and that `reference_logprobs` can round to.
    """
    sizes = {"max_rows": len(tokens), "page_tokens": 16, "page_type": page_type, "vocab_size": model.graph.logits.width}
    executor = start_executor(kernels, model.graph, model.weights, sequences=1, length=len(tokens), **sizes)
    executor.set_adapters({"own": adapter} if adapter else {})
    if new_weights:
        executor.replace_weights(backend_of(kernels).layout(model.graph).store(new_weights)[0])
    table, scores, start = PageTable(0, array("i", range(-(-len(tokens) // 16)))), [], 0
    for end in (len(tokens) // 3, len(tokens) - 3, len(tokens) - 2, len(tokens) - 1):
        placement = Placement({"full": table, "window": table}, 0 if start else -1, 0)
        span = Span("", start, end - start, tokens[start : end + 1], placement, 1, Sampling(top_logprobs=0))
        span = span._replace(adapter="own" if adapter else "")
        scores += [token.logprob for token in run_step(executor, (span,)).tokens[""]]
        start = end
    return np.array(scores)
