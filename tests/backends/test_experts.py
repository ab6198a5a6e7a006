"""Choosing experts, the products with the chosen ones, and their sum."""

import numpy as np
import pytest

from baton.backends.graph import Rows
from baton.backends.weight import Weight
from support.executors import ALL_KERNELS
from support.kernels import (
    LIMIT,
    activated,
    assert_same,
    check,
    factors,
    gated_by,
    is_interpreted,
    normal,
    run,
    sigmoid,
)

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)
SOFTMAX = {"scoring": "softmax", "normalized": False}
GROUPED = {"scoring": "sigmoid", "groups": 4, "kept_groups": 2}


def routed(
    logits,
    top_k,
    scoring="softmax",
    bias=0,
    expert_scales=None,
    groups=1,
    kept_groups=1,
    normalized=True,
    epsilon=1e-20,
):
    logits = logits.astype(float)
    scores = sigmoid(logits) if scoring == "sigmoid" else np.exp(logits - logits.max(1, keepdims=True))
    scores /= scores.sum(1, keepdims=True) if scoring == "softmax" else 1
    keys = (scores + bias).reshape(len(logits), groups, -1)
    ranks = np.argsort(-np.sort(keys)[..., -2:].sum(-1), kind="stable").argsort()
    keys = np.where(ranks[..., None] < kept_groups, keys, -np.inf).reshape(logits.shape)
    choices = np.argsort(-keys, kind="stable")[:, :top_k]
    weights = np.take_along_axis(scores, choices, 1)
    weights /= weights.sum(1, keepdims=True) + epsilon if normalized else 1
    return np.hstack([choices, weights * (1 if expert_scales is None else expert_scales[choices])])


def route(top_k, **settings):
    def ops(g, rows):
        given = {name: Weight.constant(one) if isinstance(one, np.ndarray) else one for name, one in settings.items()}
        return Rows(g.route(rows, top_k, **given).choices.buffer, 0, 2 * top_k)

    return ops


@pytest.mark.parametrize(
    ("count", "top_k", "settings"),
    [
        (3, 3, {}),
        (3, 1, SOFTMAX),
        (32, 8, {"expert_scales": normal(32)}),
        (384, 8, {"scoring": "sigmoid", "bias": normal(384, scale=0.1), "epsilon": 0.5}),
        # All of its keys are negative, so an expert of a dropped group cannot be put last by a key of 0.
        (20, 7, {**GROUPED, "bias": normal(20, scale=0.2) - 3}),
        (15, 2, {"groups": 5, "kept_groups": 1, **SOFTMAX}),
    ],
)
def test_route(kernels, count, top_k, settings):
    logits = normal(12 if is_interpreted(kernels) else 60, count, scale=1.5)
    check(kernels, logits, route(top_k, **settings), routed(logits, top_k, **settings))


@pytest.mark.parametrize(("count", "settings"), [(37, SOFTMAX), (12, GROUPED), (384, {**GROUPED, "groups": 8})])
def test_ties_go_to_the_lower_index(kernels, count, settings):
    logits = np.random.default_rng(0).integers(0, 3, (12 if is_interpreted(kernels) else 60, count)).astype(np.float32)
    logits[0], logits[1] = 0, np.arange(count) >= count - 2
    whole = check(kernels, logits, route(4, **settings), routed(logits, 4, **settings))
    assert whole[0, :4].tolist() == [0, 1, 2, 3] and whole[1, :3].tolist() == [count - 2, count - 1, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("count", "top_k", "settings"), [(3, 3, {}), (37, 8, SOFTMAX), (12, 6, GROUPED)])
def test_logits_that_are_not_finite_choose_experts_and_harm_no_other_row(kernels, count, top_k, settings):
    logits = normal(14, count)
    clean = run(kernels, logits, route(top_k, **settings))
    logits[1], logits[3], logits[5] = np.nan, np.inf, -np.inf
    logits[7, 1], logits[9, -1], logits[11, 1:], logits[13, :3] = np.nan, np.inf, -np.inf, (np.inf, np.nan, -np.inf)
    out = run(kernels, logits, route(top_k, **settings))
    assert all(len(set(row) & set(range(count))) == top_k for row in out[:, :top_k].tolist())
    assert out[::2].tobytes() == clean[::2].tobytes()
    assert (run(kernels, logits, route(top_k, **settings), chunks=[5])[:, :top_k] == out[:, :top_k]).all()


def bundled(x, matrices, biases, choices):
    """`x` is [row][part][input], with one part or all."""
    return (matrices[choices].astype(float) @ x[..., None])[..., 0] + biases[choices]


def check_bundle(kernels, choices, count, inputs, outputs, dtype="float32", activation="none", shared_input=True):
    (rows, parts), gated = choices.shape, activation in ("silu", "clamped_swiglu")
    x, biases = normal(rows, 1 if shared_input else parts, inputs), normal(count, outputs)
    weight, rounded, matrices = factors(kernels, dtype, x, normal(count, outputs, inputs, seed=1, scale=inputs**-0.5))
    expected = (gated_by if gated else activated)(activation, bundled(rounded, matrices, biases, choices))

    def ops(g, rows):
        values, chosen = rows.split(x[0].size, parts)
        settings = {"activation": activation, "limit": LIMIT, "gated": gated}
        return g.bundled_linear(values, weight, Weight.constant(biases), choices=chosen, **settings)

    check(kernels, np.hstack([x.reshape(rows, -1), choices], dtype=np.float32), ops, expected.reshape(rows, -1))


@pytest.mark.parametrize(
    ("count", "used", "inputs", "outputs", "dtype", "activation", "shared_input"),
    [
        (1, 1, 1, 1, "float32", "none", True),
        (3, 2, 37, 150, "float16", "silu", True),
        (3, 3, 75, 37, "bfloat16", "relu2", False),
        (32, 2, 64, 64, "float16", "clamped_swiglu", False),
        (384, 2, 19, 7, "float32", "none", True),
    ],
)
def test_a_bundle(kernels, count, used, inputs, outputs, dtype, activation, shared_input):
    if is_interpreted(kernels):
        # Each step costs the interpreter a program for each expert.
        count = min(count, 17)
    choices = normal(12 if is_interpreted(kernels) else 90, count).argsort(1)[:, :used]
    check_bundle(kernels, choices, count, inputs, outputs, dtype, activation, shared_input)


@pytest.mark.parametrize("experts", [[0], [4, 2]], ids=str)
def test_all_rows_on_the_same_experts_and_none_on_the_rest(kernels, experts, monkeypatch):
    # So that the Triton kernels list them in several goes.
    monkeypatch.setattr("baton.backends.torch.launches.products._LISTED_ROWS", 32)
    check_bundle(kernels, np.tile(experts, (70 if is_interpreted(kernels) else 300, 1)), 5, 21, 18, activation="silu")


@pytest.mark.parametrize("shared_input", [False, True])
def test_without_choices_each_part_has_its_own_matrix(kernels, shared_input):
    x, matrices = normal(23, 1 if shared_input else 5, 37), normal(5, 21, 37, scale=0.2)
    expected = bundled(x, matrices, np.zeros((5, 1)), np.tile(np.arange(5), (23, 1))).reshape(23, -1)
    check(kernels, x.reshape(23, -1), lambda g, rows: g.bundled_linear(rows, Weight.constant(matrices)), expected)


@pytest.mark.parametrize(("parts", "width", "accumulate"), [(1, 1, False), (3, 37, True), (8, 1100, False)])
def test_weighted_sum(kernels, parts, width, accumulate):
    x = normal(12, width + parts + parts * width)
    stream, weights, values = np.split(x.astype(float), [width, width + parts], 1)
    expected = stream * accumulate + 2.5 * (weights[..., None] * values.reshape(12, parts, width)).sum(1)

    def ops(g, rows):
        stream, weights, values = rows.split(width, parts, parts * width)
        return g.weighted_sum(values, weights, scale=2.5, add_to=g.elementwise(stream) if accumulate else None)

    check(kernels, x, ops, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_two_layers_of_experts_beside_a_row_that_is_not_finite(kernels):
    """The products of a layer share their choices, and the next layer has new ones in the same buffer."""
    x, count, top_k = normal(6 if is_interpreted(kernels) else 30, 20), 3, 2
    shapes = (count, 20), (count, 2 * 9, 20), (count, 20, 9)
    layers = [[normal(*shape, seed=layer, scale=0.3) for shape in shapes] for layer in range(2)]
    expected, no_bias = x.astype(float), np.zeros((count, 1))
    for router, up, down in layers:
        choices, weights = np.split(routed(expected @ router.T, top_k), 2, 1)
        inner = gated_by("silu", bundled(expected[:, None], up, no_bias, choices.astype(int)))
        expected = expected + (weights[..., None] * bundled(inner, down, no_bias, choices.astype(int))).sum(1)

    def ops(g, rows):
        for router, up, down in (map(Weight.constant, layer) for layer in layers):
            choices, weights = g.route(g.linear(rows, router), top_k)
            inner = g.bundled_linear(rows, up, choices=choices, activation="silu", gated=True)
            g.weighted_sum(g.bundled_linear(inner, down, choices=choices), weights, add_to=rows)
        return rows

    whole = check(kernels, x, ops, expected)
    x[4, 3] = np.nan
    out = run(kernels, x, ops)
    assert np.isnan(out[4]).all()
    assert_same(kernels, np.delete(out, 4, 0), np.delete(whole, 4, 0), "the other rows")
