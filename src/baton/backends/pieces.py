"""Reads weights a piece at a time, so that loading takes little memory beside its result, however large a tensor is."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from baton.backends.graph import WeightSpec
from baton.backends.weight import Array

# Small enough that the allocator reuses a piece's memory for the next, and large enough to keep all threads packing.
PIECE_VALUES = 1 << 22
_READERS = 4


class Piece(NamedTuple):
    weight: int
    # Of its first axis. One expert is never split, so it may exceed `PIECE_VALUES`.
    some: slice
    values: int


def pieces_of(specs: Sequence[WeightSpec]) -> Iterator[Piece]:
    for index, spec in enumerate(specs):
        length, inner = spec.shape[0], math.prod(spec.shape[1:])
        # A power of two, so that pieces end where the panels of a packed matrix do.
        step = 1 << max(0, (PIECE_VALUES // inner).bit_length() - 1)
        for start in range(0, length, step):
            stop = min(start + step, length)
            yield Piece(index, slice(start, stop), (stop - start) * inner)


def read_ahead(pieces: Iterable[Piece], read: Callable[[Piece], Array]) -> Generator[tuple[Piece, Array], None, None]:
    """In order. While the caller packs one piece, the next few are read, or only the next one if they are large."""
    queue: deque[tuple[Piece, Future[Array]]] = deque()
    with ThreadPoolExecutor(_READERS, "reader") as readers:
        for piece in pieces:
            # The new piece begins once there is room for it, and before those that made the room are packed.
            ready = []
            while queue and piece.values + sum(one.values for one, _ in queue) > _READERS * PIECE_VALUES:
                ready.append((queue[0][0], queue.popleft()[1].result()))
            queue.append((piece, readers.submit(read, piece)))
            yield from ready
        while queue:
            yield queue[0][0], queue.popleft()[1].result()
