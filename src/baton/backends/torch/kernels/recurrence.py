"""The ops with state in a slot. A recurrence takes its span token by token, in prefill and decode alike."""

import triton
import triton.language as tl

from baton.backends.executor import SPAN_FIELDS
from baton.backends.torch.kernels.activations import activate, softplus
from baton.backends.torch.kernels.chain import let_next_start, wait_for_previous

_FIELDS = tl.constexpr(SPAN_FIELDS)
# While a token is computed, the inputs of the next three are on their way.
_STAGES = tl.constexpr(4)


@triton.jit
def _span(spans, index, slots, slot_stride, WIDTH: tl.constexpr):
    """Its first row, its length with and without drafts, its two slots, and how much of `WIDTH` the first one holds."""
    fields = spans + index * _FIELDS
    first_row, length, drafts = tl.load(fields).to(tl.int64), tl.load(fields + 2), tl.load(fields + 7)
    source, target = tl.load(fields + 5).to(tl.int64), tl.load(fields + 6).to(tl.int64)
    read = tl.where((source >= 0) & (length > 0), WIDTH, 0)
    return first_row, length, length - drafts, slots + source * slot_stride, slots + target * slot_stride, read


@triton.jit
def _turns(length, kept):
    """Drafts take a second turn, once the state is stored. With that store in it, a loop would not load ahead."""
    return tl.minimum(kept, 1) + tl.minimum(length - kept, 1)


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
    row_spans,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over rows and blocks of channels. A span's first program takes all the rows that read the slot, and writes it."""
    let_next_start(CHAINED)
    span, channel = tl.load(row_spans + tl.program_id(0)), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first_row, length, kept, source, target, read = _span(spans, tl.maximum(span, 0), slots, slot_stride, CHANNELS)
    mask, inputs, own = channel < CHANNELS, x + first_row * x_stride, (tl.program_id(0) - first_row).to(tl.int32)
    wait_for_previous(CHAINED)
    if (span >= 0) & ((own == 0) | (own >= TAPS - 1)):
        for token in range(own, tl.minimum(tl.maximum(own + 1, TAPS - 1), length)):
            total = tl.zeros([BLOCK], tl.float32) if bias is None else tl.load(bias + channel, mask, 0.0)
            for tap in tl.static_range(TAPS):
                value = _input(inputs, x_stride, source, read, token + tap + 1 - TAPS, channel, CHANNELS, TAPS)
                total += value * tl.load(weight + tap * CHANNELS + channel, mask, 0.0)
            tl.store(out + (first_row + token) * out_stride + channel, activate(total, ACTIVATION), mask)
        if own == 0:
            # The oldest first, so that a slot that is updated in place is read before it is written.
            for tap in tl.static_range(TAPS - 1):
                value = _input(inputs, x_stride, source, read, kept + tap + 1 - TAPS, channel, CHANNELS, TAPS)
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
    CHAINED: tl.constexpr,
):
    """Over blocks of a head's channels, heads and spans. A slot holds [head][DIM][SIZE]."""
    let_next_start(CHAINED)
    first_row, length, kept, source, target, read = _span(spans, tl.program_id(2), slots, slot_stride, DIM)
    head, dim = tl.program_id(1), tl.program_id(0) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    index = tl.arange(0, BLOCK_SIZE)
    channel, column = head * DIM + dim, head // HEADS_PER_GROUP * SIZE + index
    places = channel[:, None] * SIZE + index[None, :]
    wait_for_previous(CHAINED)
    state = tl.load(source + places, (dim < read)[:, None] & (index < SIZE)[None, :], 0.0)
    rate, skip, shift = tl.load(a + head), tl.load(d + head), tl.load(dt_bias + head)
    for turn in range(_turns(length, kept)):
        for token in tl.range(turn * kept, tl.where(turn == 0, kept, length), num_stages=_STAGES):
            row = first_row + token
            step = tl.minimum(tl.maximum(softplus(tl.load(dt + row * dt_stride + head) + shift), dt_min), dt_max)
            inputs = tl.load(x + row * x_stride + channel, dim < DIM, 0.0)
            into, out_of = (
                tl.load(b + row * b_stride + column, index < SIZE, 0.0),
                tl.load(c + row * c_stride + column, index < SIZE, 0.0),
            )
            state = state * tl.exp(step * rate) + (step * inputs)[:, None] * into[None, :]
            tl.store(out + row * out_stride + channel, tl.sum(state * out_of[None, :], 1) + skip * inputs, dim < DIM)
        if turn == 0:
            tl.debug_barrier()
            tl.store(target + places, state, (dim < DIM)[:, None] & (index < SIZE)[None, :])


@triton.jit
def _unit(x):
    return x * (1 / tl.sqrt(tl.sum(x * x) + 1e-6))


@triton.jit
def delta_rule(
    q,
    q_stride,
    k,
    k_stride,
    v,
    v_stride,
    dt,
    dt_stride,
    beta,
    beta_stride,
    out,
    out_stride,
    a,
    dt_bias,
    slots,
    slot_stride,
    spans,
    DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over blocks of a head's values, heads and spans. A slot holds [head][KEY_DIM][DIM].

    A program is one warp that keeps its state in registers, so a token waits for no other warp and no store.
    """
    let_next_start(CHAINED)
    first_row, length, kept, source, target, read = _span(spans, tl.program_id(2), slots, slot_stride, DIM)
    head, dim = tl.program_id(1), tl.program_id(0) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    index = tl.arange(0, BLOCK_KEY)
    channel, column = head * DIM + dim, head // HEADS_PER_KEY * KEY_DIM + index
    places = (head * KEY_DIM + index[:, None]) * DIM + dim[None, :]
    rate, shift = tl.load(a + head), tl.load(dt_bias + head)
    wait_for_previous(CHAINED)
    state = tl.load(source + places, (index < KEY_DIM)[:, None] & (dim < read)[None, :], 0.0)
    for turn in range(_turns(length, kept)):
        for token in tl.range(turn * kept, tl.where(turn == 0, kept, length), num_stages=_STAGES):
            row = first_row + token
            query = _unit(tl.load(q + row * q_stride + column, index < KEY_DIM, 0.0))[:, None]
            key = _unit(tl.load(k + row * k_stride + column, index < KEY_DIM, 0.0))[:, None]
            state *= tl.exp(rate * softplus(tl.load(dt + row * dt_stride + head) + shift))
            missed = tl.load(v + row * v_stride + channel, dim < DIM, 0.0) - tl.sum(key * state, 0)
            change = missed * activate(tl.load(beta + row * beta_stride + head), "sigmoid")
            state = tl.fma(key, change[None, :], state)
            tl.store(out + row * out_stride + channel, tl.sum(query * state, 0) * KEY_DIM**-0.5, dim < DIM)
        if turn == 0:
            tl.debug_barrier()
            tl.store(target + places, state, (index < KEY_DIM)[:, None] & (dim < DIM)[None, :])
