"""Each type of block against the `gguf` package's dequantizer."""

import gguf
import numpy as np
import pytest

from baton.backends.weight import Weight
from baton.models.checkpoints.gguf.types import OTHER_TYPES, TYPES
from support.ggufs import Type


def decoded(kind, stored, inputs):
    return Weight((len(stored), inputs), kind.encoding, lambda some: kind.rows(stored[some])).read("float32")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("number", TYPES, ids=lambda number: Type(number).name)
def test_any_bytes_give_the_values_of_the_formats_own_library(number):
    kind, random = TYPES[number], np.random.default_rng(number)
    assert (kind.block_values, sum(kind.part_bytes)) == gguf.GGML_QUANT_SIZES[Type(number)]
    for rows, blocks in [(1, 1), (1, 7), (7, 1), *random.integers(1, 40, (20, 2))]:
        inputs = blocks * kind.block_values
        stored = random.integers(0, 256, (rows, kind.size_bytes(inputs)), np.uint8)
        if Type(number) == Type.MXFP4:
            # That exponent stands for no number.
            stored[:, ::17] %= 255
        untouched = stored.copy()
        expected, found = gguf.dequantize(untouched, Type(number)), decoded(kind, stored, inputs)
        finite = np.isfinite(expected)
        assert np.array_equal(found.view(np.uint32)[finite], expected.view(np.uint32)[finite])
        assert not np.isfinite(found[~finite]).any()
        assert np.array_equal(stored, untouched)
        if kind.encoding.groups:
            assert kind.rows(stored)["codes"].max() < 2**kind.encoding.bits


def test_types_have_the_formats_names():
    names = {number: kind.encoding.name.upper() for number, kind in TYPES.items() if kind.encoding.groups} | OTHER_TYPES
    assert all(names[one] == one.name for one in Type if one.name not in ("F32", "F16", "BF16"))


@pytest.mark.parametrize("kind", [one for one in TYPES.values() if 8 * one.size_bytes(256) > 4 * 256 and one.unpack])
def test_types_of_four_bits_and_more_stay_near_their_size(kind):
    assert kind.encoding.bits + kind.encoding.groups.bits_per_value < 1.15 * 8 * kind.size_bytes(256) / 256
