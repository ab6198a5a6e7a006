"""Rows times a matrix of [outputs][inputs], with bias, activation, gate and residual applied on the way out."""

import triton
import triton.language as tl

from baton.backends.torch.kernels.activations import activate, activate_gated
from baton.backends.torch.kernels.chain import let_next_start, wait_for_previous
from baton.backends.torch.kernels.grouped import decoded_tile

# Programs that run together take a patch this many row tiles high, so that what they read stays in the L2 cache.
_PATCH_TILES = tl.constexpr(16)


@triton.jit
def _write_part(
    total,
    bias,
    out_rows,
    row_mask,
    first_column,
    scale,
    limit,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
):
    """A gated matrix has its gate and up rows in turn, so that a tile holds both."""
    WIDTH: tl.constexpr = total.shape[1]
    column = first_column + tl.arange(0, WIDTH)
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, [total.shape[0], WIDTH // 2, 2]))
        value = activate_gated(gate, up, ACTIVATION, limit)
        place = tl.multiple_of(first_column // 2, WIDTH // 2) + tl.arange(0, WIDTH // 2)
        mask = row_mask[:, None] & (place < OUTPUTS // 2)[None, :]
    else:
        value, place = activate(total, ACTIVATION, limit), column
        mask = row_mask[:, None] & (place < OUTPUTS)[None, :]
    value *= scale
    if ACCUMULATE:
        value += tl.load(out_rows[:, None] + place[None, :], mask, 0.0)
    tl.store(out_rows[:, None] + place[None, :], value, mask)


@triton.jit
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), 0, 2, 1))


@triton.jit
def _write(
    total,
    bias,
    out_rows,
    row_mask,
    first_column,
    scale,
    limit,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
):
    """A wide tile goes out in parts, or it would not fit the registers beside its residual."""
    parts = (total,)
    if total.shape[1] >= 256:
        left, right = _halves(total)
        parts = _halves(left) + _halves(right)
    elif total.shape[0] >= 128 and total.shape[1] >= 128:
        parts = _halves(total)
    for part in tl.static_range(len(parts)):
        column = first_column + part * parts[part].shape[1]
        _write_part(parts[part], bias, out_rows, row_mask, column, scale, limit, OUTPUTS, ACTIVATION, GATED, ACCUMULATE)


@triton.jit
def _tile(source, stride, first_row, rows, first, INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Without a stride, `source` is a descriptor for the GPU's copy engine. Either way, what lies outside is zero."""
    if stride is None:
        tile = source.load([first_row, first])
    else:
        row, column = tl.arange(0, HEIGHT)[:, None], first + tl.arange(0, WIDTH)[None, :]
        places = source + first_row.to(tl.int64) * stride + (row * stride + column)
        tile = tl.load(places, (first_row + row < rows) & (column < INPUTS), 0.0)
    return tile


@triton.jit
def _matrix_tile(
    matrix,
    stride,
    first_row,
    rows,
    first,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
):
    if PACKING is None:
        tile = _tile(matrix, stride, first_row, rows, first, INPUTS, HEIGHT, WIDTH)
    else:
        row = tl.arange(0, HEIGHT)
        starts = matrix + first_row.to(tl.int64) * PACKING.row_words + row * PACKING.row_words
        tile = decoded_tile(starts, first_row + row < rows, first, INPUTS, WIDTH, PACKING)
    return tile


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x,
    x_stride,
    matrix,
    matrix_stride,
    bias,
    out,
    out_stride,
    rows,
    scale,
    limit,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    FACTOR_TYPE: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over tiles. A persistent program takes several, and loads for the next while it writes the last."""
    row_tiles, output_tiles = tl.cdiv(rows, TILE_ROWS), tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    wait_for_previous(CHAINED)
    for tile in tl.range(tl.program_id(0), row_tiles * output_tiles, tl.num_programs(0), flatten=PERSISTENT):
        patch = tile // output_tiles // _PATCH_TILES
        within = tile - patch * _PATCH_TILES * output_tiles
        height = tl.minimum(_PATCH_TILES, row_tiles - patch * _PATCH_TILES)
        first_row, first_column = (patch * _PATCH_TILES + within % height) * TILE_ROWS, within // height * TILE_OUTPUTS
        total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
        for first in range(0, INPUTS, TILE_INPUTS):
            some = _tile(x, x_stride, first_row, rows, first, INPUTS, TILE_ROWS, TILE_INPUTS)
            factors = _matrix_tile(
                matrix, matrix_stride, first_column, OUTPUTS, first, INPUTS, TILE_OUTPUTS, TILE_INPUTS, PACKING
            )
            total = tl.dot(some.to(FACTOR_TYPE), factors.to(FACTOR_TYPE).T, total, input_precision="ieee")
        let_next_start(CHAINED)
        row = first_row + tl.arange(0, TILE_ROWS)
        out_rows = out + row.to(tl.int64) * out_stride
        _write(total, bias, out_rows, row < rows, first_column, scale, limit, OUTPUTS, ACTIVATION, GATED, ACCUMULATE)


@triton.jit
def _listed_tile(tile, lists, list_stride, counts, COUNT: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """Its matrix, which is past the last if the lists do not make so many tiles, and its entries, padded with -1."""
    index = tl.arange(0, BLOCK)
    tiles = tl.cdiv(tl.load(counts + index, index < COUNT, 0), ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    matrix, place = tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    return matrix, tl.load(
        lists + matrix * list_stride + place, place < tl.load(counts + matrix, matrix < COUNT, 0), -1
    )


@triton.jit(do_not_specialize=["rows"])
def bundled_matmul(
    x,
    x_stride,
    choices,
    matrices,
    matrix_stride,
    biases,
    out,
    out_stride,
    lists,
    list_stride,
    counts,
    rows,
    limit,
    COUNT: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARED_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    FACTOR_TYPE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over tiles of outputs, and tiles of rows that share a matrix. `matrices` has the rows of all, end to end.

    The rows come from the lists of `experts.list_rows`. Without those, a part has one matrix for every row: the one
    of its own number, or the one that the step's only row has in `choices`.
    """
    first_column, tile = tl.program_id(0) * TILE_OUTPUTS, tl.program_id(1)
    wait_for_previous(CHAINED)
    if lists is None:
        part, row = (
            tile // tl.cdiv(rows, TILE_ROWS),
            tile % tl.cdiv(rows, TILE_ROWS) * TILE_ROWS + tl.arange(0, TILE_ROWS),
        )
        matrix, real = part if choices is None else tl.load(choices + part).to(tl.int32), row < rows
    else:
        matrix, entry = _listed_tile(tile, lists, list_stride, counts, COUNT, BLOCK_COUNT, TILE_ROWS)
        row, part, real = entry // PARTS, entry % PARTS, entry >= 0
    if matrix < COUNT:
        x_rows = x + row.to(tl.int64) * x_stride + (0 if SHARED_INPUT else part * INPUTS)
        first_output, end_output = matrix * OUTPUTS + first_column, (matrix + 1) * OUTPUTS
        total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
        for first in range(0, INPUTS, TILE_INPUTS):
            column = first + tl.arange(0, TILE_INPUTS)[None, :]
            some = tl.load(x_rows[:, None] + column, real[:, None] & (column < INPUTS), 0.0)
            factors = _matrix_tile(
                matrices, matrix_stride, first_output, end_output, first, INPUTS, TILE_OUTPUTS, TILE_INPUTS, PACKING
            )
            total = tl.dot(some.to(FACTOR_TYPE), factors.to(FACTOR_TYPE).T, total, input_precision="ieee")
        let_next_start(CHAINED)
        out_rows = out + row.to(tl.int64) * out_stride + part * (OUTPUTS // 2 if GATED else OUTPUTS)
        bias = None if biases is None else biases + matrix * OUTPUTS
        _write(total, bias, out_rows, real, first_column, 1.0, limit, OUTPUTS, ACTIVATION, GATED, False)
