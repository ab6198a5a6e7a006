"""The ops that carry state from token to token in a slot."""

import numpy as np
import pytest

from baton.backends.weight import Weight
from support.executors import ALL_KERNELS
from support.kernels import (
    activated,
    assert_same,
    check,
    is_interpreted,
    normal,
    run,
    sigmoid,
)

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)


def check_recurrence(kernels, x, ops, expected):
    """Drafts get their results and leave no trace, from an empty state, in place and on the way into another slot."""
    whole = check(kernels, x, ops, expected)
    cuts = [{"chunks": [1, 2, 5], "drafts": 2}]
    if not is_interpreted(kernels):
        cuts += [{"chunks": [1], "drafts": 1, "company": 2}, {"chunks": [7], "drafts": 9, "threads": 3}]
    for cut in cuts:
        assert_same(kernels, run(kernels, x, ops, **cut), whole, cut)


@pytest.mark.parametrize(("channels", "taps", "activation"), [(300, 4, "silu"), (7, 2, "silu"), (37, 3, "none")])
def test_convolution(kernels, channels, taps, activation):
    x, weight = normal(14 if is_interpreted(kernels) else 30, channels), normal(taps, channels)
    bias, padded = normal(channels) * (activation == "silu"), np.vstack([np.zeros((taps - 1, channels)), x])
    expected = activated(activation, sum(padded[tap : tap + len(x)] * weight[tap] for tap in range(taps)) + bias)

    def ops(g, rows):
        return g.convolution(rows, Weight.constant(weight), Weight.constant(bias) if bias.any() else None, activation)

    check_recurrence(kernels, x, ops, expected)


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

    check_recurrence(kernels, x, ops, np.array(expected))


@pytest.mark.parametrize(("heads", "dim", "key_heads", "key_dim"), [(4, 21, 2, 5), (1, 128, 1, 128), (1, 70, 1, 24)])
def test_delta_rule(kernels, heads, dim, key_heads, key_dim):
    widths = key_heads * key_dim, key_heads * key_dim, heads * dim, heads, heads
    x, a, dt_bias = (
        normal(12 if is_interpreted(kernels) else 50, sum(widths)),
        -np.exp(normal(heads) - 2),
        normal(heads, seed=1),
    )
    # Queries and keys of no length, and gates at both of their ends.
    x[3, : 2 * widths[0]], x[1, -2 * heads :], x[5, -2 * heads :] = 0, 200, -200
    state, expected = np.zeros((heads, key_dim, dim)), []
    for row in x.astype(float):
        q, k, v, dt, beta = np.split(row, np.cumsum(widths)[:-1])
        q, k = (part.reshape(key_heads, 1, key_dim).repeat(heads // key_heads, 0) for part in (q, k))
        q, k = (part / np.sqrt((part**2).sum(-1, keepdims=True) + 1e-6) for part in (q, k))
        state *= np.exp(a * np.logaddexp(0, dt + dt_bias))[:, None, None]
        state += k.transpose(0, 2, 1) * (v.reshape(heads, 1, dim) - k @ state) * sigmoid(beta)[:, None, None]
        expected.append((q @ state).ravel() / np.sqrt(key_dim))

    def ops(g, rows):
        weights = {"a": Weight.constant(a), "dt_bias": Weight.constant(dt_bias)}
        return g.delta_rule(*rows.split(*widths), **weights, key_dim=key_dim)

    check_recurrence(kernels, x, ops, np.array(expected))
