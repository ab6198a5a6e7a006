"""Copies pages from one worker to another. The receiver pulls, and only the receiver writes into its own pages.

Over TCP the sender streams the pages out of its pools. On one host it lends the pools themselves, and then only says
where each page lies. Either way a cancelled copy has stopped writing by the time that its task ends.
"""

import asyncio
import mmap
import os
import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from baton.core.state import Kind, Unit
from baton.transport.frames import receive_fds, receive_frame, receive_into, send_frame

# The event loop gets a turn after this much, so a large copy delays no step and no message.
_SLICE_BYTES = 1 << 20

# Gives the local ids of parts of an export, or None if it does not hold them.
Locate = Callable[[str, list[Unit]], list[int] | None]


class PoolMemory(NamedTuple):
    fd: int
    data: memoryview
    unit_bytes: int

    def unit(self, index: int) -> memoryview:
        return self.data[index * self.unit_bytes : (index + 1) * self.unit_bytes]


Pools = Mapping[Kind, PoolMemory]


async def serve_pages(sock: socket.socket, pools: Pools, locate: Locate, *, lend: bool) -> None:
    """Answers one reader until it hangs up."""
    if lend:
        socket.send_fds(sock, [b"."], [pools[kind].fd for kind in sorted(pools)])
    while True:
        transfer, units = await receive_frame(sock, tuple[str, list[Unit]])
        sources = locate(transfer, units)
        await send_frame(sock, sources)
        if sources is not None and not lend:
            for (kind, _), source in zip(units, sources, strict=True):
                await asyncio.get_running_loop().sock_sendall(sock, pools[kind].unit(source))


async def borrow_pools(sock: socket.socket, pools: Pools) -> Pools:
    fds = await receive_fds(sock, len(pools))
    try:
        return {
            kind: PoolMemory(-1, memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ)), pools[kind].unit_bytes)
            for kind, fd in zip(sorted(pools), fds, strict=True)
        }
    finally:
        for fd in fds:
            os.close(fd)


async def pull_pages(
    sock: socket.socket, borrowed: Pools | None, pools: Pools, transfer: str, units: list[Unit], destinations: list[int]
) -> None:
    await send_frame(sock, (transfer, units))
    sources = await receive_frame(sock, list[int] | None)
    if sources is None:
        raise ConnectionError("it no longer holds the pages")
    for (kind, _), source, destination in zip(units, sources, destinations, strict=True):
        target = pools[kind].unit(destination)
        if borrowed is None:
            await receive_into(sock, target)
            continue
        # numpy lets go of the GIL while it copies.
        into, out_of = np.frombuffer(target, np.uint8), np.frombuffer(borrowed[kind].unit(source), np.uint8)
        for start in range(0, len(into), _SLICE_BYTES):
            into[start : start + _SLICE_BYTES] = out_of[start : start + _SLICE_BYTES]
            await asyncio.sleep(0)
