"""The memory that a worker's process has from its parent."""

import os
import socket

from baton.backends.memory import SharedMemory
from baton.protocol.editions import MAX_ADAPTERS, Edition


class Borrowed:
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._memories: dict[str, SharedMemory] = {}

    def take(self, edition: Edition) -> tuple[SharedMemory | None, dict[str, SharedMemory]]:
        """Its weights if they are new, and all its adapters by digest. The parent has sent them already."""
        digests = [source.digest for source in (edition.weights, *edition.adapters.values())]
        are_weights_new, known = digests[0] not in self._memories, self._memories
        for digest, fd in zip(digests, socket.recv_fds(self._sock, 1, 1 + MAX_ADAPTERS)[1], strict=True):
            if digest in known:
                os.close(fd)
            else:
                known[digest] = SharedMemory(fd, writable=False)
        self._memories = {digest: known[digest] for digest in digests}
        return known[digests[0]] if are_weights_new else None, {digest: known[digest] for digest in digests[1:]}
