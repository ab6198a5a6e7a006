"""Moves pages in and out of a device's pools, on a stream of its own so that steps go on meanwhile.

Each call returns only once its event has fired. So when it returns, the pages that it named can be reused.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from baton.backends.graph import Pool
from baton.backends.memory import SharedMemory
from baton.backends.torch.plain_ops import PlainOps
from baton.backends.torch.tensors import Tensors, upload
from baton.backends.weight import Array


class DevicePages:
    def __init__(self, tensors: Tensors, ops: PlainOps) -> None:
        self._tensors, self._ops = tensors, ops
        self._pools, self._device = tensors.pools, tensors.device
        self._on_gpu = self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if self._on_gpu else None
        self.unit_bytes = {pool: units.shape[1] for pool, units in self._pools.items()}

    def staging(self, pool: Pool, count: int) -> Array:
        """Pinned, so that the device copies to and from it by itself. PyTorch keeps such memory for reuse."""
        with self._side_stream():
            return np.asarray(torch.empty(count, self.unit_bytes[pool], dtype=torch.uint8, pin_memory=self._on_gpu))

    def read(self, pool: Pool, ids: Sequence[int], staged: Array) -> None:
        with self._side_stream():
            gathered = self._pools[pool].new_empty(staged.shape)
            self._ops.copy_units(self._pools[pool], self._ids(ids), gathered, None)
            torch.from_numpy(staged).copy_(gathered, non_blocking=True)

    def write(self, pool: Pool, ids: Sequence[int], staged: Array) -> None:
        with self._side_stream():
            arrived = torch.from_numpy(staged).to(self._device, non_blocking=True)
            self._ops.copy_units(arrived, None, self._pools[pool], self._ids(ids))

    def places(self) -> dict[Pool, tuple[int, int, int, int | None]]:
        """For each pool: its address, its size, that of a unit, and its GPU."""
        gpu = self._device.index if self._on_gpu else None
        return {pool: (one.data_ptr(), one.numel(), one.shape[1], gpu) for pool, one in self._pools.items()}

    def lend(self) -> tuple[list[int], bytes]:
        """File descriptors and handles, with which another process on this host can map the pools."""
        if not self._on_gpu:
            return [self._tensors.pool_memory[pool].fd for pool in sorted(self._pools)], b""
        # What torch.multiprocessing sends for a tensor, without its pickle.
        with self._side_stream():
            shares = [(self._pools[pool].untyped_storage()._share_cuda_()) for pool in sorted(self._pools)]
        return [], msgspec.msgpack.encode(shares)

    def borrow(self, fds: list[int], handles: bytes) -> dict[Pool, Tensor]:
        """Takes over `fds`."""
        if bool(handles) != self._on_gpu:
            raise ConnectionError("its pools are on another kind of device")
        if self._on_gpu:
            storages: list[Any] = [
                torch.UntypedStorage._new_shared_cuda(*one) for one in msgspec.msgpack.decode(handles)
            ]
            flat = [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in storages]
        else:
            flat = [torch.from_numpy(SharedMemory(fd, writable=True).bytes) for fd in fds]
        sizes = ((pool, self.unit_bytes[pool], data) for pool, data in zip(sorted(self._pools), flat, strict=True))
        return {pool: data[: len(data) // size * size].view(-1, size) for pool, size, data in sizes}

    def copy(self, lent: dict[Pool, Tensor], pages: Sequence[tuple[Pool, int, int]]) -> None:
        """Device to device. Each page is its pool, its id in `lent` and its id here."""
        with self._side_stream():
            for pool, source, destination in pages:
                self._pools[pool][destination].copy_(lent[pool][source], non_blocking=True)

    def _ids(self, ids: Sequence[int]) -> Tensor:
        return upload(np.array(ids, np.int32), self._device)

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.record_event().synchronize()
