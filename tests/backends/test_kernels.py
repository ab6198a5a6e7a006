"""Every backend, and every instruction set that this machine runs, against plain numpy in fp64."""

import itertools
from array import array

import numpy as np
import pytest
import torch

from baton.backends.builder import GraphBuilder
from baton.backends.encoding import ENCODINGS
from baton.backends.weight import NUMPY_TYPES, Weight, convert
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.runner.runner import build_batch
from support import ON_GPU
from support.executors import ALL_KERNELS, start_executor

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)


def stored_as(dtype, values):
    """The weight, and its values as PyTorch rounds them."""
    stored = convert(values, "float32", dtype)
    rounded_values = torch.tensor(values).to(getattr(torch, dtype)).float().numpy()
    return Weight(values.shape, ENCODINGS[dtype], stored.__getitem__), rounded_values


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def silu(x):
    return x / (1 + np.exp(-x))


def run(kernels, x, ops, *, chunks=None, threads=2, page_tokens=16, company=0, quantization=None):
    """Feeds the rows of `x` to `ops` as one sequence, beside `company` others, in steps of the lengths in `chunks`."""
    builder = GraphBuilder(quantization=quantization)
    out = ops(builder, builder.embed(Weight.constant(x)))
    graph = builder.finish(builder.select(out))
    pages, chunks = -(-len(x) // page_tokens), chunks or [len(x)]
    sizes = {"max_rows": max(chunks) * (1 + company), "page_tokens": page_tokens, "vocab_size": 1, "threads": threads}
    executor = start_executor(kernels, graph, builder.weights, sequences=1 + company, length=len(x), **sizes)
    page_ids = np.random.default_rng(0).permutation(pages * (1 + company)).reshape(1 + company, pages)
    results, start = [], 0
    for step, chunk in enumerate(itertools.cycle(chunks)):
        rows, plan = range(start, min(len(x), start + chunk)), []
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
            plan.append(Span("", start, len(rows), tokens, placement, 0, Sampling()))
        executor.forward(build_batch(plan))
        results.append(np.array(executor.hidden[company * len(rows) :][: len(rows)].tolist(), np.float32))
        start += chunk
    return np.concatenate(results)


def check(kernels, x, ops, expected, **settings):
    """Close to the reference, and the very same bits however the work is cut up."""
    whole = run(kernels, x, ops, **settings)
    np.testing.assert_allclose(whole, expected, rtol=1e-4, atol=2e-5)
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
        pieces = run(kernels, x, ops, **settings, **cut)
        if kernels == "torch":
            np.testing.assert_allclose(pieces, expected, rtol=1e-4, atol=2e-5)
        else:
            assert pieces.tobytes() == whole.tobytes(), cut


@pytest.mark.parametrize("dtype", NUMPY_TYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (23, 37, 75), (230, 900, 64)])
def test_linear(kernels, dtype, rows, inputs, outputs):
    x, bias = normal(rows, inputs), normal(outputs)
    # The Triton kernels round a product's input to the type of its matrix.
    x = stored_as(dtype, x)[1] if kernels == "triton" else x
    weight, matrix = stored_as(dtype, normal(outputs, inputs, seed=1, scale=inputs**-0.5))
    expected = x.astype(float) @ matrix.astype(float).T + bias
    check(kernels, x, lambda g, rows: g.linear(rows, weight, Weight.constant(bias)), expected)


@pytest.mark.parametrize("copy_engine", [False, True])
def test_linear_with_either_way_to_load_a_tile(kernels, monkeypatch, copy_engine):
    if kernels != "triton":
        pytest.skip("the other kernels have one")
    monkeypatch.setattr("baton.backends.torch.tiling.Chip.has_copy_engine", copy_engine)
    test_linear(kernels, "float16", 23, 100, 150)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation_gate_and_residual(kernels, activation, gated):
    x, matrix, bias = normal(21, 45), normal(45 * (1 + gated), 45, seed=1, scale=0.5), normal(45 * (1 + gated))
    bias[:2] = 200, -200
    y = x.astype(float) @ matrix.T + bias
    gate = y[:, :45]
    gelu = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
    expected = 2 * x + 0.25 * (silu(gate) if activation == "silu" else gelu) * (y[:, 45:] if gated else 1)

    def ops(g, rows):
        weights, stream = (Weight.constant(matrix), Weight.constant(bias)), g.embed(Weight.constant(x), scale=2)
        return g.linear(rows, *weights, activation=activation, gated=gated, scale=0.25, add_to=stream)

    check(kernels, x, ops, expected)


@pytest.mark.parametrize("dtype", NUMPY_TYPES)
def test_embedding_is_exact(kernels, dtype):
    weight, table = stored_as(dtype, (normal(70, 13) * np.logspace(-8, 3, 13)).astype(np.float32))
    out = run(kernels, np.zeros((70, 13), np.float32), lambda g, rows: g.embed(weight, by_position=True, add_to=rows))
    assert (out == table.astype(np.float32)).all()


@pytest.mark.parametrize(("centered", "gated", "group"), [(False, False, 66), (True, False, 66), (False, True, 22)])
def test_norm(kernels, centered, gated, group):
    x, weight, bias = normal(20, 132) + 1, normal(66), normal(66, seed=1)
    y = (x[:, :66].astype(float) * (silu(x[:, 66:]) if gated else 1)).reshape(20, -1, group)
    y -= y.mean(-1, keepdims=True) * centered
    expected = (y / np.sqrt((y**2).mean(-1, keepdims=True) + 0.01)).reshape(20, 66) * weight + bias

    def ops(g, rows):
        values, gate = rows.split(66, 66)
        settings = {"centered": centered, "group_width": group, "gate": gate if gated else None}
        return g.norm(values, Weight.constant(weight), 0.01, bias=Weight.constant(bias), **settings)

    check(kernels, x, ops, expected)


@pytest.mark.parametrize("half", [5, 32])
def test_rope(kernels, half):
    x, frequencies = normal(40, 3 * 2 * half), np.logspace(0, -3, half, dtype=np.float32)
    pairs = x.reshape(40, 3, 2, half)
    turned = (pairs[:, :, 0] + 1j * pairs[:, :, 1]) * 1.1 * np.exp(1j * np.arange(40)[:, None, None] * frequencies)
    expected = np.stack([turned.real, turned.imag], 2).reshape(x.shape)
    check(kernels, x, lambda g, rows: g.rope(rows, g.rope_angles(Weight.constant(frequencies), 1.1)), expected)


def attention_of(x, widths, dim, window):
    q, k, v = (part.reshape(len(x), -1, dim) for part in np.split(x, np.cumsum(widths)[:2], axis=1))
    k, v = (part.astype(np.float16).astype(float).repeat(widths[0] // widths[1], 1) for part in (k, v))
    age = np.arange(len(x))[:, None] - np.arange(len(x))
    scores = np.where((age >= 0) & (age < (window or len(x))), np.einsum("qhd,khd->hqk", q, k) * 0.3, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(len(x), -1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "page_tokens"),
    [(9, 3, 64, 0, 16), (2, 2, 10, 0, 5), (7, 1, 24, 100, 32), (2, 1, 80, 300, 16), (2, 2, 8, 1, 1)],
)
def test_attention(kernels, heads, kv_heads, dim, window, page_tokens, monkeypatch):
    length, widths = 530, (heads * dim, kv_heads * dim, kv_heads * dim)
    if kernels == "triton" and not ON_GPU:
        # The same crossings of splits and windows, at a length that the interpreter gets through.
        monkeypatch.setattr("baton.backends.torch.triton_ops._SPLIT_TOKENS", 64)
        length, window = 70, -(-window // 7)
    x = normal(length, sum(widths))
    expected = attention_of(x, widths, dim, window)

    def ops(g, rows):
        return g.attention(*rows.split(*widths), head_dim=dim, scale=0.3, window_tokens=window)

    check(kernels, x, ops, expected, page_tokens=page_tokens)


@pytest.mark.parametrize(("heads", "dim", "window"), [(4, 128, 0), *[(7, 128, 700), (2, 256, 0), (8, 64, 0)] * ON_GPU])
def test_attention_on_tensor_cores(kernels, heads, dim, window, monkeypatch):
    if kernels != "triton":
        pytest.skip("the other kernels have one attention for every dtype")
    length, widths = 1300 if ON_GPU else 134, (heads * dim, dim, dim)
    if not ON_GPU:
        monkeypatch.setattr("baton.backends.torch.triton_ops._SPLIT_TOKENS", 128)
    x = normal(length, sum(widths), scale=0.7)

    def ops(g, rows):
        # One 16-bit matrix makes it a 16-bit model.
        g.linear(g.embed(Weight.constant(x[:, :16])), stored_as("float16", normal(16, 16))[0])
        return g.attention(*rows.split(*widths), head_dim=dim, scale=0.3, window_tokens=window)

    whole = run(kernels, x, ops)
    # Queries and weights are rounded to fp16, whose steps are a thousandth apart.
    assert 1e-5 < np.abs(whole - attention_of(x, widths, dim, window)).max() < 2e-3
    for chunks in [[length - 4, 1, 3], *[[1], [5], [100]] * ON_GPU]:
        assert run(kernels, x, ops, chunks=chunks, company=ON_GPU).tobytes() == whole.tobytes(), chunks


def test_values_round_to_fp16_and_saturate(kernels):
    values = normal(64, 16) * np.logspace(-9, 6, 16, dtype=np.float32)
    x = np.hstack([np.zeros((64, 32), np.float32), values])
    out = run(kernels, x, lambda g, rows: g.attention(*rows.split(16, 16, 16), head_dim=16, scale=1, window_tokens=1))
    assert (out == values.clip(-65504, 65504).astype(np.float16)).all()


@pytest.mark.parametrize(("channels", "taps"), [(300, 4), (7, 2)])
def test_convolution(kernels, channels, taps):
    x, weight, bias = normal(30, channels), normal(taps, channels), normal(channels)
    padded = np.vstack([np.zeros((taps - 1, channels)), x])
    expected = silu(sum(padded[tap : tap + 30] * weight[tap] for tap in range(taps)) + bias)
    check(kernels, x, lambda g, rows: g.convolution(rows, Weight.constant(weight), Weight.constant(bias)), expected)


@pytest.mark.parametrize(("heads", "dim", "groups", "size"), [(4, 64, 2, 16), (3, 21, 1, 5)])
def test_scan(kernels, heads, dim, groups, size):
    widths = heads * dim, groups * size, groups * size, heads
    x, a, d, dt_bias = (
        normal(12 if kernels == "triton" else 50, sum(widths)),
        -np.exp(normal(heads)),
        normal(heads, seed=1),
        normal(heads, seed=2),
    )
    state, expected = np.zeros((heads, dim, size)), []
    for row in x.astype(float):
        inputs, b, c, dt = np.split(row, np.cumsum(widths)[:3])
        inputs, step = inputs.reshape(heads, dim), np.log1p(np.exp(dt + dt_bias)).clip(0.1, 1.5)[:, None, None]
        b, c = (part.reshape(groups, 1, size).repeat(heads // groups, 0) for part in (b, c))
        state = state * np.exp(step * a[:, None, None]) + step * inputs[:, :, None] * b
        expected.append(((state * c).sum(-1) + d[:, None] * inputs).ravel())

    def ops(g, rows):
        weights = {"a": Weight.constant(a), "d": Weight.constant(d), "dt_bias": Weight.constant(dt_bias)}
        return g.scan(*rows.split(*widths), **weights, state_size=size, dt_limits=(0.1, 1.5))

    check(kernels, x, ops, np.array(expected))


def rotated(values):
    """Blocks of 64 through the Hadamard transform, in fp32 and in the kernels' order."""
    blocks = np.pad(values, ((0, 0), (0, -values.shape[1] % 64)))
    for distance in (1, 2, 4, 8, 16, 32):
        pairs = blocks.reshape(len(values), -1, 2, distance)
        blocks = np.stack([pairs[:, :, 0] + pairs[:, :, 1], pairs[:, :, 0] - pairs[:, :, 1]], 2)
    return blocks.reshape(len(values), -1, 64)


def rounded(blocks, scales):
    return (np.rint(blocks * (1 / np.maximum(scales, 1e-30))).astype(float) * scales).reshape(len(blocks), -1)


def int8_product(x, matrix):
    inputs, weights, top = rotated(x), rotated(matrix), np.float32(127.49)
    largest = np.abs(np.concatenate([inputs, inputs[..., ::2] + inputs[..., 1::2]], -1)).max(-1, keepdims=True)
    smallest = ((np.abs(weights).max(-1, keepdims=True) / top).view(np.uint32) + 0xFFFF) >> 16
    tried = np.stack([(smallest + more) << 16 for more in range(4)]).view(np.float32)
    steps = weights * (1 / np.maximum(tried, 1e-30))
    best = np.rint((steps - np.rint(steps)) ** 2 * 65536).sum(-1, keepdims=True).argmin(0, keepdims=True)
    return rounded(inputs, largest / top) @ rounded(weights, np.take_along_axis(tried, best, 0)[0]).T / 64


@pytest.fixture
def native(kernels):
    if kernels in ("torch", "triton"):
        pytest.skip("int8 is for the native kernels")
    return kernels


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gated"), [(2, 1, 2, False), (23, 131, 76, True), (150, 640, 40, False)]
)
def test_int8(native, rows, inputs, outputs, gated):
    x, matrix = (
        normal(rows, inputs) * np.logspace(-1, 0, rows, dtype=np.float32)[:, None],
        normal(outputs, inputs, seed=1),
    )
    matrix *= np.logspace(-2, -1, inputs, dtype=np.float32)
    x[-1], matrix[-1] = 0, 0
    y = int8_product(x, matrix)
    assert np.linalg.norm(y - x @ matrix.T) <= 0.01 * np.linalg.norm(y)
    expected = silu(y[:, : outputs // 2]) * y[:, outputs // 2 :] if gated else y
    settings = {"gated": gated, "activation": "silu" if gated else "none"}
    check(native, x, lambda g, rows: g.linear(rows, Weight.constant(matrix), **settings), expected, quantization="int8")


def test_int8_does_not_saturate_on_its_largest_products(native):
    """A lone value at an even place becomes equal neighbours of the largest size, on both sides."""
    x = np.vstack([np.eye(64, dtype=np.float32), -np.eye(64, dtype=np.float32)])
    out = run(native, x, lambda g, rows: g.linear(rows, Weight.constant(x)), quantization="int8")
    np.testing.assert_allclose(out, int8_product(x, x), atol=1e-5)


def test_an_int8_head_serves_as_the_embedding(native):
    table = normal(40, 100)

    def ops(g, rows):
        tied = Weight.constant(table)
        g.linear(rows, tied)
        return g.embed(tied)

    assert 0 < np.abs(run(native, np.zeros_like(table), ops, quantization="int8") - table).max() < 0.03


def test_int8_passes_on_what_is_not_finite_and_harms_nothing_else(native):
    x, matrix = normal(4, 100), normal(20, 100)
    x[0, 70], x[2, 5], matrix[3, 9], matrix[4, 99] = np.inf, np.nan, np.nan, -np.inf
    out = run(native, x, lambda g, rows: g.linear(rows, Weight.constant(matrix)), quantization="int8")
    assert np.isfinite(out).sum(1).tolist() == [0, 18, 0, 18]
