"""Messages as length-prefixed MessagePack, decoded only into the types that the reader expects."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import msgspec

_HEADER_BYTES = 4
_MAX_FRAME_BYTES = 256 << 20
_ENCODER = msgspec.msgpack.Encoder()


def frame(message: object) -> bytes:
    body = _ENCODER.encode(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


def _body_size(header: bytes | bytearray) -> int:
    if (size := int.from_bytes(header)) > _MAX_FRAME_BYTES:
        raise ConnectionError(f"a frame of {size} bytes is past the limit")
    return size


async def receive_into(sock: socket.socket, memory: memoryview) -> None:
    while len(memory):
        count = await asyncio.get_running_loop().sock_recv_into(sock, memory)
        if not count:
            raise ConnectionError("the connection was closed")
        memory = memory[count:]


async def receive_bytes(sock: socket.socket, count: int) -> bytes:
    data = bytearray(count)
    await receive_into(sock, memoryview(data))
    return bytes(data)


async def receive_frame(sock: socket.socket, expected: Any) -> Any:
    body = await receive_bytes(sock, _body_size(await receive_bytes(sock, _HEADER_BYTES)))
    try:
        return msgspec.msgpack.decode(body, type=expected)
    except msgspec.DecodeError as error:
        raise ConnectionError(f"an unexpected message: {error}") from error


async def send_frame(sock: socket.socket, message: object) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, frame(message))


async def receive_fds(sock: socket.socket, count: int) -> list[int]:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())
    if not (fds := socket.recv_fds(sock, 1, count)[1]):
        raise ConnectionError("the connection was closed")
    return fds


class Link(asyncio.Protocol):
    """A stream of messages in both directions. What is sent before `attach` waits for it."""

    def __init__(self, expected: Any, on_message: Callable[[Any], object]) -> None:
        self.closed = asyncio.Event()
        self._decoder = msgspec.msgpack.Decoder(expected)
        self._on_message = on_message
        self._transport: asyncio.Transport | None = None
        self._unsent = bytearray()
        self._unread = bytearray()

    async def attach(self, sock: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, sock)

    def send(self, message: object) -> None:
        if self._transport is None:
            self._unsent += frame(message)
        elif not self._transport.is_closing():
            self._transport.write(frame(message))

    def close(self) -> None:
        self.closed.set()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self.closed.is_set():
            transport.abort()
            return
        transport.write(bytes(self._unsent))
        self._unsent.clear()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _HEADER_BYTES and not self.closed.is_set():
            try:
                end = _HEADER_BYTES + _body_size(unread[:_HEADER_BYTES])
                if len(unread) < end:
                    return
                message = self._decoder.decode(unread[_HEADER_BYTES:end])
            except (ConnectionError, msgspec.DecodeError):
                self.close()
                return
            del unread[:end]
            self._on_message(message)
