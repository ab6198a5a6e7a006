"""The bytes of a LoRA adapter. They are the same for every backend, and a kernel needs only their address.

First comes a table with two int64 for each site of the graph: where its matrices begin, and its rank or 0. A site has a
scale in fp32 for each of its ranks, then `down` and then `up`, in bf16, as panels of [inputs / 2][PANEL outputs][2].
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from baton.backends.floats import Array, convert
from baton.backends.memory import SharedMemory

PANEL = 16
MAX_RANK = 512
_ALIGNMENT_BYTES = 64


class LowRank(NamedTuple):
    """up @ (scales * (down @ x)), in fp32. The scales stay apart, so that an adapter in bf16 is kept exactly."""

    down: Array
    scales: Array
    up: Array


def pack_adapter(sites: Iterable[LowRank | None]) -> tuple[SharedMemory, str]:
    """Returns its memory, and a digest of its values."""
    packed = [(len(site.scales), _site_bytes(site)) if site else (0, b"") for site in sites]
    table, offset = np.zeros((len(packed), 2), np.int64), len(_aligned(bytes(16 * len(packed))))
    for row, (rank, data) in zip(table, packed, strict=True):
        row[:], offset = (offset, rank), offset + len(data)
    memory = SharedMemory.create("adapter", offset)
    memory.commit_as_huge_pages()
    for start, data in zip([0, *table[:, 0]], [table.tobytes(), *(data for _, data in packed)], strict=True):
        memory.bytes[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return memory, xxhash.xxh3_128_hexdigest(memory.bytes[:offset].data)


def unpack_site(adapter: Array, site: int, inputs: int, outputs: int) -> LowRank | None:
    offset, rank = map(int, adapter[16 * site :][:16].view(np.int64))
    if not rank:
        return None
    ranks = _whole_panels(rank)
    scales, matrices = adapter[offset:][: 4 * ranks].view(np.float32), adapter[offset + 4 * ranks :].view(np.uint16)
    return LowRank(
        _matrix(matrices, rank, inputs),
        scales[:rank],
        _matrix(matrices[ranks * (inputs + inputs % 2) :], outputs, rank),
    )


def _site_bytes(site: LowRank) -> bytes:
    scales = np.pad(site.scales.astype(np.float32), (0, -len(site.scales) % PANEL))
    return _aligned(scales.tobytes() + _panels(site.down) + _panels(site.up))


def _panels(matrix: Array) -> bytes:
    padded = np.pad(convert(matrix, "float32", "bfloat16"), ((0, -len(matrix) % PANEL), (0, matrix.shape[1] % 2)))
    return padded.reshape(-1, PANEL, padded.shape[1] // 2, 2).swapaxes(1, 2).tobytes()


def _matrix(panels: Array, outputs: int, inputs: int) -> Array:
    pairs = -(-inputs // 2)
    padded = panels[: _whole_panels(outputs) * 2 * pairs].reshape(-1, pairs, PANEL, 2).swapaxes(1, 2)
    return convert(padded.reshape(-1, 2 * pairs)[:outputs, :inputs], "bfloat16", "float32")


def _whole_panels(count: int) -> int:
    return count + -count % PANEL


def _aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT_BYTES)
