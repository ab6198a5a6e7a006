"""Memory that other processes on this host can map.

It has no name in any file system, so it is gone with the last process that holds it, however that ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref

import numpy as np

from baton.backends.weight import Array

HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE, _MAP_FIXED, _MAP_NORESERVE = 25, 0x10, 0x4000
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mmap.restype = ctypes.c_void_p


class SharedMemory:
    """Owns `fd`. A page takes up memory only once it is written."""

    def __init__(self, fd: int, *, writable: bool) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd)
        size_bytes = os.fstat(fd).st_size
        # Huge pages need an aligned address, which `mmap` cannot ask for. So the file is laid over a part of a
        # larger mapping, which reserves the addresses and in the end frees them.
        self._mapping = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        reserved = np.frombuffer(self._mapping, np.uint8)
        self._start = -reserved.ctypes.data % HUGE_PAGE_BYTES
        self.bytes: Array = reserved[self._start : self._start + size_bytes]
        self.bytes.flags.writeable = writable
        address, protection = self.bytes.ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE * writable
        if _libc.mmap(address, size_bytes, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._advise(mmap.MADV_HUGEPAGE)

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
            self._mapping.madvise(advice, self._start, len(self.bytes))
