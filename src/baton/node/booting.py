"""How each of a worker's processes begins and ends."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Protocol

import uvloop

from baton.backends.numa import allocate_on_node
from baton.deploy.setup import WorkerSetup
from baton.node.hide_torch import hide_torch
from baton.node.launching import Inheritance
from baton.protocol.control import Goodbye
from baton.telemetry.logs import configure_log
from baton.transport.frames import frame, receive_frame

_PR_SET_PDEATHSIG = 1


class Rank(Protocol):
    async def serve(self, sock: socket.socket) -> None:
        """Returns when its parent has hung up."""


def die_with_parent() -> None:
    """A closed link ends a process too, but not one that is frozen."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def boot(start: Callable[[WorkerSetup, Inheritance], Rank]) -> None:
    die_with_parent()
    with contextlib.suppress(ConnectionError):
        uvloop.run(_run(start, Inheritance.from_arguments(sys.argv[1:])))


async def _run(start: Callable[[WorkerSetup, Inheritance], Rank], given: Inheritance) -> None:
    setup: WorkerSetup = await receive_frame(given.parent, WorkerSetup)
    rank = given.team.rank if given.team else 0
    configure_log(setup.wiring.log_format, setup.wiring.log_requests, setup.name_of(rank))
    if not setup.backend.uses_torch:
        hide_torch()
    _, cpus, numa_node = setup.ranks[rank].cores
    if cpus:
        # The cores may have been taken from this container since they were shared out.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)
    if numa_node is not None:
        allocate_on_node(numa_node)
    try:
        process = start(setup, given)
    except Exception as error:
        given.parent.sendall(frame(Goodbye(" ".join(f"{type(error).__name__}: {error}".split())[:500])))
        return
    gc.freeze()
    await process.serve(given.parent)
    # Without the interpreter's clean-up, which would wait for a running step.
    os._exit(0)
