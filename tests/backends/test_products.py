"""A matrix times rows, with what it applies on the way out."""

import itertools

import numpy as np
import pytest

from baton.backends.floats import NUMPY_TYPES
from baton.backends.weight import Weight
from support.executors import ALL_KERNELS
from support.kernels import LIMIT, activated, check, factors, gated_by, normal, run

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)


@pytest.mark.parametrize("dtype", NUMPY_TYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (23, 37, 75), (230, 900, 64)])
def test_linear(kernels, dtype, rows, inputs, outputs):
    x, bias = normal(rows, inputs), normal(outputs)
    weight, rounded, matrix = factors(kernels, dtype, x, normal(outputs, inputs, seed=1, scale=inputs**-0.5))
    expected = rounded @ matrix.T + bias
    check(kernels, x, lambda g, rows: g.linear(rows, weight, Weight.constant(bias)), expected)


@pytest.mark.parametrize("copy_engine", [False, True])
def test_linear_with_either_way_to_load_a_tile(kernels, monkeypatch, copy_engine):
    if kernels != "triton":
        pytest.skip("the other kernels have one")
    monkeypatch.setattr("baton.backends.torch.tiling.Chip.has_copy_engine", copy_engine)
    test_linear(kernels, "float16", 23, 100, 150)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        *itertools.product(["silu", "gelu_tanh"], [False, True]),
        *itertools.product(["relu2", "sigmoid", "soft_cap"], [False]),
        ("clamped_swiglu", True),
    ],
)
def test_activation_gate_and_residual(kernels, activation, gated):
    x, matrix, bias = normal(21, 45), normal(45 * (1 + gated), 45, seed=1, scale=0.5), normal(45 * (1 + gated))
    bias[:2] = 200, -200
    expected = 2 * x + 0.25 * (gated_by if gated else activated)(activation, x.astype(float) @ matrix.T + bias)

    def ops(g, rows):
        weights, stream = (Weight.constant(matrix), Weight.constant(bias)), g.embed(Weight.constant(x), scale=2)
        return g.linear(rows, *weights, activation=activation, limit=LIMIT, gated=gated, scale=0.25, add_to=stream)

    check(kernels, x, ops, expected)


def test_a_soft_cap_keeps_small_logits_apart(kernels):
    x, one = (normal(16, 1) * np.logspace(-3, 3, 16)[:, None]).astype(np.float32), Weight.constant(np.ones((1, 1)))
    out = run(kernels, x, lambda g, rows: g.linear(rows, one, activation="soft_cap", limit=30))
    np.testing.assert_allclose(out, 30 * np.tanh(x.astype(float) / 30), rtol=1e-5, atol=1e-5)
