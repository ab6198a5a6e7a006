"""Starts and ends the processes of one worker, and gives each its sockets."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from baton.backends.memory import SharedMemory, memory_file
from baton.backends.shards.shard import Team


class Wires(NamedTuple):
    """Between the first rank and one other."""

    steps: socket.socket
    calls: socket.socket
    # For the connections that other workers make to that rank.
    door: socket.socket


class Inheritance(NamedTuple):
    """What a rank's process is started with."""

    # Messages go over the first. The second lends memory, which a stream of messages cannot carry.
    parent: socket.socket
    borrower: socket.socket
    team: Team | None
    # The first rank has them for each other rank.
    wires: list[Wires]

    @property
    def fds(self) -> list[int]:
        sockets = self.parent, self.borrower, *(sock for some in self.wires for sock in some)
        return [*(sock.fileno() for sock in sockets), *([self.team.fd] if self.team else [])]

    def as_arguments(self) -> list[str]:
        return list(map(str, [*(self.team[:2] if self.team else (0, 1)), *self.fds]))

    @staticmethod
    def from_arguments(arguments: Sequence[str]) -> Inheritance:
        rank, size, *fds = map(int, arguments)
        team = Team(rank, size, fds.pop()) if size > 1 else None
        parent, borrower, *others = (socket.socket(fileno=fd) for fd in fds)
        parent.setblocking(False)
        borrower.setblocking(False)
        return Inheritance(parent, borrower, team, list(map(Wires, others[::3], others[1::3], others[2::3])))


class Process:
    """Starts at once and then waits for its setup, so that it can import while the model loads."""

    def __init__(self, team: Team | None, wires: list[Wires]) -> None:
        (self.sock, theirs), (self._lender, borrower) = socket.socketpair(), _packet_pair()
        self._lender.setblocking(False)
        given, module = Inheritance(theirs, borrower, team, wires), "follower" if team and team.rank else "process"
        with theirs, borrower:
            self._popen = start_module(f"baton.node.{module}", given.as_arguments(), given.fds)
        self.pid = self._popen.pid

    def lend(self, memories: Iterable[SharedMemory]) -> None:
        """Before the message that tells it to take their edition."""
        socket.send_fds(self._lender, [b"."], [memory.fd for memory in memories])

    def kill(self) -> None:
        self._popen.kill()

    @property
    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    def wait(self, patience_s: float | None) -> str:
        """Says how it ended."""
        try:
            code = self._popen.wait(patience_s)
        except subprocess.TimeoutExpired:
            return "it is stuck in the kernel"
        finally:
            self.sock.close()
            self._lender.close()
        return describe_exit(code)


def start_module(module: str, arguments: list[str], fds: list[int]) -> subprocess.Popen[bytes]:
    # It finds what this process finds, and uses none of the BLAS threads that numpy would start.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", module, *arguments]
    # In a session of its own, so that Ctrl-C reaches only the server, which then stops it in good order.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds, env=environment, start_new_session=True)


def describe_exit(code: int) -> str:
    return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}"


def start_ranks(size: int) -> list[Process]:
    if size == 1:
        return [Process(None, [])]
    with contextlib.ExitStack() as closing, contextlib.ExitStack() as undoing:
        closing.callback(os.close, fd := memory_file("team"))
        processes: list[Process] = []
        undoing.callback(end_ranks, processes)
        firsts, others = [], []
        for _ in range(size - 1):
            ends = zip(socket.socketpair(), socket.socketpair(), _packet_pair(), strict=True)
            first, other = (Wires(*map(closing.enter_context, some)) for some in ends)
            firsts.append(first)
            others.append([other])
        for rank, wires in enumerate([firsts, *others]):
            processes.append(Process(Team(rank, size, fd), wires))
        undoing.pop_all()
        return processes


def end_ranks(processes: Sequence[Process], patience_s: float | None = None) -> list[str]:
    """Kills those that still live, and says how each ended."""
    for process in processes:
        process.kill()
    return [process.wait(patience_s) for process in processes]


@contextlib.contextmanager
def early_workers(sizes: Iterable[int]) -> Iterator[list[list[Process]]]:
    """The ranks of each. They are ended if the block fails."""
    workers: list[list[Process]] = []
    try:
        workers.extend(map(start_ranks, sizes))
        yield workers
    except BaseException:
        for processes in workers:
            end_ranks(processes)
        raise


def _packet_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)
