"""Passes open connections from one process to another."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator

_NOTE_BYTES = 8


def door_pair() -> tuple["Door", "Door"]:
    one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
    return Door(one), Door(other)


class Door:
    """One end. Each connection comes with a number, and goes to just one of the processes that hold the other end."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(False)

    def put(self, connection: socket.socket, number: int = 0) -> None:
        """Closes this process's copy. Raises OSError, and leaves it open, if too many are waiting."""
        socket.send_fds(self.sock, [number.to_bytes(_NOTE_BYTES)], [connection.fileno()])
        connection.close()

    def first_number(self) -> int | None:
        """Of the connection that has waited longest to be taken here."""
        with contextlib.suppress(OSError):
            return int.from_bytes(self.sock.recv(_NOTE_BYTES, socket.MSG_PEEK))
        return None

    def take_all(self) -> Iterator[tuple[socket.socket, int]]:
        with contextlib.suppress(OSError):
            while (message := socket.recv_fds(self.sock, _NOTE_BYTES, 1))[0]:
                # There is none if this process is out of descriptors.
                for fd in message[1]:
                    (connection := socket.socket(fileno=fd)).setblocking(False)
                    yield connection, int.from_bytes(message[0])

    def attend(self, on_connection: Callable[[socket.socket, int], object]) -> None:
        def take() -> None:
            for connection, number in self.take_all():
                on_connection(connection, number)

        asyncio.get_running_loop().add_reader(self.sock.fileno(), take)

    def close(self) -> None:
        if self.sock.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self.sock.fileno())
            self.sock.close()
