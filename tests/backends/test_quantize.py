"""The weights that `--quantization int4` makes."""

import gguf
import numpy as np
import pytest
import transformers

from baton.backends.cpu import _native
from baton.backends.quantize import GROUPED_INT8, INT4, quantized
from baton.backends.weight import Weight
from baton.bench.prompts import STORY
from baton.models.loader import load_model
from support.checkpoints import REAL_MODEL
from support.executors import score
from support.kernels import normal


def error(values, rounded):
    return np.linalg.norm(rounded - values) / np.linalg.norm(values)


def as_q4_0(values):
    return gguf.dequantize(gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0), gguf.GGMLQuantizationType.Q4_0)


@pytest.mark.parametrize("tails", [3, 100])
def test_it_is_closer_than_q4_0(tails):
    values = np.random.default_rng(0).standard_t(tails, (200, 512)).astype(np.float32)
    assert error(values, quantized(Weight.constant(values), INT4).read("float32")) < 0.93 * error(
        values, as_q4_0(values)
    )


def test_every_instruction_set_makes_the_same():
    values = normal(300, 75) * np.logspace(-25, 15, 300, dtype=np.float32)[:, None]
    made = {quantized(Weight.constant(values), INT4).stored().tobytes()}
    for kernels in _native.instruction_sets():
        _native.Machine(kernels, 1).quantize(values, INT4.groups.levels, records := np.empty((300, 75 + 6), np.uint8))
        made.add(records.tobytes())
    assert len(made) == 1


@pytest.mark.parametrize(("encoding", "bound"), [(INT4, 0.1), (GROUPED_INT8, 0.007)], ids=["int4", "int8"])
def test_bundles_odd_widths_zeros_and_what_is_not_finite(encoding, bound):
    values = normal(3, 20, 75)
    values[1, 0], values[1, 1, 40], values[1, 2, 70] = 0, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        rounded = quantized(Weight.constant(values), encoding).read("float32")
    assert error(values[::2], rounded[::2]) < bound
    assert not rounded[1, 0].any() and np.isfinite(rounded[1, :4]).all(1).tolist() == [True, False, False, True]


def test_a_real_model_is_smaller_than_4_6_bits_and_better_than_q4_0():
    small, rival = load_model(REAL_MODEL, quantization="int4"), load_model(REAL_MODEL, "float32")
    layers = list(small.graph.products(small.graph.body))
    assert 8 * sum(one.spec.size_bytes for one in layers) <= 4.6 * sum(one.multiply_adds for one in layers)
    for index, spec in enumerate(small.graph.weights):
        if spec.encoding == INT4:
            rival.weights[index] = rival.weights[index].map(as_q4_0)
    tokens, kernels = (
        transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode(STORY),
        _native.instruction_sets()[0],
    )
    assert score(kernels, small, tokens).mean() > score(kernels, rival, tokens).mean()
