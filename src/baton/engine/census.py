"""What the fronts of one server tell each other through their parent, so that each can describe them all."""

from typing import Any, NamedTuple

from msgspec import Struct

from baton.api.engine import FrontStatus
from baton.protocol.control import WorkerStatus
from baton.telemetry.tally import Tally


class Seen(Struct, frozen=True, array_like=True):
    """A worker, as one front knows it."""

    # Its name changes when it is restarted.
    process: str
    status: WorkerStatus
    # Those of that front.
    requests: int


class Account(Struct, frozen=True):
    """One front's."""

    tally: Tally = {}
    requests: int = 0
    workers: dict[str, Seen] = {}
    # Otherwise it would answer a request with a 503.
    has_had_workers: bool = False
    is_stopping: bool = False
    # In a stop, it has nothing left to wait for.
    is_done: bool = False


class OwnWorker(NamedTuple):
    """One that the parent has started, for `/status`."""

    details: dict[str, Any]
    # For as long as it is no member.
    while_starting: dict[str, Any]


class Census(Struct, frozen=True):
    fronts: list[FrontStatus]
    accounts: list[Account]
    # With what the fronts that have ended had counted.
    tally: Tally
    activities: list[dict[str, Any]]
    own_workers: dict[str, OwnWorker]
