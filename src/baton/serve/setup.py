"""The first message to a worker process. The packed weights come with it, as a file descriptor."""

from msgspec import Struct

from baton.backends.graph import Graph
from baton.handoff.control import Role
from baton.text.constraints import Vocabulary
from baton.transport.peers import Transport
from baton.worker.config import WorkerConfig


class WorkerSetup(Struct, frozen=True):
    id: str
    role: Role
    config: WorkerConfig
    graph: Graph
    # As in `Compute`.
    kernels: str
    device: str
    threads: int
    # Empty if the worker is not pinned.
    cpus: list[int]
    vocabulary: Vocabulary
    transport: Transport
    secret: bytes
