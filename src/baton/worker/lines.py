"""A worker's line to each address of a router, and what its liaison asks of whatever drives it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from baton.core.keys import Key
from baton.protocol.control import Join, News, SenderInfo, Stage, ToWorker
from baton.protocol.editions import Edition
from baton.protocol.sharing import SharedFields
from baton.worker.actions import Exit


class Dial(NamedTuple):
    """Answer with `reached` once a router has said who it is, and in any case with `link_ended`."""

    address: str


class TellRouter(NamedTuple):
    """A `Join` comes first. What follows it waits for the router to accept."""

    address: str
    message: Join | News


class HangUp(NamedTuple):
    """Close the link. It must still be answered."""

    address: str


class TellProcess(NamedTuple):
    message: ToWorker


class SetTimer(NamedTuple):
    """Answer with `timer_fired`, unless another of the same name takes its place first."""

    name: str
    delay_s: float


class Waiting(NamedTuple):
    """For the log."""

    address: str
    problem: str


class GiveUp(NamedTuple):
    """This router will never have the worker, and no other can be reached."""

    address: str
    refusal: str


LiaisonAction = Dial | TellRouter | HangUp | TellProcess | SetTimer | Waiting | GiveUp | Exit


class LineState(Enum):
    # Until the process is up, or another line to the same router ends.
    WANTED = auto()
    DIALLING = auto()
    # It needs a fresh hello from the process.
    GREETING = auto()
    OPEN = auto()
    CLOSING = auto()
    # Until the next try.
    RESTING = auto()


@dataclass(eq=False)
class Tenant:
    """What is kept of one router, from a join to the end of that link."""

    address: str
    # Its requests here, and whether each has been admitted.
    attempts: dict[str, bool] = field(default_factory=dict)
    senders: dict[str, SenderInfo] = field(default_factory=dict)
    # Those of its last submit.
    shared: SharedFields = field(default_factory=SharedFields)
    # What it has not been told yet.
    is_behind: bool = False
    cached_keys: dict[Key, bool] = field(default_factory=dict)
    stored_keys: list[Key] = field(default_factory=list)
    awaits_pong: bool = False
    # The edition that it serves, the highest that it was told another serves, and the one that it has agreed to.
    declared: Edition | None = None
    outdone_by: Edition | None = None
    vote: Edition | None = None
    # Whether the process has had an edition while this router served it.
    was_served: bool = False
    # The last that it asked for, and whether that could not be read.
    stage: Stage | None = None
    has_failed: bool = False
    # The stamp of the pause in which it stands still.
    still_in: int = 0
    # Since the roll was last called.
    has_spoken: bool = True


@dataclass(eq=False)
class Line:
    address: str
    retry_s: float
    state: LineState = LineState.WANTED
    # Otherwise it is forgotten when its link ends.
    is_listed: bool = True
    # Who answered there last.
    router: str = ""
    # Why the last try failed, and whether trying again is any use.
    problem: str = ""
    is_refused: bool = False
