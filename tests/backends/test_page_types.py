"""The native kernels' other types of keys and values. test_attention.py has fp16, which every backend runs."""

import functools

import numpy as np
import pytest

from baton.backends.builder import ScaleGrowth
from baton.backends.cpu.backend import instruction_sets
from baton.backends.weight import Weight
from support.attention import attended, heads_of, latent_attended
from support.kernels import normal, run, run_in_every_cut

pytestmark = pytest.mark.parametrize("kernels", instruction_sets())
# The worst error against exact attention, for values of about 1: a few of the steps that they are rounded to.
WORST = {"float32": 2e-5, "int16": 1e-3, "int8": 0.05}
LENGTH, GROWTH = 300, ScaleGrowth(0.1, 7)


def with_heads(heads, kv_heads, dim, window=0):
    widths, sinks = (heads * dim, kv_heads * dim, kv_heads * dim), normal(heads)
    x = normal(LENGTH, sum(widths))
    x[:, : widths[0]] *= 4 / dim**0.5

    def ops(g, rows):
        settings = {"window_tokens": window, "sinks": Weight.constant(sinks), "growth": GROWTH}
        return g.attention(*rows.split(*widths), head_dim=dim, scale=0.3, **settings)

    return x, ops, attended(*heads_of(x, widths, dim), window, sinks, GROWTH, np.float32)


def with_a_latent(heads, latent, rope):
    widths = heads * latent, heads * rope, latent, rope
    x = normal(LENGTH, sum(widths))
    x[:, : sum(widths[:2])] *= 4 / latent**0.5
    expected = latent_attended(x, widths, stored=np.float32)
    return x, lambda g, rows: g.latent_attention(*rows.split(*widths), scale=0.3), expected


@functools.cache
def case(make, shape):
    return make(*shape)


@pytest.mark.parametrize("page_type", WORST)
@pytest.mark.parametrize(
    ("make", "shape", "page_tokens"),
    [
        (with_heads, (6, 2, 64), 16),
        (with_heads, (2, 2, 11), 5),
        (with_heads, (2, 1, 80, 41), 32),
        (with_heads, (1, 1, 8, 1), 1),
        (with_a_latent, (3, 21, 6), 5),
        (with_a_latent, (1, 128, 64), 16),
    ],
)
def test_close_to_exact_attention_and_the_same_in_any_step_or_page(kernels, page_type, make, shape, page_tokens):
    x, ops, expected = case(make, shape)
    out = run_in_every_cut(kernels, x, ops, page_type=page_type, page_tokens=page_tokens)
    assert np.abs(out - expected).max() < WORST[page_type]
    assert run(kernels, x, ops, page_type=page_type, page_tokens=7).tobytes() == out.tobytes()


def one_head(g, rows):
    return g.attention(*rows.split(64, 64, 64), head_dim=64, scale=0.3)


@pytest.mark.parametrize("page_type", ["int16", "int8"])
@pytest.mark.parametrize("channels", [1, 4, 64])
@pytest.mark.parametrize("size", [0, 1e-12, 1 - 2**-11, -3e6])
def test_the_largest_sums_do_not_overflow(kernels, page_type, channels, size):
    """Queries, keys and values all point one way, and every token has the same weight."""
    x = np.tile((np.arange(64) < channels).astype(np.float32), (LENGTH, 3))
    x[:, 128:] *= size
    np.testing.assert_allclose(run(kernels, x, one_head, page_type=page_type), x[:, 128:], atol=abs(size) / 100)
    # If its score wrapped around, the first token would not get all the weight.
    x[1:, 64:], x[:, :64] = 0, 100 * x[:, :64]
    np.testing.assert_allclose(run(kernels, x, one_head, page_type=page_type)[-1], x[0, 128:], atol=abs(size) / 100)


def test_one_large_channel_leaves_the_others_of_an_8_bit_key_their_bits(kernels):
    x = normal(LENGTH, 192)
    x[:, :64] /= 2
    x[:, 64] += 60
    errors = run(kernels, x, one_head, page_type="int8") - attended(*heads_of(x, (64, 64, 64), 64), stored=np.float32)
    assert np.abs(errors).mean() < 0.008


@pytest.mark.parametrize("page_type", ["int16", "int8"])
@pytest.mark.parametrize("column", [0, 64, 128])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_passed_on(kernels, page_type, column, value):
    x = normal(20, 192)
    x[-1, column + 3] = value
    assert np.isnan(run(kernels, x, one_head, page_type=page_type)[-1]).all()
