"""Accepts the port's connections, and deals them to the fronts in turn.

If the fronts accepted for themselves, the first to wake would take nearly all. With SO_REUSEPORT, the connections in
the queue of a front that dies or freezes would be lost.
"""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Sequence

from baton.engine.census import Account
from baton.serve.fronts.keeper import Keeper

_RETRY_S = 0.01


class Dealer:
    def __init__(self, listener: socket.socket, keepers: Sequence[Keeper], *, needs_workers: bool) -> None:
        """With `needs_workers`, a connection rather waits than goes to a front that has yet to have any."""
        self._listener, self._needs_workers = listener, needs_workers
        # The next in turn comes first.
        self._keepers = list(keepers)
        self._in_hand: deque[socket.socket] = deque()
        self._retry: asyncio.TimerHandle | None = None

    def open(self) -> None:
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        if self._retry:
            self._retry.cancel()
        for sock in (self._listener, *self._in_hand):
            sock.close()

    def deal(self, client: socket.socket) -> None:
        self._in_hand.append(client)
        if not self._retry:
            self._empty_hand()

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:
            self._pause()
        else:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.deal(client)

    def _empty_hand(self) -> None:
        while self._in_hand and self._give(self._in_hand[0]):
            self._in_hand.popleft()
        if self._in_hand:
            self._pause()

    def _give(self, client: socket.socket) -> bool:
        able = [
            one for one in self._keepers if one.account and (one.account.has_had_workers or not self._needs_workers)
        ]
        best = max(map(_fitness, able), default=None)
        for keeper in (one for one in able if _fitness(one) == best):
            with contextlib.suppress(OSError):
                keeper.give_client(client)
                self._keepers.remove(keeper)
                self._keepers.append(keeper)
                return True
        return False

    def _pause(self) -> None:
        """New connections wait in the kernel meanwhile."""
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self._resume)

    def _resume(self) -> None:
        self._retry = None
        self.open()
        self._empty_hand()


def _fitness(keeper: Keeper) -> tuple[bool, bool, bool, int]:
    """A front that would refuse a request is worse than one that is slow."""
    account = keeper.account or Account()
    return not account.is_stopping, account.has_had_workers, not keeper.is_late, len(account.workers)
