"""How a worker on another host reaches its router: an HTTP upgrade, the handshake, and a request to join."""

import asyncio
import re
import socket
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

from baton.core.errors import StartupError
from baton.protocol.control import Join, JoinReply
from baton.transport.frames import receive_bytes, receive_frame, send_frame
from baton.transport.handshake import RefusedError, shake_hands
from baton.transport.sockets import connect

UPGRADE_HEADER = b"upgrade", b"baton"
# A worker says which of a router's fronts it wants, and is told how many there are.
FRONT_HEADER = b"baton-front"
SWITCHING = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: baton\r\nBaton-Fronts: %d\r\n\r\n"
# For a worker that would join only one. It logs the first line.
TOO_OLD = b"HTTP/1.1 426 This worker is too old for --api-server-count\r\nContent-Length: 0\r\n\r\n"
JOIN_DEADLINE_S = 10.0
_MOST_HEADER_BYTES = 8192


class RouterAddress(NamedTuple):
    host: str
    port: int
    # Otherwise the port is for workers alone.
    speaks_http: bool = True
    # One of those that the host resolves to.
    ip: str = ""
    # With --api-server-count, each is a router of its own.
    front: int = 0

    def __str__(self) -> str:
        host = self.ip or self.host
        place = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        return f"{place} (front {self.front})" if self.front else place

    @staticmethod
    def parse(url: str) -> "RouterAddress":
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme != "http" or not parts.hostname or not parts.hostname.encode("idna"):
                raise ValueError("give it as http://HOST:PORT")
            return RouterAddress(parts.hostname, parts.port or 80)
        except ValueError as error:
            raise StartupError(f"--router {url!r} is not valid: {error}") from error


async def resolve(address: RouterAddress) -> list[RouterAddress]:
    found = await asyncio.get_running_loop().getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    return [address._replace(ip=str(place[0])) for *_, place in found]


async def reach_router(
    address: RouterAddress, secret: bytes, on_fronts: Callable[[int], object] = bool
) -> tuple[socket.socket, str]:
    """With the router's id. Raises RefusedError if trying again is no use, and otherwise OSError.

    `on_fronts` is told how many fronts there are at the address.
    """
    sock = await connect((address.ip or address.host, address.port))
    try:
        fronts = await _upgrade(sock, address) if address.speaks_http else 1
        router_id = await greet_router(sock, secret)
    except BaseException:
        sock.close()
        raise
    on_fronts(fronts)
    return sock, router_id


async def greet_router(sock: socket.socket, secret: bytes) -> str:
    await shake_hands(sock, secret, dialled=True)
    async with asyncio.timeout(JOIN_DEADLINE_S):
        router_id: str = await receive_frame(sock, str)
    return router_id


async def ask_to_join(sock: socket.socket, join: Join) -> None:
    async with asyncio.timeout(JOIN_DEADLINE_S):
        await send_frame(sock, join)
        reply = await receive_frame(sock, JoinReply)
    if reply.refusal:
        raise (ConnectionError if reply.may_retry else RefusedError)(reply.refusal)


async def _upgrade(sock: socket.socket, address: RouterAddress) -> int:
    host = f"[{address.host}]" if ":" in address.host else address.host.encode("idna").decode()
    request = f"GET /cluster HTTP/1.1\r\nHost: {host}:{address.port}\r\nConnection: Upgrade\r\nUpgrade: baton\r\n"
    request += f"{FRONT_HEADER.decode()}: {address.front}\r\n\r\n"
    head = b""
    async with asyncio.timeout(JOIN_DEADLINE_S):
        await asyncio.get_running_loop().sock_sendall(sock, request.encode())
        # A byte at a time, because the handshake follows at once.
        while not head.endswith(b"\r\n\r\n") and len(head) < _MOST_HEADER_BYTES:
            head += await receive_bytes(sock, 1)
    if (status := head[9:12]) != b"101":
        # A proxy answers with a 5xx while the router behind it is down.
        kind = ConnectionError if status.startswith(b"5") else RefusedError
        raise kind(f"it is not a `baton router`: it answered {head.splitlines()[0][:60].decode('latin-1')!r}")
    return int(found[1]) if (found := re.search(rb"(?i)\nbaton-fronts: ([1-9]\d{0,2})\r", head)) else 1
