"""What a router asks of whatever drives it."""

from typing import NamedTuple

from baton.core.request import Update
from baton.protocol.control import FromRouter, Phase, Role


class Tell(NamedTuple):
    worker: str
    message: FromRouter


class Expel(NamedTuple):
    """The worker is no longer a member. Cut its link, and replace it if you can."""

    worker: str
    reason: str


class Moved(NamedTuple):
    """For those who watch: the request has entered a phase. Tokens mean "decode" without saying so."""

    request: str
    phase: Phase
    worker: str = ""
    # The name of the worker that prefills it, if that is another.
    sender: str = ""


class Reassigned(NamedTuple):
    """For the log: the router has moved a worker, to follow the traffic."""

    worker: str
    role: Role


class Changed(NamedTuple):
    """The change that was asked for is in force on every worker that serves, or else on none."""

    error: str = ""
    # Another router's change came first or took its place, and this one may or may not have been in force meanwhile.
    is_overtaken: bool = False
    # It was another router's, which this one has followed.
    is_borrowed: bool = False


RouterAction = Tell | Update | Expel | Moved | Reassigned | Changed
