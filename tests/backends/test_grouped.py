"""Products with quantized weights of every layout, against their decoded values and the same roundings in numpy."""

import numpy as np
import pytest

from baton.backends.cpu.backend import instruction_sets
from baton.backends.encoding import Encoding, Groups
from baton.backends.floats import convert
from baton.backends.grouped import record_type
from baton.backends.quantize import INT4
from baton.backends.weight import Weight
from support.kernels import check, gated_by, normal, run

pytestmark = pytest.mark.parametrize("kernels", instruction_sets())
TWO_LEVELS = {"multipliers": True, "offsets": True, "zeros": True}
LAYOUTS = {
    "centred": (4, Groups(32, "float16", center=8)),
    "offsets": (5, Groups(32, "float16", offsets=True)),
    "two levels": (4, Groups(256, "float16", **TWO_LEVELS)),
    "two levels of 16": (4, Groups(256, "float16", group_inputs=16, **TWO_LEVELS)),
    "six bits": (6, Groups(256, "float16", center=32, group_inputs=16, multipliers=True)),
    "levels": (4, INT4.groups),
    "zeros": (4, Groups(128, "bfloat16", zeros=True)),
    "bytes": (8, Groups(32, "float16", center=128)),
    "bytes with zeros": (8, Groups(64, "float32", zeros=True)),
    "fp8": (8, Groups(128, "float32", e4m3=True)),
}


def random_weight(layout, *shape, seed=0, input_order=None):
    (bits, groups), rng = LAYOUTS[layout], np.random.default_rng(seed)
    records = np.zeros(shape[:-1], record_type(groups, shape[-1]))
    ranges = {"codes": (0, 1 << bits), "multipliers": (-32, 64), "zeros": (0, 1 << bits)}
    size = (127 if groups.levels else 1 << bits) * (30 if groups.multipliers else 1) * shape[-1] ** 0.5
    for name in records.dtype.names:
        if name in ranges:
            records[name] = rng.integers(*ranges[name], records[name].shape)
        else:
            records[name] = convert(rng.normal(size=records[name].shape) / size, "float32", groups.scale_type)
    return Weight(shape, Encoding(layout, bits, "float32", groups), records.__getitem__, input_order)


def as_rounded(x, encoding):
    groups, inputs = encoding.groups, x.shape[-1]
    if groups.e4m3:
        return x.astype(float)
    blocks = np.pad(x, ((0, 0), (0, -inputs % 32))).reshape(len(x), -1, groups.group_inputs)
    pairs = (blocks[..., ::2] + blocks[..., 1::2]) * (encoding.bits == 8 or bool(groups.levels))
    scales = np.maximum(np.abs(np.concatenate([blocks, pairs], -1)).max(-1, keepdims=True) / 127.49, 1e-36)
    return (np.rint(blocks * (1 / scales)) * scales.astype(float)).reshape(len(x), -1)[:, :inputs]


def product(x, weight):
    return as_rounded(x, weight.encoding) @ weight.read("float32").T


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "inputs", "outputs", "gated"), [(2, 1, 2, False), (23, 587, 76, True)])
def test_a_product(kernels, layout, rows, inputs, outputs, gated):
    x, weight, bias = normal(rows, inputs), random_weight(layout, outputs, inputs), normal(outputs)
    x[-1], settings = 0, {"gated": gated, "activation": "silu" if gated else "none"}
    y, exact = product(x, weight), x @ weight.read("float32").T
    assert np.linalg.norm(y - exact) <= 0.01 * np.linalg.norm(exact)
    expected = gated_by("silu", y + bias) if gated else y + bias
    check(kernels, x, lambda g, rows: g.linear(rows, weight, Weight.constant(bias), **settings), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_loses_nothing(kernels, layout):
    for seed, inputs in enumerate([1, 17, 32, 250, 256, 530]):
        table = random_weight(layout, 70, inputs, seed=seed)
        out = run(kernels, np.zeros((70, 1), np.float32), lambda g, rows, table=table: g.embed(table))
        assert (out == table.read("float32")).all()


@pytest.mark.parametrize("layout", ["two levels", "fp8"])
def test_a_bundle(kernels, layout):
    x, matrices, choices = normal(40, 300), random_weight(layout, 5, 70, 300), normal(40, 5).argsort(1)[:, :2]
    each = matrices.read("float32")[choices] @ as_rounded(x, matrices.encoding)[:, None, :, None]

    def ops(g, rows):
        values, chosen = rows.split(300, 2)
        return g.bundled_linear(values, matrices, choices=chosen)

    check(kernels, np.hstack([x, choices], dtype=np.float32), ops, each.reshape(40, -1))


@pytest.mark.parametrize("gated", [False, True])
def test_a_stack_of_unlike_parts(kernels, gated):
    x, bias, order = normal(9, 64), normal(60), normal(64).argsort()
    reordered = random_weight("zeros", 10, 64, input_order=Weight.constant(order.astype(np.float32)))
    parts = [random_weight("centred", 20, 64), reordered, random_weight("six bits", 13, 64)]
    plain = normal(17, 64)
    in_order = Weight(reordered.shape, reordered.encoding, reordered.source)
    assert (reordered.read("float32")[:, order] == in_order.read("float32")).all()
    y = np.hstack([product(x, parts[0]), product(x[:, order], in_order), product(x, parts[2]), x @ plain.T]) + bias
    stack = Weight.stack([Weight.stack(parts), Weight.constant(plain)])
    settings = {"gated": gated, "activation": "silu" if gated else "none"}
    expected = gated_by("silu", y) if gated else y
    check(kernels, x, lambda g, rows: g.linear(rows, stack, Weight.constant(bias), **settings), expected)


@pytest.mark.parametrize("layout", ["six bits", "levels", "bytes"])
def test_the_largest_products_do_not_saturate(kernels, layout):
    x, weight = np.array([[1] * 32, [-1] * 32], np.float32), random_weight(layout, 2, 32)
    weight.stored()["codes"] = [[(1 << weight.encoding.bits) - 1], [0]]
    np.testing.assert_allclose(run(kernels, x, lambda g, rows: g.linear(rows, weight)), product(x, weight), rtol=1e-5)


def test_what_is_not_finite_is_passed_on_and_harms_nothing_else(kernels):
    x, weight = normal(4, 100), random_weight("two levels", 20, 100)
    x[0, 70], x[2, 5] = np.inf, np.nan
    assert np.isfinite(run(kernels, x, lambda g, rows: g.linear(rows, weight))).sum(1).tolist() == [0, 20, 0, 20]
