"""Attention over pages: with heads of keys and values, or with one latent."""

from functools import partial

import numpy as np
import pytest

from baton.backends.builder import ScaleGrowth
from baton.backends.weight import Weight
from support import ON_GPU
from support.attention import attended, heads_of, latent_attended
from support.executors import ALL_KERNELS
from support.kernels import check, is_interpreted, normal, run, stored_as

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)
GROWTH = ScaleGrowth(0.4, 7)


@pytest.fixture
def length(kernels, monkeypatch):
    """It crosses the borders of splits. The interpreter has short splits, and a length that it gets through."""
    if not is_interpreted(kernels):
        return 530
    monkeypatch.setattr("baton.backends.torch.launches.attention._SPLIT_TOKENS", 64)
    return 70


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "page_tokens"),
    [(9, 3, 64, 0, 16), (2, 2, 10, 0, 5), (7, 1, 24, 100, 32), (2, 1, 80, 300, 16), (2, 2, 8, 1, 1)],
)
def test_attention(kernels, length, heads, kv_heads, dim, window, page_tokens):
    widths, window = (heads * dim, kv_heads * dim, kv_heads * dim), -(-window * length // 530)
    x = normal(length, sum(widths))

    def ops(g, rows):
        return g.attention(*rows.split(*widths), head_dim=dim, scale=0.3, window_tokens=window)

    check(kernels, x, ops, attended(*heads_of(x, widths, dim), window), page_tokens=page_tokens)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(3, 1, 12, 0), (4, 2, 64, 9)])
def test_sinks_and_a_scale_that_grows(kernels, length, heads, kv_heads, dim, window):
    widths, sinks = (heads * dim, kv_heads * dim, kv_heads * dim), normal(heads) + 3
    x, sinks[:2] = normal(20 if window else length, sum(widths), scale=0.7), (200, -200)

    def ops(g, rows):
        settings = {"window_tokens": window, "sinks": Weight.constant(sinks), "growth": GROWTH}
        return g.attention(*rows.split(*widths), head_dim=dim, scale=0.3, **settings)

    check(kernels, x, ops, attended(*heads_of(x, widths, dim), window, sinks, GROWTH))


@pytest.mark.parametrize(("dim", "window"), [(20, 11), (512, 0)])
def test_a_layer_reads_what_an_earlier_one_stored(kernels, dim, window):
    """The keys serve as the values too, and a layer with another width of head stores its own in between."""
    widths = 2 * dim, dim, 2 * dim
    x = normal(14 if is_interpreted(kernels) else 70, sum(widths), scale=2 * dim**-0.25)
    _, k, q = heads_of(x, widths, dim)

    def ops(g, rows):
        (first, k, q), settings = rows.split(*widths), {"scale": 0.3, "window_tokens": window}
        g.attention(first, k, k, head_dim=dim, **settings)
        g.attention(*rows.split(6, 6, 6), head_dim=6, **settings)
        return g.attention(q, k, k, head_dim=dim, **settings)

    check(kernels, x, ops, attended(q, k, k, window))


@pytest.mark.parametrize(
    ("heads", "latent", "rope", "page_tokens", "growth"),
    [(3, 21, 6, 5, GROWTH), (1, 512, 64, 7, ScaleGrowth()), (20, 16, 16, 16, ScaleGrowth())],
)
def test_latent_attention(kernels, length, heads, latent, rope, page_tokens, growth):
    widths = heads * latent, heads * rope, latent, rope
    x = normal(length if heads < 20 else length // 10, sum(widths), scale=2 * latent**-0.25)

    def ops(g, rows):
        return g.latent_attention(*rows.split(*widths), scale=0.3, growth=growth)

    check(kernels, x, ops, latent_attended(x, widths, growth), page_tokens=page_tokens)


@pytest.mark.parametrize("form", ["side by side", "apart", "queries alone", "latent", "keys as values"])
def test_a_rotation_is_the_same_right_before_attention(kernels, form):
    """There, the Triton kernels make it on the way into the pages."""

    def ops(g, rows, directly):
        angles = g.rope_angles(Weight.constant(np.array([1, 0.1], np.float32)))
        (q, k, v, absorbed), both = rows.split(20, 10, 10, 20), rows.split(30)
        if form == "queries alone":
            g.attention(q, k, v, head_dim=10, scale=1)
        for heads in {"side by side": both, "keys as values": both, "queries alone": [q]}.get(form, [q, k]):
            g.rope(heads, angles, 10)
        if not directly:
            g.elementwise(v)
        if form == "latent":
            return g.latent_attention(absorbed, q, v, k, scale=1)
        return g.attention(q, k, k if form == "keys as values" else v, head_dim=10, scale=1)

    fused, apart = (run(kernels, normal(5, 60), partial(ops, directly=directly)) for directly in (True, False))
    assert fused.tobytes() == apart.tobytes()


@pytest.mark.parametrize(
    ("heads", "dim", "window"), [(4, 128, 0), *[(7, 128, 700), (2, 256, 0), (8, 64, 0), (8, 512, 0)] * ON_GPU]
)
def test_attention_on_tensor_cores(kernels, heads, dim, window, monkeypatch):
    if kernels != "triton":
        pytest.skip("the other kernels have one attention for every dtype")
    length, widths = 1300 if ON_GPU else 134, (heads * dim, dim, dim)
    if not ON_GPU:
        monkeypatch.setattr("baton.backends.torch.launches.attention._SPLIT_TOKENS", 128)
    x = normal(length, sum(widths), scale=0.7)

    def ops(g, rows):
        # One 16-bit matrix makes it a 16-bit model.
        g.linear(g.embed(Weight.constant(x[:, :16])), stored_as("float16", normal(16, 16))[0])
        return g.attention(*rows.split(*widths), head_dim=dim, scale=0.3, window_tokens=window)

    whole = run(kernels, x, ops)
    # Queries and weights are rounded to fp16, whose steps are a thousandth apart.
    assert 1e-5 < np.abs(whole - attended(*heads_of(x, widths, dim), window)).max() < 2e-3
    for chunks in [[length - 4, 1, 3], *[[1], [5], [100]] * ON_GPU]:
        assert run(kernels, x, ops, chunks=chunks, company=ON_GPU).tobytes() == whole.tobytes(), chunks


@pytest.mark.parametrize("heads", [20, *[128] * ON_GPU])
def test_latent_attention_on_tensor_cores(kernels, heads):
    if kernels != "triton":
        pytest.skip("the other kernels have one attention for every dtype")
    length, widths = 600 if ON_GPU else 3, (heads * 512, heads * 64, 512, 64)
    x = normal(length, sum(widths), scale=0.4)

    def ops(g, rows):
        g.linear(g.embed(Weight.constant(x[:, :16])), stored_as("float16", normal(16, 16))[0])
        return g.latent_attention(*rows.split(*widths), scale=0.3)

    whole = run(kernels, x, ops)
    assert 1e-5 < np.abs(whole - latent_attended(x, widths)).max() < 2e-3
    for chunks in [[length - 1, 1], *[[1], [100]] * ON_GPU]:
        assert run(kernels, x, ops, chunks=chunks, company=ON_GPU).tobytes() == whole.tobytes(), chunks


def test_values_round_to_fp16_and_saturate(kernels):
    values = normal(64, 16) * np.logspace(-9, 6, 16, dtype=np.float32)
    x = np.hstack([np.zeros((64, 32), np.float32), values])
    out = run(kernels, x, lambda g, rows: g.attention(*rows.split(16, 16, 16), head_dim=16, scale=1, window_tokens=1))
    assert (out == values.clip(-65504, 65504).astype(np.float16)).all()
