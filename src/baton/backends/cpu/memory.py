"""Memory that other processes on this host can map.

It has no name in any file system, so it is gone with the last process that holds it, however that ends.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref

import numpy as np

from baton.backends.weight import Array

HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25


class SharedMemory:
    """Owns `fd`. A page takes up memory only once it is written."""

    def __init__(self, fd: int, *, writable: bool) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd)
        self._mapping = mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        self._advise(mmap.MADV_HUGEPAGE)
        self.bytes: Array = np.frombuffer(self._mapping, np.uint8)

    @staticmethod
    def create(label: str, size_bytes: int) -> SharedMemory:
        fd = os.memfd_create(f"baton-{label}")
        os.ftruncate(fd, -(-size_bytes // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES)
        return SharedMemory(fd, writable=True)

    def commit_as_huge_pages(self) -> None:
        """Takes all the memory now. Unlike the usual advice, this works where shared huge pages are off by default."""
        # Collapsing skips a range with no page in it.
        self.bytes[::HUGE_PAGE_BYTES] = 0
        self._advise(_MADV_COLLAPSE)

    def _advise(self, advice: int) -> None:
        # Huge pages only add speed, and not every kernel has them.
        with contextlib.suppress(OSError):
            self._mapping.madvise(advice)
