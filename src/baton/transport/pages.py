"""Copies pages from one worker to another. The receiver pulls, and only the receiver writes into its own pages.

Over TCP the sender streams the pages out of its pools. On one host it lends the pools themselves, and then only says
where each page lies. Either way a cancelled copy has stopped writing by the time that its task ends.
"""

import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from baton.core.state import Kind, Unit
from baton.transport.frames import receive_fds, receive_frame, send_frame

# Gives the local ids of parts of an export, or None if it does not hold them.
Locate = Callable[[str, list[Unit]], list[int] | None]
# A page or slot, by its pool and its id there.
Page = tuple[Kind, int]


class Pools(Protocol):
    """A worker's state, wherever it lies."""

    async def send(self, sock: socket.socket, pages: Sequence[Page]) -> None: ...

    async def receive(self, sock: socket.socket, pages: Sequence[Page]) -> None: ...

    def lend(self) -> tuple[list[int], bytes]:
        """File descriptors and handles for `borrow`."""

    async def borrow(self, fds: list[int], handles: bytes) -> Any:
        """Takes over `fds`, and returns the other worker's pools, for `copy`."""

    async def copy(self, lent: Any, pages: Sequence[tuple[Kind, int, int]]) -> None:
        """Each page is its pool, its id in `lent` and its id here."""


async def serve_pages(sock: socket.socket, pools: Pools, locate: Locate, *, lend: bool) -> None:
    """Answers one reader until it hangs up."""
    if lend:
        fds, handles = pools.lend()
        await send_frame(sock, (len(fds), handles))
        if fds:
            socket.send_fds(sock, [b"."], fds)
    while True:
        transfer, units = await receive_frame(sock, tuple[str, list[Unit]])
        sources = locate(transfer, units)
        await send_frame(sock, sources)
        if sources is not None and not lend:
            await pools.send(sock, [(kind, source) for (kind, _), source in zip(units, sources, strict=True)])


async def borrow_pools(sock: socket.socket, pools: Pools) -> Any:
    count, handles = await receive_frame(sock, tuple[int, bytes])
    return await pools.borrow(await receive_fds(sock, count) if count else [], handles)


async def pull_pages(
    sock: socket.socket, lent: Any, pools: Pools, transfer: str, units: list[Unit], destinations: list[int]
) -> None:
    await send_frame(sock, (transfer, units))
    sources = await receive_frame(sock, list[int] | None)
    if sources is None:
        raise ConnectionError("it no longer holds the pages")
    kinds = [kind for kind, _ in units]
    if lent is None:
        await pools.receive(sock, list(zip(kinds, destinations, strict=True)))
    else:
        await pools.copy(lent, list(zip(kinds, sources, destinations, strict=True)))
