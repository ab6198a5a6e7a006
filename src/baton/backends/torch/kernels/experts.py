"""Chooses each row's experts, lists each expert's rows, and adds up what they gave."""

import triton
import triton.language as tl

from baton.backends.torch.kernels.activations import activate
from baton.backends.torch.kernels.chain import let_next_start, wait_for_previous

# Every key is kept within it, so that only an expert that cannot be chosen has minus infinity.
_LARGEST_KEY = tl.constexpr(1e30)


@triton.jit
def _in_kept_groups(keys, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """`keys` has a row for each group."""
    group, member = tl.arange(0, keys.shape[0]), tl.arange(0, keys.shape[1])[None, :]
    highest, place = tl.max(keys, 1, return_indices=True)
    second = tl.max(tl.where(member == place[:, None], -_LARGEST_KEY, keys), 1)
    sums = highest + tl.where(second > -_LARGEST_KEY, second, 0.0)
    own, other = sums[:, None], sums[None, :]
    ahead = (other > own) | ((other == own) & (group[None, :] < group[:, None]))
    return tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < KEPT, keys, float("-inf"))


@triton.jit
def route(
    logits,
    logits_stride,
    out,
    out_stride,
    bias,
    expert_scales,
    epsilon,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZED: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over rows."""
    let_next_start(CHAINED)
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    group, member = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_MEMBERS)[None, :]
    exists = (group < GROUPS) & (member < EXPERTS // GROUPS)
    expert = tl.where(exists, group * (EXPERTS // GROUPS) + member, EXPERTS)
    shifts = 0.0 if bias is None else tl.load(bias + expert, exists, 0.0)
    wait_for_previous(CHAINED)
    scores = tl.load(logits + row * logits_stride + expert, exists, float("-inf"))
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = activate(scores, "sigmoid")
    keys = scores + shifts
    keys = tl.where(keys > -_LARGEST_KEY, tl.minimum(keys, _LARGEST_KEY), -_LARGEST_KEY)
    keys = tl.where(exists, keys, float("-inf"))
    if KEPT_GROUPS < GROUPS:
        keys = _in_kept_groups(keys, GROUPS, KEPT_GROUPS)
    choices, weights = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for turn in tl.static_range(TOP_K):
        choice = tl.min(tl.where(keys == tl.max(keys), expert, EXPERTS))
        keys, choices = tl.where(expert == choice, float("-inf"), keys), tl.where(part == turn, choice, choices)
        weights = tl.where(part == turn, tl.sum(tl.where(expert == choice, scores, 0.0)), weights)
    if NORMALIZED:
        weights /= tl.sum(weights) + epsilon
    if expert_scales is not None:
        weights *= tl.load(expert_scales + choices)
    tl.store(out + row * out_stride + part, choices.to(tl.float32), part < TOP_K)
    tl.store(out + row * out_stride + TOP_K + part, weights, part < TOP_K)


@triton.jit(do_not_specialize=["rows"])
def list_rows(
    choices,
    choices_stride,
    row_spans,
    lists,
    list_stride,
    counts,
    rows,
    PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over experts. Each has a list of its own with room for every row, so none needs to know another's count.

    An entry is row * PARTS + part. A row that only pads the step has no span, and is in no list.
    """
    let_next_start(CHAINED)
    expert, part, count = tl.program_id(0), tl.arange(0, BLOCK_PARTS)[None, :], 0
    wait_for_previous(CHAINED)
    for first in range(0, rows, BLOCK_ROWS):
        row = first + tl.arange(0, BLOCK_ROWS)
        chosen = tl.load(choices + row[:, None] * choices_stride + part, (row < rows)[:, None] & (part < PARTS), -1.0)
        own_part = tl.max(tl.where(chosen == expert, part, -1), 1)
        if row_spans is not None:
            own_part = tl.where(tl.load(row_spans + row, row < rows, -1) >= 0, own_part, -1)
        listed = (own_part >= 0).to(tl.int32)
        tl.store(lists + expert * list_stride + count + tl.cumsum(listed, 0) - 1, row * PARTS + own_part, listed > 0)
        count += tl.sum(listed)
    tl.store(counts + expert, count)


@triton.jit
def weighted_sum(
    x,
    x_stride,
    weights,
    weights_stride,
    out,
    out_stride,
    scale,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over rows and blocks of columns."""
    let_next_start(CHAINED)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, total = column < WIDTH, tl.zeros([BLOCK], tl.float32)
    wait_for_previous(CHAINED)
    for part in tl.static_range(PARTS):
        weight = tl.load(weights + row * weights_stride + part)
        total += weight * tl.load(x + row * x_stride + part * WIDTH + column, mask, 0.0)
    total *= scale
    if ACCUMULATE:
        total += tl.load(out + row * out_stride + column, mask, 0.0)
        tl.debug_barrier()
    tl.store(out + row * out_stride + column, total, mask)
