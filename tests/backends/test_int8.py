"""The native kernels' products in 8 bits, against the same roundings in numpy."""

import numpy as np
import pytest

from baton.backends.cpu.backend import instruction_sets
from baton.backends.weight import Weight
from support.kernels import check, gated_by, normal, run, silu

pytestmark = pytest.mark.parametrize("kernels", instruction_sets())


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


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gated"), [(2, 1, 2, False), (23, 131, 76, True), (150, 640, 40, False)]
)
def test_int8(kernels, rows, inputs, outputs, gated):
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
    check(
        kernels, x, lambda g, rows: g.linear(rows, Weight.constant(matrix), **settings), expected, quantization="int8"
    )


@pytest.mark.parametrize(
    ("count", "used", "inputs", "outputs", "gated", "shared_input"),
    [(3, 2, 131, 76, True, True), (32, 8, 70, 37, False, False), (5, 0, 64, 33, False, False)],
)
def test_an_int8_bundle(kernels, count, used, inputs, outputs, gated, shared_input):
    """With none used, each part takes its own matrix."""
    rows, parts = 40, used or count
    x, matrices = normal(rows, 1 if shared_input else parts, inputs), normal(count, outputs, inputs, scale=0.1)
    choices = normal(rows, count).argsort(1)[:, :used] if used else np.tile(np.arange(count), (rows, 1))
    each = np.broadcast_to(x, (rows, parts, inputs)).reshape(-1, inputs)
    y = np.stack([int8_product(each, matrix) for matrix in matrices])[choices.ravel(), np.arange(len(each))]
    expected = (gated_by("silu", y) if gated else y).reshape(rows, -1)

    def ops(g, rows):
        values, chosen = rows.split(x[0].size, parts)
        settings = {"choices": chosen if used else None, "gated": gated, "activation": "silu" if gated else "none"}
        return g.bundled_linear(values, Weight.constant(matrices), **settings)

    check(kernels, np.hstack([x.reshape(rows, -1), choices], dtype=np.float32), ops, expected, quantization="int8")


def test_int8_does_not_saturate_on_its_largest_products(kernels):
    """A lone value at an even place becomes equal neighbours of the largest size, on both sides."""
    x = np.vstack([np.eye(64, dtype=np.float32), -np.eye(64, dtype=np.float32)])
    out = run(kernels, x, lambda g, rows: g.linear(rows, Weight.constant(x)), quantization="int8")
    np.testing.assert_allclose(out, int8_product(x, x), atol=1e-5)


def test_an_int8_head_serves_as_the_embedding(kernels):
    table = normal(40, 100)

    def ops(g, rows):
        tied = Weight.constant(table)
        g.linear(rows, tied)
        return g.embed(tied)

    assert 0 < np.abs(run(kernels, np.zeros_like(table), ops, quantization="int8") - table).max() < 0.03


def test_int8_passes_on_what_is_not_finite_and_harms_nothing_else(kernels):
    x, matrix = normal(4, 100), normal(20, 100)
    x[0, 70], x[2, 5], matrix[3, 9], matrix[4, 99] = np.inf, np.nan, np.nan, -np.inf
    out = run(kernels, x, lambda g, rows: g.linear(rows, Weight.constant(matrix)), quantization="int8")
    assert np.isfinite(out).sum(1).tolist() == [0, 18, 0, 18]
