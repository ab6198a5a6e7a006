"""Rows times a matrix of [outputs][inputs], with bias, activation, gate and residual applied on the way out."""

import triton
import triton.language as tl

from baton.backends.torch.kernels.rowwise import gelu_tanh, silu


@triton.jit
def _split_product(
    x_rows,
    matrix_rows,
    row_mask,
    column_mask,
    split,
    INPUTS: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
):
    total = tl.zeros([row_mask.shape[0], column_mask.shape[0]], tl.float32)
    for first in range(split * SPLIT, tl.minimum(INPUTS, (split + 1) * SPLIT), TILE_INPUTS):
        k = first + tl.arange(0, TILE_INPUTS)
        x_mask, matrix_mask = row_mask[:, None], column_mask[None, :]
        if INPUTS % TILE_INPUTS:
            x_mask, matrix_mask = x_mask & (k < INPUTS)[None, :], matrix_mask & (k < INPUTS)[:, None]
        weights = tl.load(matrix_rows[None, :] + k[:, None], matrix_mask, 0.0)
        inputs = tl.load(x_rows[:, None] + k[None, :], x_mask, 0.0)
        total = tl.dot(inputs.to(weights.dtype), weights, total, input_precision="ieee")
    return total


@triton.jit
def _write(
    total,
    bias,
    out_rows,
    row_mask,
    tile,
    scale,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
):
    """A gated matrix has its gate and up rows in turn, so that a tile holds both."""
    WIDTH: tl.constexpr = total.shape[1]
    column = tile * WIDTH + tl.arange(0, WIDTH)
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS, 0.0)[None, :]
    if GATED:
        value, up = tl.split(tl.reshape(total, [total.shape[0], WIDTH // 2, 2]))
        place = tile * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
        mask = row_mask[:, None] & (place < OUTPUTS // 2)[None, :]
    else:
        value, place = total, column
        mask = row_mask[:, None] & (place < OUTPUTS)[None, :]
    if ACTIVATION == "silu":
        value = silu(value)
    elif ACTIVATION == "gelu_tanh":
        value = gelu_tanh(value)
    if GATED:
        value *= up
    value *= scale
    if ACCUMULATE:
        value += tl.load(out_rows[:, None] + place[None, :], mask, 0.0)
    tl.store(out_rows[:, None] + place[None, :], value, mask)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x,
    x_stride,
    matrix,
    bias,
    out,
    out_stride,
    partials,
    rows,
    scale,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
):
    """Over row tiles, output tiles and, if there are `partials` for `add_splits` to finish, splits."""
    row, tile = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(1)
    column = tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    x_rows, matrix_rows = x + row.to(tl.int64) * x_stride, matrix + column.to(tl.int64) * INPUTS
    row_mask, column_mask = row < rows, column < OUTPUTS
    if partials is not None:
        part = _split_product(x_rows, matrix_rows, row_mask, column_mask, tl.program_id(2), INPUTS, SPLIT, TILE_INPUTS)
        places = (tl.program_id(2) * TILE_ROWS + row[:, None]) * OUTPUTS + column[None, :]
        tl.store(partials + places, part, row_mask[:, None] & column_mask[None, :])
    else:
        total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
        for split in range((INPUTS + SPLIT - 1) // SPLIT):
            total += _split_product(x_rows, matrix_rows, row_mask, column_mask, split, INPUTS, SPLIT, TILE_INPUTS)
        _write(
            total,
            bias,
            out + row.to(tl.int64) * out_stride,
            row_mask,
            tile,
            scale,
            OUTPUTS,
            ACTIVATION,
            GATED,
            ACCUMULATE,
        )


@triton.jit(do_not_specialize=["rows"])
def add_splits(
    partials,
    bias,
    out,
    out_stride,
    rows,
    scale,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
):
    row, tile = tl.arange(0, TILE_ROWS), tl.program_id(0)
    column = tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    mask = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for split in range(SPLITS):
        total += tl.load(partials + (split * TILE_ROWS + row[:, None]) * OUTPUTS + column[None, :], mask, 0.0)
    _write(total, bias, out + row * out_stride, row < rows, tile, scale, OUTPUTS, ACTIVATION, GATED, ACCUMULATE)
