"""Products with quantized weights of every layout, against their decoded values and the same roundings in numpy."""

import numpy as np
import pytest
import torch
from random_quantized import LAYOUTS, random_weight

from baton.backends.encoding import Groups
from baton.backends.torch import tensors
from baton.backends.weight import Weight
from support import ON_GPU
from support.executors import ALL_KERNELS
from support.kernels import check, gated_by, is_interpreted, normal, run, stored_as

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)
TRITON_FACTORS = "bfloat16" if ON_GPU else "float16"
# Half of a group's products just fit 16 bits, or just do not.
NEAR_16_BITS = {
    "five bits": (5, Groups(32, "float16", center=16)),
    "six bits by 32": (6, Groups(32, "float16", center=32)),
    "small levels": (4, Groups(32, "bfloat16", levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))),
}


def as_rounded(x, encoding):
    groups, inputs = encoding.groups, x.shape[-1]
    if groups.e4m3:
        return x.astype(float)
    blocks = np.pad(x, ((0, 0), (0, -inputs % 32))).reshape(len(x), -1, groups.group_inputs)
    pairs = (blocks[..., ::2] + blocks[..., 1::2]) * (encoding.bits == 8 or bool(groups.levels))
    scales = np.maximum(np.abs(np.concatenate([blocks, pairs], -1)).max(-1, keepdims=True) / 127.49, 1e-36)
    return (np.rint(blocks * (1 / scales)) * scales.astype(float)).reshape(len(x), -1)[:, :inputs]


@pytest.fixture(autouse=True)
def sixteen_bits_in_the_interpreter(monkeypatch):
    """It would widen bf16 to fp32, and leave the rounding untested."""
    monkeypatch.setattr(tensors, "QUANTIZED_FACTORS", getattr(torch, TRITON_FACTORS))


def product(kernels, x, weight):
    x, matrix = sides(kernels, x, weight)
    return x @ matrix.T


def sides(kernels, x, weight):
    both = x, weight.read("float32")
    if kernels == "triton":
        return [stored_as(TRITON_FACTORS, one)[1].astype(float) for one in both]
    return x.astype(float) if kernels == "torch" else as_rounded(x, weight.encoding), both[1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "inputs", "outputs", "gated"), [(2, 1, 2, False), (23, 587, 76, True)])
def test_a_product(kernels, layout, rows, inputs, outputs, gated):
    inputs = min(inputs, 267) if is_interpreted(kernels) else inputs
    x, weight, bias = normal(rows, inputs), random_weight(layout, outputs, inputs), normal(outputs)
    x[-1], settings = 0, {"gated": gated, "activation": "silu" if gated else "none"}
    y, exact = product(kernels, x, weight), x @ weight.read("float32").T
    assert np.linalg.norm(y - exact) <= 0.01 * np.linalg.norm(exact)
    expected = gated_by("silu", y + bias) if gated else y + bias
    check(kernels, x, lambda g, rows: g.linear(rows, weight, Weight.constant(bias), **settings), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_loses_nothing(kernels, layout):
    for seed, inputs in enumerate([1, 17, 32, 250, 256, 530]):
        table = random_weight(layout, 9 if is_interpreted(kernels) else 70, inputs, seed=seed)
        out = run(kernels, np.zeros((table.shape[0], 1), np.float32), lambda g, rows, table=table: g.embed(table))
        assert (out == table.read("float32")).all()


@pytest.mark.parametrize("layout", ["two levels", "fp8"])
def test_a_bundle(kernels, layout):
    x, matrices, choices = normal(40, 300), random_weight(layout, 5, 70, 300), normal(40, 5).argsort(1)[:, :2]
    rounded_x, values = sides(kernels, x, matrices)
    each = values[choices] @ rounded_x[:, None, :, None]

    def ops(g, rows):
        values, chosen = rows.split(300, 2)
        return g.bundled_linear(values, matrices, choices=chosen)

    check(kernels, np.hstack([x, choices], dtype=np.float32), ops, each.reshape(40, -1))


def test_a_gated_bundle_with_an_input_for_each_part(kernels):
    x, matrices, biases = normal(3, 2, 40), random_weight("levels", 2, 10, 40), normal(2, 10)
    rounded_x, values = sides(kernels, x.reshape(6, 40), matrices)
    expected = gated_by("silu", np.einsum("rpi,poi->rpo", rounded_x.reshape(x.shape), values) + biases)

    def ops(g, rows):
        return g.bundled_linear(rows, matrices, Weight.constant(biases), gated=True, activation="silu")

    check(kernels, x.reshape(3, -1), ops, expected.reshape(3, -1))


def test_a_scaled_table_of_positions_is_added(kernels):
    x, table = normal(5, 70), random_weight("offsets", 5, 70)
    expected = x + 3 * table.read("float32")
    check(kernels, x, lambda g, rows: g.embed(table, scale=3, by_position=True, add_to=rows), expected)


@pytest.mark.parametrize("gated", [False, True])
def test_a_stack_of_unlike_parts(kernels, gated):
    x, bias, order = normal(9, 64), normal(60), normal(64).argsort()
    reordered = random_weight("zeros", 10, 64, input_order=Weight.constant(order.astype(np.float32)))
    parts = [random_weight("centred", 20, 64), reordered, random_weight("six bits", 13, 64)]
    plain = normal(17, 64)
    in_order = Weight(reordered.shape, reordered.encoding, reordered.source)
    assert (reordered.read("float32")[:, order] == in_order.read("float32")).all()
    y = (
        np.hstack(
            [
                product(kernels, x, parts[0]),
                product(kernels, x[:, order], in_order),
                product(kernels, x, parts[2]),
                x @ plain.T,
            ]
        )
        + bias
    )
    stack = Weight.stack([Weight.stack(parts), Weight.constant(plain)])
    settings = {"gated": gated, "activation": "silu" if gated else "none"}
    expected = gated_by("silu", y) if gated else y
    check(kernels, x, lambda g, rows: g.linear(rows, stack, Weight.constant(bias), **settings), expected)


@pytest.mark.parametrize("layout", [*(name for name in LAYOUTS if name != "fp8"), *NEAR_16_BITS])
def test_the_largest_products_do_not_saturate(monkeypatch, kernels, layout):
    monkeypatch.setitem(LAYOUTS, layout, (LAYOUTS | NEAR_16_BITS)[layout])
    x, weight = np.array([[1] * 32, [-1] * 32], np.float32), random_weight(layout, 3, 32)
    # Where there are levels, the eighth is the highest of some.
    weight.stored()["codes"] = [[(1 << weight.encoding.bits) - 1], [0], [7]]
    np.testing.assert_allclose(
        run(kernels, x, lambda g, rows: g.linear(rows, weight)), product(kernels, x, weight), rtol=1e-5
    )


@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")
def test_what_is_not_finite_is_passed_on_and_harms_nothing_else(kernels):
    x, weight = normal(4, 100), random_weight("two levels", 20, 100)
    x[0, 70], x[2, 5] = np.inf, np.nan
    assert np.isfinite(run(kernels, x, lambda g, rows: g.linear(rows, weight))).sum(1).tolist() == [0, 20, 0, 20]
