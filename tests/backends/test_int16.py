"""What the native kernels' products of 16-bit weights keep of the exact ones."""

import numpy as np
import pytest

from baton.backends.cpu.backend import instruction_sets
from support.kernels import normal, run, stored_as

pytestmark = [
    pytest.mark.parametrize("kernels", instruction_sets()),
    pytest.mark.parametrize("dtype", ["bfloat16", "float16"]),
]


def product(kernels, dtype, x, matrix):
    """As computed, and exact."""
    weight, matrix = stored_as(dtype, matrix)
    return run(kernels, x, lambda g, rows: g.linear(rows, weight)), x.astype(float) @ matrix.T


@pytest.mark.parametrize(("outlier", "bound"), [(1, 2e-4), (100, 1e-3)])
def test_it_is_closer_than_inputs_in_bf16_would_be(kernels, dtype, outlier, bound):
    """Those are 1.7e-3 off. The outlier is the worst kind, which the weights make little of."""
    x, matrix = normal(30, 1000), normal(50, 1000)
    x[:, 7], matrix[:, 7] = outlier, matrix[:, 7] / outlier
    x *= np.logspace(-9, 9, 30, dtype=np.float32)[:, None]
    out, exact = product(kernels, dtype, x, matrix)
    assert (np.linalg.norm(out - exact, axis=1) < bound * np.linalg.norm(exact, axis=1)).all()


def test_the_largest_sums_do_not_overflow(kernels, dtype):
    """Rows that lie along the weights, at every length within an octave, from one value alone to all alike."""
    shapes = [np.arange(128) < count for count in (1, 2, 3, 4, 5, 64, 127, 128)] + [normal(128)]
    matrix = np.vstack([np.outer(np.linspace(1, 2, 129), shape) for shape in shapes]).astype(np.float32)
    out, exact = product(kernels, dtype, np.vstack([shapes, -1.0 * np.array(shapes)]).astype(np.float32), matrix)
    np.testing.assert_allclose(out, exact, atol=0.01, rtol=2e-4)


def test_what_is_not_finite_is_passed_on_and_harms_nothing_else(kernels, dtype):
    x, matrix = normal(5, 200), normal(20, 200)
    x[0, 170], x[2, 5], x[4], matrix[3, 9], matrix[4, 199] = np.inf, np.nan, 0, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        out, _ = product(kernels, dtype, x, matrix)
    assert np.isfinite(out).sum(1).tolist() == [0, 18, 0, 18, 18]


def test_a_head_serves_as_the_embedding(kernels, dtype):
    tied, table = stored_as(dtype, normal(40, 200))

    def ops(g, rows):
        embedded = g.embed(tied)
        g.linear(rows, tied)
        return embedded

    np.testing.assert_allclose(run(kernels, np.zeros_like(table), ops), table, atol=4e-4, rtol=0)
