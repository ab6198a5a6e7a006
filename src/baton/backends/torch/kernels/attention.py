"""Ragged, paged attention over fp16 keys and values, with grouped heads and windows.

A layer's part of a page is its keys as [token][head][dim], and then its values. A span is a row of `Batch.spans`.
"""

import triton
import triton.language as tl

from baton.backends.executor import SPAN_FIELDS

_FIELDS = tl.constexpr(SPAN_FIELDS)
# The top score of a row that has seen nothing yet. It is finite, so that subtracting it gives no NaN.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _to_half(x):
    # Saturated, because an infinity would turn the zero weight of a masked position into NaN.
    return tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x)).to(tl.float16)


@triton.jit
def _page_table(spans, span, pages, WINDOW: tl.constexpr):
    return pages + tl.load(spans + span * _FIELDS + (4 if WINDOW else 3))


@triton.jit
def _first_seen(position, WINDOW: tl.constexpr):
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def write_tokens(
    k,
    k_stride,
    v,
    v_stride,
    pool,
    page_stride,
    positions,
    row_spans,
    spans,
    pages,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    span, position, mask = tl.load(row_spans + row), tl.load(positions + row), column < WIDTH
    # A row that only pads the step has no span.
    if span >= 0:
        page = tl.load(_page_table(spans, span, pages, WINDOW) + position // PAGE).to(tl.int64)
        keys = pool + page * page_stride + position % PAGE * WIDTH + column
        tl.store(keys, _to_half(tl.load(k + row * k_stride + column, mask, 0.0)), mask)
        tl.store(keys + PAGE * WIDTH, _to_half(tl.load(v + row * v_stride + column, mask, 0.0)), mask)


@triton.jit
def _attend_split(
    queries,
    positions,
    head_pool,
    page_stride,
    table,
    split,
    begin,
    end,
    scale,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE: tl.constexpr,
):
    """A tile that a row cannot see leaves that row's sums exactly as they were."""
    top = tl.full([queries.shape[0]], _NO_SCORE, tl.float32)
    weight, mixed = tl.zeros([queries.shape[0]], tl.float32), tl.zeros(queries.shape, tl.float32)
    dim = tl.arange(0, queries.shape[1])[None, :]
    for first in range(tl.maximum(split * SPLIT, begin // TILE * TILE), tl.minimum((split + 1) * SPLIT, end), TILE):
        at = first + tl.arange(0, TILE)
        live = (at >= begin) & (at < end)
        page = tl.load(table + at // PAGE, live, 0).to(tl.int64)
        places, mask = (head_pool + page * page_stride + at % PAGE * WIDTH)[:, None] + dim, live[:, None] & (dim < DIM)
        keys = tl.load(places, mask, 0.0).to(queries.dtype)
        seen = (at[None, :] <= positions[:, None]) & (at[None, :] >= _first_seen(positions, WINDOW)[:, None])
        scores = tl.where(seen, tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(places + PAGE * WIDTH, mask, 0.0).to(queries.dtype)
        mixed = tl.dot(weights.to(queries.dtype), values, mixed * kept[:, None], input_precision="ieee")
        top, weight = new_top, weight * kept + tl.sum(weights, 1)
    return top, weight, mixed


@triton.jit
def _merge(top, weight, mixed, part_top, part_weight, part_mixed):
    new_top = tl.maximum(top, part_top)
    kept, added = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, weight * kept + part_weight * added, mixed * kept[:, None] + part_mixed * added[:, None]


@triton.jit
def _span_of_block(spans, span_count, block, TOKENS: tl.constexpr):
    """Span i has the blocks from first_row // TOKENS + i on, which is always enough."""
    low, high = span_count * 0, span_count
    while high - low > 1:
        middle = (low + high) // 2
        begun = tl.load(spans + middle * _FIELDS) // TOKENS + middle <= block
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low


@triton.jit(do_not_specialize=["span_count"])
def attend(
    q,
    q_stride,
    out,
    out_stride,
    pool,
    page_stride,
    spans,
    span_count,
    pages,
    partials,
    max_splits,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    PRECISE: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Over blocks of tokens and KV heads. A block has a row for each of its tokens and each query head of the group.

    With `partials`, each span is one token, a third axis shares out its splits, and `merge_splits` finishes.
    """
    TOKENS: tl.constexpr = ROWS // GROUP
    WIDTH: tl.constexpr = HEADS // GROUP * DIM
    if partials is None:
        span = _span_of_block(spans, span_count, tl.program_id(0), TOKENS)
        offset = (tl.program_id(0) - tl.load(spans + span * _FIELDS) // TOKENS - span) * TOKENS
    else:
        span, offset = tl.program_id(0), 0
    first_row, start = tl.load(spans + span * _FIELDS) + offset, tl.load(spans + span * _FIELDS + 1) + offset
    count = tl.minimum(tl.load(spans + span * _FIELDS + 2) - offset, TOKENS)
    if count > 0:
        token, head = tl.arange(0, ROWS) // GROUP, tl.program_id(1) * GROUP + tl.arange(0, ROWS) % GROUP
        row, dim = (first_row + token).to(tl.int64), tl.arange(0, BLOCK)[None, :]
        mask = (token < count)[:, None] & (dim < DIM)
        queries = tl.load((q + row * q_stride + head * DIM)[:, None] + dim, mask, 0.0)
        if not PRECISE:
            queries = _to_half(queries)
        positions, begin, end = start + tl.minimum(token, count - 1), _first_seen(start, WINDOW), start + count
        head_pool, table = pool + tl.program_id(1) * DIM, _page_table(spans, span, pages, WINDOW)
        top = tl.full([ROWS], _NO_SCORE, tl.float32)
        weight, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
        for split in range(begin // SPLIT + tl.program_id(2), (end + SPLIT - 1) // SPLIT, tl.num_programs(2)):
            part_top, part_weight, part_mixed = _attend_split(
                queries,
                positions,
                head_pool,
                page_stride,
                table,
                split,
                begin,
                end,
                scale,
                DIM,
                WIDTH,
                PAGE,
                WINDOW,
                SPLIT,
                TILE,
            )
            if partials is None:
                top, weight, mixed = _merge(top, weight, mixed, part_top, part_weight, part_mixed)
            else:
                part = partials + ((span * HEADS + head) * max_splits + split).to(tl.int64) * (DIM + 2)
                tl.store(part[:, None] + dim, part_mixed, mask)
                tl.store(part + DIM, part_top, token < count)
                tl.store(part + DIM + 1, part_weight, token < count)
        if partials is None:
            tl.store((out + row * out_stride + head * DIM)[:, None] + dim, mixed / weight[:, None], mask)


@triton.jit
def merge_splits(
    out,
    out_stride,
    spans,
    partials,
    max_splits,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Over spans and query heads."""
    span, head, dim = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1), tl.arange(0, BLOCK)[None, :]
    row, position = tl.load(spans + span * _FIELDS), tl.load(spans + span * _FIELDS + 1)
    if tl.load(spans + span * _FIELDS + 2) > 0:
        top, weight, mixed = (
            tl.full([1], _NO_SCORE, tl.float32),
            tl.zeros([1], tl.float32),
            tl.zeros([1, BLOCK], tl.float32),
        )
        for split in range(_first_seen(position, WINDOW) // SPLIT, position // SPLIT + 1):
            part = partials + ((span * HEADS + head) * max_splits + split).to(tl.int64) * (DIM + 2)
            part_mixed = tl.load(part[:, None] + dim, dim < DIM, 0.0)
            top, weight, mixed = _merge(top, weight, mixed, tl.load(part + DIM), tl.load(part + DIM + 1), part_mixed)
        tl.store((out + row * out_stride + head * DIM)[:, None] + dim, mixed / weight[:, None], dim < DIM)
