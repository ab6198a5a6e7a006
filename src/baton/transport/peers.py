"""A worker's connections to other workers. Pages have connections of their own, so they never delay a renewal."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Literal

from baton.core.state import Unit
from baton.handoff.messages import Peer, PeerMessage
from baton.transport.frames import Link, receive_frame, send_frame
from baton.transport.handshake import shake_hands
from baton.transport.pages import Locate, Pools, borrow_pools, pull_pages, serve_pages

Transport = Literal["auto", "shm", "tcp"]
_Purpose = Literal["messages", "stream pages", "lend pages"]
_ACCEPT_RETRY_S = 0.5
# Each saves a copy its handshake, but may keep a mapping of the sender's pools.
_MAX_IDLE_READERS = 4


@dataclass
class _Contact:
    link: Link
    # Connections for pages that no copy is using, each with the sender's pools if it lent them.
    idle_readers: list[tuple[socket.socket, Any]] = field(default_factory=list)


class Peers:
    def __init__(
        self,
        name: str,
        secret: bytes,
        transport: Transport,
        pools: Pools,
        *,
        on_message: Callable[[Peer, PeerMessage], object],
        on_lost: Callable[[str], object],
        locate: Locate,
    ) -> None:
        self._secret = secret
        self._transport = transport
        self._pools = pools
        self._on_message, self._on_lost, self._locate = on_message, on_lost, locate
        self._contacts: dict[str, _Contact] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # In the abstract namespace, which leaves no file behind.
        unix_address = f"\0baton-{secrets.token_hex(12)}"
        tcp, unix = socket.create_server(("127.0.0.1", 0)), socket.create_server(unix_address, family=socket.AF_UNIX)
        self.address = Peer(name, tcp.getsockname(), unix_address)
        for listener in (tcp, unix):
            self._spawn(self._accept(listener))

    def send(self, peer: Peer, message: PeerMessage) -> None:
        """Never waits. If the message cannot be delivered, the peer is reported lost."""
        if peer.name not in self._contacts:
            if peer.tcp_address is None:
                return
            self._spawn(self._converse(peer, self._add_contact(peer), None))
        self._contacts[peer.name].link.send(message)

    async def pull(self, sender: Peer, transfer: str, units: list[Unit], destinations: list[int]) -> None:
        """Raises OSError if the pages did not all arrive."""
        if (contact := self._contacts.get(sender.name)) is None:
            raise ConnectionError("the link broke")
        sock, borrowed = contact.idle_readers.pop() if contact.idle_readers else await self._dial(sender, True)
        try:
            await pull_pages(sock, borrowed, self._pools, transfer, units, destinations)
        except BaseException:
            # Nothing says how much of the answer is still on its way.
            sock.close()
            raise
        if contact.link.closed.is_set() or len(contact.idle_readers) >= _MAX_IDLE_READERS:
            sock.close()
        else:
            contact.idle_readers.append((sock, borrowed))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _add_contact(self, peer: Peer) -> _Contact:
        contact = self._contacts[peer.name] = _Contact(Link(PeerMessage, lambda m: self._on_message(peer, m)))
        return contact

    async def _converse(self, peer: Peer, contact: _Contact, sock: socket.socket | None) -> None:
        try:
            with contextlib.suppress(OSError):
                await contact.link.attach(sock or (await self._dial(peer, False))[0])
                await contact.link.closed.wait()
        finally:
            contact.link.close()
            for reader, _ in contact.idle_readers:
                reader.close()
        # When both sides dial at once, the later link takes the earlier one's place.
        if self._contacts.get(peer.name) is contact:
            del self._contacts[peer.name]
            self._on_lost(peer.name)

    async def _dial(self, peer: Peer, for_pages: bool) -> tuple[socket.socket, Any]:
        """With the peer's pools, if it lent them."""
        if self._transport != "tcp":
            try:
                return await self._connect(socket.AF_UNIX, peer.unix_address, "lend pages" if for_pages else "messages")
            except OSError:
                if self._transport == "shm":
                    raise
        return await self._connect(socket.AF_INET, peer.tcp_address, "stream pages" if for_pages else "messages")

    async def _connect(
        self, family: socket.AddressFamily, address: Any, purpose: _Purpose
    ) -> tuple[socket.socket, Any]:
        if address is None:
            raise ConnectionError("it has no such address")
        sock = _prepared(socket.socket(family))
        try:
            await asyncio.get_running_loop().sock_connect(sock, address)
            await shake_hands(sock, self._secret, dialled=True)
            await send_frame(sock, (self.address.name, purpose))
            return sock, await borrow_pools(sock, self._pools) if purpose == "lend pages" else None
        except BaseException:
            sock.close()
            raise

    async def _accept(self, listener: socket.socket) -> None:
        with _prepared(listener):
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    await asyncio.sleep(_ACCEPT_RETRY_S)
                else:
                    self._spawn(self._answer(_prepared(sock)))

    async def _answer(self, sock: socket.socket) -> None:
        # A device that fails raises RuntimeError. The reader sees the connection close, and goes elsewhere.
        with sock, contextlib.suppress(OSError, RuntimeError):
            await shake_hands(sock, self._secret, dialled=False)
            name, purpose = await receive_frame(sock, tuple[str, _Purpose])
            if purpose == "messages":
                await self._converse(Peer(name), self._add_contact(Peer(name)), socket.socket(fileno=sock.detach()))
            else:
                await serve_pages(sock, self._pools, self._locate, lend=purpose == "lend pages")


def _prepared(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
