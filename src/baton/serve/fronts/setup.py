"""What a front is started with, and what it and its parent say to each other."""

import dataclasses
import pickle
from random import Random, SystemRandom
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from baton.deploy.front import Front
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.engine.census import Account, Census
from baton.serve.server import HttpSettings


class Order(NamedTuple):
    """What the command asks for."""

    model: str
    options: Options
    wiring: Wiring
    http: HttpSettings
    fronts: int
    # Otherwise they dial in.
    has_own_workers: bool


class _Message(Struct, frozen=True, tag=True):
    pass


class Start(_Message, frozen=True):
    """The first message. A front reads no file, so one that replaces another cannot differ from the rest."""

    pickled: bytes
    name: str = ""
    restarts: int = 0

    @staticmethod
    def of(order: Order, front: Front) -> "Start":
        # The system's generator cannot be pickled.
        return Start(pickle.dumps((order, _with_seeds(front, Random()))))

    def unpack(self) -> tuple[Order, Front]:
        order, front = pickle.loads(self.pickled)
        seed = order.options.seed
        seeds = SystemRandom() if seed is None else Random(f"{seed} {self.name} {self.restarts}")
        return order, _with_seeds(front, seeds)


class Poll(_Message, frozen=True):
    """Answered by `Polled`."""

    number: int
    with_activity: bool = False


class Polled(_Message, frozen=True):
    """Without a number, it was not asked for."""

    account: Account
    number: int | None = None
    activity: dict[str, Any] | None = None


class Ask(_Message, frozen=True):
    """Answered by `Told`."""

    number: int
    with_activity: bool


class Told(_Message, frozen=True):
    number: int
    census: Census


class Stop(_Message, frozen=True):
    """First they all refuse new requests. They leave together once none is running, or abort those that are."""

    stage: Literal["refuse", "leave", "abort"]


ToFront = Poll | Told | Stop
ToParent = Polled | Ask


def _with_seeds(front: Front, seeds: Random) -> Front:
    return front._replace(prompter=dataclasses.replace(front.prompter, seeds=seeds))
