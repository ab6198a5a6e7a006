"""Mamba2's convolution and recurrence. A program takes one span token by token, in prefill and decode alike."""

import triton
import triton.language as tl

from baton.backends.executor import SPAN_FIELDS
from baton.backends.torch.kernels.rowwise import silu

_FIELDS = tl.constexpr(SPAN_FIELDS)


@triton.jit
def _span(spans, slots, slot_stride, WIDTH: tl.constexpr):
    """Its first row and length, and the slots that it reads and writes, each with how much of `WIDTH` counts there."""
    fields = spans + tl.program_id(0) * _FIELDS
    first_row, length = tl.load(fields).to(tl.int64), tl.load(fields + 2)
    source, target = tl.load(fields + 5).to(tl.int64), tl.load(fields + 6).to(tl.int64)
    written = tl.where(length > 0, WIDTH, 0)
    read = tl.where(source >= 0, written, 0)
    return first_row, length, slots + source * slot_stride, read, slots + target * slot_stride, written


@triton.jit
def _input(x, x_stride, tail, read, index, channel, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """Tokens before the span's first come from the slot, which holds them as [TAPS - 1][CHANNELS]."""
    if index < 0:
        value = tl.load(tail + (index + TAPS - 1) * CHANNELS + channel, channel < read, 0.0)
    else:
        value = tl.load(x + index * x_stride + channel, channel < CHANNELS, 0.0)
    return value


@triton.jit
def convolution(
    x,
    x_stride,
    weight,
    bias,
    out,
    out_stride,
    slots,
    slot_stride,
    spans,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Over spans and blocks of channels."""
    first_row, length, source, read, target, written = _span(spans, slots, slot_stride, CHANNELS)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, inputs = channel < written, x + first_row * x_stride
    for token in range(length):
        total = tl.zeros([BLOCK], tl.float32) if bias is None else tl.load(bias + channel, mask, 0.0)
        for tap in tl.static_range(TAPS):
            value = _input(inputs, x_stride, source, read, token + tap + 1 - TAPS, channel, CHANNELS, TAPS)
            total += value * tl.load(weight + tap * CHANNELS + channel, mask, 0.0)
        tl.store(out + (first_row + token) * out_stride + channel, silu(total), mask)
    # The oldest first, so that a slot that is updated in place is read before it is written.
    for tap in tl.static_range(TAPS - 1):
        value = _input(inputs, x_stride, source, read, length + tap + 1 - TAPS, channel, CHANNELS, TAPS)
        tl.debug_barrier()
        tl.store(target + tap * CHANNELS + channel, value, mask)


@triton.jit
def scan(
    x,
    x_stride,
    b,
    b_stride,
    c,
    c_stride,
    dt,
    dt_stride,
    a,
    d,
    dt_bias,
    out,
    out_stride,
    slots,
    slot_stride,
    spans,
    dt_min,
    dt_max,
    DIM: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Over spans, heads and blocks of a head's channels. A slot holds [head][DIM][SIZE]."""
    first_row, length, source, read, target, written = _span(spans, slots, slot_stride, DIM)
    head, dim, index = (
        tl.program_id(1),
        tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM),
        tl.arange(0, BLOCK_SIZE),
    )
    channel, column = head * DIM + dim, head // HEADS_PER_GROUP * SIZE + index
    places = channel[:, None] * SIZE + index[None, :]
    state = tl.load(source + places, (dim < read)[:, None] & (index < SIZE)[None, :], 0.0)
    rate, skip, shift = tl.load(a + head), tl.load(d + head), tl.load(dt_bias + head)
    for token in range(length):
        row = first_row + token
        raw = tl.load(dt + row * dt_stride + head) + shift
        # Softplus. For a small argument, the logarithm of one more would lose it.
        small = tl.exp(-tl.abs(raw))
        step = tl.maximum(raw, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        step = tl.minimum(tl.maximum(step, dt_min), dt_max)
        inputs = tl.load(x + row * x_stride + channel, dim < DIM, 0.0)
        into, out_of = (
            tl.load(b + row * b_stride + column, index < SIZE, 0.0),
            tl.load(c + row * c_stride + column, index < SIZE, 0.0),
        )
        state = state * tl.exp(step * rate) + (step * inputs)[:, None] * into[None, :]
        tl.store(out + row * out_stride + channel, tl.sum(state * out_of[None, :], 1) + skip * inputs, dim < DIM)
    tl.debug_barrier()
    tl.store(target + places, state, (dim < written)[:, None] & (index < SIZE)[None, :])
