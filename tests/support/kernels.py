"""Holds an op, on any backend or instruction set, to a reference in plain numpy in fp64."""

import itertools
from array import array

import numpy as np
import torch

from baton.backends.builder import GraphBuilder
from baton.backends.encoding import ENCODINGS
from baton.backends.executor import BatchSpan
from baton.backends.floats import convert
from baton.backends.weight import Weight
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.runner.runner import build_batch
from support import ON_GPU
from support.executors import start_executor

LIMIT = 1.5


def stored_as(dtype, values):
    """The weight, and its values as PyTorch rounds them."""
    stored = convert(values, "float32", dtype)
    rounded_values = torch.tensor(values).to(getattr(torch, dtype)).float().numpy()
    return Weight(values.shape, ENCODINGS[dtype], stored.__getitem__), rounded_values


def in_int16(values, weights):
    """Each block of 128 along the last axis, as the x86 kernels round it."""
    blocks = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % 128)])
    blocks = blocks.reshape(*values.shape[:-1], -1, 128)
    squares = blocks * blocks
    while squares.shape[-1] > 1:
        squares = np.add(*np.split(squares, 2, -1))
    lengths = np.sqrt(squares + 1e-30)
    scales = np.maximum(lengths / 65500, np.abs(blocks).max(-1, keepdims=True) / 32767)
    scales = np.exp2(np.ceil(np.log2((lengths / 32750).astype(float)))) if weights else scales
    rounded = np.rint(blocks * (1 / scales)) * scales.astype(float)
    return rounded.reshape(*values.shape[:-1], -1)[..., : values.shape[-1]]


def factors(kernels, dtype, x, matrix):
    """The weight, and the two sides of a product as these kernels round them."""
    weight, matrix = stored_as(dtype, matrix)
    # Under the interpreter, a matrix of bf16 is widened.
    if kernels == "triton" and (ON_GPU or dtype != "bfloat16"):
        x = stored_as(dtype, x)[1]
    elif dtype != "float32" and kernels.startswith(("avx", "baseline")):
        x, matrix = in_int16(x, weights=False), in_int16(matrix, weights=True)
    return weight, x.astype(float), matrix.astype(float)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def activated(activation, x):
    return {
        "none": x,
        "silu": silu(x),
        "gelu_tanh": x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
        "relu2": np.maximum(x, 0) ** 2,
        "sigmoid": sigmoid(x),
        "soft_cap": LIMIT * np.tanh(x / LIMIT),
    }[activation]


def gated_by(activation, y):
    gate, up = np.split(y, 2, -1)
    if activation != "clamped_swiglu":
        return activated(activation, gate) * up
    gate = np.minimum(gate, LIMIT)
    return gate * sigmoid(1.702 * gate) * (up.clip(-LIMIT, LIMIT) + 1)


def rotated(x, frequencies, dim, scale=1.0):
    heads, half = x.astype(float).reshape(len(x), -1, dim), len(frequencies)
    turns = scale * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * turns
    return np.concatenate([turned.real, turned.imag, heads[..., 2 * half :]], -1).reshape(x.shape)


def is_interpreted(kernels):
    return kernels == "triton" and not ON_GPU


def output_of(executor, rows):
    if hasattr(executor, "hidden"):
        return np.array(executor.hidden[rows.start : rows.stop].tolist(), np.float32)
    return np.concatenate([executor.logits(rows[first : first + 40]).copy() for first in range(0, len(rows), 40)])


def run(kernels, x, ops, *, chunks=None, drafts=0, company=0, quantization=None, adapters=(None,), **settings):
    """Feeds the rows of `x` to `ops` as one sequence, beside `company` others, in steps of the lengths in `chunks`.

    Each step also tries so many of the rows that follow as `drafts`, and they are fed again as if they had been wrong.
    The sequences take the `adapters` in turn.
    """
    builder = GraphBuilder(quantization=quantization)
    out = ops(builder, builder.embed(Weight.constant(x)))
    graph = builder.finish(builder.select(out))
    settings = {"threads": 2, "page_tokens": 16, "page_type": "float16", "vocab_size": 1} | settings
    pages, chunks = -(-len(x) // settings["page_tokens"]), chunks or [len(x)]
    sizes = {"max_rows": (max(chunks) + drafts) * (1 + company), "sequences": 1 + company, "length": len(x)}
    executor = start_executor(kernels, graph, builder.weights, **sizes, **settings)
    executor.set_adapters({str(index): memory for index, memory in enumerate(adapters) if memory})
    names = [str(index) if memory else "" for index, memory in enumerate(adapters)]
    page_ids = np.random.default_rng(0).permutation(pages * (1 + company)).reshape(1 + company, pages)
    results, start = [], 0
    for step, chunk in enumerate(itertools.cycle(chunks)):
        rows, plan = range(start, min(len(x), start + chunk + drafts)), []
        if not rows:
            break
        for other in range(company, -1, -1):
            table = PageTable(0, array("i", page_ids[other]))
            # The state stays in its slot for one step and moves for the next.
            slots = 2 * other + step // 2 % 2 if step else -1, 2 * other + (step + 1) // 2 % 2
            tokens, placement = (
                [(row + other) % len(x) for row in rows],
                Placement({"full": table, "window": table}, *slots),
            )
            plan.append(Span("", start, len(rows), tokens, placement, 0, Sampling(), adapter=names[other % len(names)]))
        batch = build_batch(plan)
        batch.spans[:, BatchSpan._fields.index("drafts")] = max(0, len(rows) - chunk)
        executor.forward(batch)
        results.append((start, output_of(executor, range(company * len(rows), (company + 1) * len(rows)))))
        start += chunk
    for (start, some), (later_start, later) in itertools.pairwise(results):
        tried = some[later_start - start :]
        assert_same(kernels, tried, later[: len(tried)], "rows that were drafts")
    return np.concatenate([some[:chunk] for (_, some), chunk in zip(results, itertools.cycle(chunks))])


def check(kernels, x, ops, expected, **settings):
    """Close to the reference, and the very same bits however the work is cut up."""
    whole = run_in_every_cut(kernels, x, ops, **settings)
    np.testing.assert_allclose(whole, expected, rtol=1e-4, atol=2e-5)
    return whole


def run_in_every_cut(kernels, x, ops, **settings):
    whole = run(kernels, x, ops, **settings)
    cuts = [
        {"chunks": [1], "threads": 1},
        {"chunks": [1], "threads": 3, "company": 2},
        {"chunks": [5]},
        {"chunks": [19]},
    ]
    if kernels in ("torch", "triton") and not ON_GPU:
        # Steps are slow here, so one run has every kind of them.
        cuts = [{"chunks": [1, 5, max(1, len(x) - 9), 1, 1, 1], "company": 1}]
    for cut in cuts:
        assert_same(kernels, run(kernels, x, ops, **settings, **cut), whole, cut)
    return whole


def assert_same(kernels, pieces, whole, cut):
    if kernels == "torch":
        np.testing.assert_allclose(pieces, whole, rtol=1e-4, atol=2e-5)
    else:
        assert pieces.tobytes() == whole.tobytes(), cut
