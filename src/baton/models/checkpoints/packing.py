"""Codes of a few bits that lie end to end in 32-bit words, and scales that are a byte of exponent."""

from collections.abc import Callable

import numpy as np

from baton.backends.floats import Array, convert

# Gives a range of a weight's first axis.
Reader = Callable[[slice], Array]


def powers_of_two(exponents: Array, bias: int) -> Array:
    """As bf16. The last byte stands for no number, and is read as the one before it."""
    return convert(np.exp2(np.arange(255.0) - bias), "float32", "bfloat16").take(exponents, mode="clip")


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def unpack(packed: Array, bits: int, count: int) -> Array:
    """A byte for each of the first `count` codes on the last axis, where they lie end to end from the lowest bit."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return data[..., :count]
    if bits == 4:
        wide = np.left_shift(data, 4, dtype=np.uint16)
        wide |= data
        wide &= 0x0F0F
        return wide.view(np.uint8)[..., :count]
    # Eight codes fill `bits` bytes. They are given eight, and then moved apart by fours, twos and ones.
    data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % bits)])
    wide = np.zeros((*data.shape[:-1], data.shape[-1] // bits, 8), np.uint8)
    wide[..., :bits] = data.reshape(*wide.shape[:-1], bits)
    eights: Array = wide.view(np.uint64)
    for codes in (4, 2, 1):
        low = sum((1 << codes * bits) - 1 << lane for lane in range(0, 64, 16 * codes))
        eights = eights & low | (eights >> codes * bits & low) << 8 * codes
    return eights.view(np.uint8).reshape(*data.shape[:-1], -1)[..., :count]


def unpack_outputs(words: Reader, bits: int, some: slice) -> Array:
    """Of values that are packed along the first axis. Every 32 of them begin a word."""
    first = some.start // 32 * 32
    packed = words(slice(word_count(first, bits), word_count(some.stop, bits)))
    return unpack(packed.T, bits, some.stop - first).T[some.start - first :]
