"""Each row through the low-rank matrices of its own adapter, which lie as `backends/adapters.py` says.

There is a program for each row. Of a tile's rows that share an adapter, the first does the work of all.
"""

import triton
import triton.language as tl

from baton.backends.adapters import MAX_RANK, PANEL
from baton.backends.torch.kernels.chain import let_next_start, wait_for_previous

_PANEL, _MAX_RANK, _TILE_ROWS = tl.constexpr(PANEL), tl.constexpr(MAX_RANK), tl.constexpr(16)


@triton.jit
def _work(row_adapters, rows, site):
    """The tile's rows, which of them are this program's, where their site begins, and its rank. 0 is no work."""
    row = tl.program_id(0)
    tile = row // _TILE_ROWS * _TILE_ROWS + tl.arange(0, _TILE_ROWS)
    adapter = tl.load(row_adapters + row)
    own = tl.load(row_adapters + tile, tile < rows, 0) == adapter
    leads = (adapter != 0) & (tl.min(tl.where(own, tile, rows)) == row)
    entry = adapter.to(tl.pointer_type(tl.int64)) + 2 * site
    start, rank = adapter + tl.load(entry, leads, 0), tl.load(entry + 1, leads, 0).to(tl.int32)
    return tile[:, None].to(tl.int64), own[:, None], start, rank


@triton.jit
def _weights(panels, k, output, inputs, outputs):
    """In fp32."""
    places = panels + ((output // _PANEL * tl.cdiv(inputs, 2) + k // 2) * _PANEL + output % _PANEL) * 2 + k % 2
    return (tl.load(places, (k < inputs) & (output < outputs), 0).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows", "site"])
def down(
    x, x_stride, narrow, row_adapters, rows, site, INPUTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    let_next_start(CHAINED)
    tile, own, start, rank = _work(row_adapters, rows, site)
    scales, lane = start.to(tl.pointer_type(tl.float32)), tl.arange(0, _PANEL)[None, :]
    panels = (start + 4 * tl.cdiv(rank, _PANEL) * _PANEL).to(tl.pointer_type(tl.uint16))
    wait_for_previous(CHAINED)
    for column in range(0, rank, _PANEL):
        sums = tl.zeros((_TILE_ROWS, _PANEL), tl.float32)
        for first in range(0, INPUTS, BLOCK):
            k = first + tl.arange(0, BLOCK)
            inputs = tl.load(x + tile * x_stride + k[None, :], own & (k[None, :] < INPUTS), 0.0)
            weights = _weights(panels, k[:, None], column + lane, INPUTS, rank)
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")
        tl.store(narrow + tile * _MAX_RANK + column + lane, sums * tl.load(scales + column + lane), own)


@triton.jit(do_not_specialize=["rows", "site"])
def up(
    out,
    out_stride,
    narrow,
    row_adapters,
    rows,
    site,
    scale,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Over rows and blocks of outputs."""
    let_next_start(CHAINED)
    tile, own, start, rank = _work(row_adapters, rows, site)
    panels = (start + (4 + 2 * (INPUTS + INPUTS % 2)) * tl.cdiv(rank, _PANEL) * _PANEL).to(tl.pointer_type(tl.uint16))
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_previous(CHAINED)
    if rank > 0:
        sums = tl.zeros((_TILE_ROWS, BLOCK), tl.float32)
        for first in range(0, rank, _PANEL):
            k = first + tl.arange(0, _PANEL)
            inputs = tl.load(narrow + tile * _MAX_RANK + k[None, :], own, 0.0)
            sums = tl.dot(inputs, _weights(panels, k[:, None], output, rank, OUTPUTS), sums, input_precision="ieee")
        places, mask = out + tile * out_stride + output, own & (output < OUTPUTS)
        tl.store(places, tl.load(places, mask) + sums * scale, mask)
