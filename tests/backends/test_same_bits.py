"""Every processor with a fused multiply-add gives the same bits."""

import numpy as np
import pytest
import xxhash
from random_quantized import LAYOUTS, random_weight

from baton.backends.builder import ScaleGrowth
from baton.backends.cpu import _native
from baton.backends.executor import Pick
from baton.backends.weight import Weight
from support.kernels import run, stored_as

pytestmark = pytest.mark.parametrize("kernels", [one for one in _native.instruction_sets() if one != "baseline"])
WIDTH = 168


def uniform(*shape, scale=1.0):
    """Normal numbers would go through the C library's exp and log."""
    return np.random.default_rng(shape).uniform(-scale, scale, shape).astype(np.float32)


def constant(*shape, scale=1.0, offset=0):
    return Weight.constant(uniform(*shape, scale=scale) + offset)


def every_op(g, x, dtype):
    def matrix(*shape):
        return stored_as(dtype, uniform(*shape, scale=0.2))[0]

    def parts(*widths, **settings):
        normed = g.norm(x, constant(WIDTH, offset=1), 1e-5, centered=len(widths) % 2 == 0)
        return g.linear(normed, matrix(sum(widths), WIDTH), constant(sum(widths)), **settings).split(*widths)

    def add(rows):
        g.linear(rows, matrix(WIDTH, rows.width), add_to=x)

    q, k, v = parts(144, 72, 72)
    for heads in q, k:
        g.rope(heads, g.rope_angles(constant(20, scale=3), 1.1), 72)
    add(g.attention(q, k, v, head_dim=72, scale=0.1, sinks=constant(2), growth=ScaleGrowth(0.1, 50)))
    add(g.attention(*parts(20, 20, 20), head_dim=10, scale=0.3, window_tokens=37))
    add(g.latent_attention(*parts(128, 12, 64, 6), scale=0.1))
    add(g.convolution(*parts(50), constant(4, 50), constant(50)))
    decay = {"a": constant(2, offset=-1.1), "dt_bias": constant(2)}
    add(g.scan(*parts(42, 9, 9, 2), **decay, d=constant(2), state_size=9, dt_limits=(0, 0.3)))
    add(g.delta_rule(*parts(40, 40, 42, 2, 2), **decay, key_dim=40))
    for scoring, activation in ("softmax", "silu"), ("sigmoid", "gelu_tanh"):
        routes = g.route(*parts(40, activation="soft_cap", limit=3), 3, scoring=scoring)
        mixed = g.bundled_linear(x, matrix(40, 12, WIDTH), choices=routes.choices, activation=activation, gated=True)
        add(g.elementwise(g.weighted_sum(mixed, routes.weights), activation="sigmoid"))
    return x


def digest(values):
    assert np.isfinite(values).all()
    return xxhash.xxh32_hexdigest(np.ascontiguousarray(values))


# The digests tie together processors that no one machine has. A change to the arithmetic changes them.
@pytest.mark.parametrize(
    ("dtype", "quantization", "page_type", "expected"),
    [
        ("float32", None, "float32", "73c37c49"),
        ("float16", None, "float16", "5fb4564f"),
        ("bfloat16", None, "int16", "360cca80"),
        ("bfloat16", "int8", "int8", "eefedb44"),
        ("bfloat16", "int4", "int16", "cdb9b691"),
    ],
)
def test_every_op(kernels, dtype, quantization, page_type, expected):
    settings = {"quantization": quantization, "page_type": page_type, "same_bits": True}
    assert digest(run(kernels, uniform(280, WIDTH), lambda g, x: every_op(g, x, dtype), **settings)) == expected


def test_quantized_files(kernels):
    def ops(g, x):
        out = g.elementwise(x.split(70)[0])
        for layout in LAYOUTS:
            g.linear(x, random_weight(layout, 70, 530), add_to=out)
        return out

    assert digest(run(kernels, uniform(9, 530), ops)) == "521db30e"


def test_sampling(kernels):
    settings = [(0, 1), (0, 0.9), (50, 1)]
    picks = [Pick(-1, 0.8, *one, draw / 20, 3, 1e-4) for one in settings for draw in range(20)]
    picked = _native.Machine(kernels, 1).pick(uniform(len(picks), 5003, scale=6), 5000, picks)
    assert digest([[token, logprob, *np.ravel(top)] for token, logprob, top, _ in picked]) == "5e8f7bc3"
