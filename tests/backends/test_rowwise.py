"""The ops that need only their own row."""

import numpy as np
import pytest

from baton.backends.floats import NUMPY_TYPES
from baton.backends.weight import Weight
from support.executors import ALL_KERNELS
from support.kernels import (
    activated,
    check,
    normal,
    rotated,
    run,
    silu,
    stored_as,
)

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)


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


@pytest.mark.parametrize(
    ("activation", "width", "with_factor", "with_weight", "accumulate"),
    [
        ("none", 1, False, False, False),
        ("sigmoid", 1100, True, False, False),
        ("silu", 37, True, True, True),
        ("gelu_tanh", 64, False, True, False),
        ("relu2", 37, False, False, True),
    ],
)
def test_elementwise(kernels, activation, width, with_factor, with_weight, accumulate):
    x, weight = normal(12, 3 * width), normal(width)
    x[:2, 0] = 200, -200
    values, factor, stream = np.split(x.astype(float), 3, 1)
    expected = 0.5 * activated(activation, values) * (factor if with_factor else 1) * (weight if with_weight else 1)

    def ops(g, rows):
        values, factor, stream = rows.split(width, width, width)
        return g.elementwise(
            values,
            factor if with_factor else None,
            weight=Weight.constant(weight) if with_weight else None,
            activation=activation,
            scale=0.5,
            add_to=g.elementwise(stream) if accumulate else None,
        )

    check(kernels, x, ops, expected + stream * accumulate)


@pytest.mark.parametrize(
    ("half", "dim"), [(5, 10), (32, 64), pytest.param(3, 23, id="partial"), pytest.param(32, 256, id="partial-wide")]
)
def test_rope(kernels, half, dim):
    x, frequencies = normal(40, 3 * dim), np.logspace(0, -3, half, dtype=np.float32)

    def ops(g, rows):
        return g.rope(rows, g.rope_angles(Weight.constant(frequencies), 1.1), dim)

    check(kernels, x, ops, rotated(x, frequencies, dim, 1.1))
