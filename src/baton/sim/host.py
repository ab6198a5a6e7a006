"""`baton worker` in virtual time: the product's `Liaison`, and a process that is restarted when it ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from baton.protocol.control import (
    Adopt,
    Duty,
    Goodbye,
    Greet,
    Hello,
    Join,
    JoinReply,
    News,
    Report,
    Role,
    Stage,
    Staged,
    ToWorker,
)
from baton.protocol.editions import Edition, Source
from baton.sim.node import Node
from baton.sim.world import World
from baton.worker.actions import Exit, Warn
from baton.worker.config import WorkerConfig
from baton.worker.liaison import HangUp, Liaison, LiaisonAction, SetTimer, TellProcess

# None is the end of the stream.
Upward = Join | News | None
Downward = JoinReply | ToWorker | None


@dataclass(eq=False)
class Connection:
    host: Host
    joined: bool = False
    # A request killed the process behind it.
    poisoned: bool = False


class Host:
    def __init__(
        self,
        world: World,
        nodes: dict[str, Node],
        worker: str,
        role: Role,
        config: WorkerConfig,
        router: Callable[[Connection, Upward], object],
    ) -> None:
        self.id, self.config, self.alive = worker, config, True
        # The last that reached it.
        self.duty = Duty(role)
        self.connection: Connection | None = None
        self._world, self._nodes, self._router = world, nodes, router
        self._liaison = Liaison(worker, role, incarnation=str(len(nodes)), model="")
        self._timers = 0
        self._staging: Stage | None = None
        self._staged: Edition | None = None
        self._boot()

    def receive(self, connection: Connection | None, message: Downward) -> None:
        if connection is None or connection is not self.connection:
            return
        if message is None:
            self.connection = None
            self._carry_out(self._liaison.link_ended(None if connection.joined else "it could not join"))
        elif not isinstance(message, JoinReply):
            self.duty = message if isinstance(message, Duty) else self.duty
            self._carry_out(self._liaison.from_router(message))
        elif not message.refusal:
            connection.joined = True
        elif not message.may_retry:
            self.stop(silently=False)

    def stop(self, *, silently: bool) -> None:
        """For good. A machine that loses power closes no connection."""
        if silently:
            self.connection = None
        self.alive = False
        self.node.end(None)

    def _boot(self) -> None:
        if self.alive:
            self.node = Node(self._world, self._nodes, self.id, self.config, self._from_process, self._process_gone)
            self._from_process(self.node.worker.hello())

    def _from_process(self, message: Hello | Report | Staged) -> None:
        self._carry_out(self._liaison.from_process(message))

    def _process_gone(self, fault: str | None) -> None:
        self._staging = self._staged = None
        if self.connection:
            self.connection.poisoned = fault == "poison"
        self._carry_out(self._liaison.process_gone(fault))
        self._world.clock.after(self._world.random.uniform(0.2, 3), self._boot)

    def _carry_out(self, actions: list[LiaisonAction]) -> None:
        for action in actions:
            match action:
                case Report() | Staged() | Goodbye():
                    self._send(action)
                case TellProcess(message):
                    self._tell_process(message)
                case Join():
                    assert self.connection is None, f"{self.id} has two links at once"
                    scheduled = self.node.worker.scheduler.sequences.values()
                    assert all(one.yields_snapshot for one in scheduled), f"{self.id} kept the last router's requests"
                    self.connection = Connection(self)
                    self._send(action)
                case HangUp():
                    self._send(None)
                    self.receive(self.connection, None)
                case SetTimer(delay_s):
                    self._timers += 1
                    self._world.clock.after(delay_s, partial(self._ring, self._timers))
                case Exit(reason):
                    assert self._world.scenario.faults, f"{self.id} was restarted for nothing: {reason}"
                    self.node.end(None)
                case Warn():
                    self._world.trace(self.id, action)
                case _:
                    assert_never(action)

    def _tell_process(self, message: ToWorker) -> None:
        """As the product's `Supervisor` does."""
        if isinstance(message, Adopt) and self.node.alive:
            assert message.edition == self._staged, f"{self.id} is to adopt what it has not staged"
            self.config = self.config.with_edition(message.edition)
        if isinstance(message, Stage | Adopt | Greet):
            self._staging = self._staged = None
        if isinstance(message, Stage):
            self._staging = message
            self._world.clock.after(self._world.random.choice([0.01, 0.2, 2]), partial(self._finish_staging, message))
        else:
            self.node.later(0, partial(self.node.worker.from_router, message))

    def _finish_staging(self, stage: Stage) -> None:
        if stage is not self._staging:
            return
        asked, unreadable = stage.edition, ("bad", "patchy") if self.id == "w0" else "bad"
        if any(source.path.startswith(unreadable) for source in (asked.weights, *asked.adapters.values())):
            self._from_process(Staged(stage.ask, error="it cannot be read"))
            return
        adapters = {name: Source(source.path, source.path) for name, source in asked.adapters.items()}
        weights = Source(asked.weights.path, asked.weights.path or asked.weights.digest)
        self._staged = replace(asked, weights=weights, adapters=adapters)
        self._from_process(Staged(stage.ask, self._staged))

    def _send(self, message: Upward) -> None:
        if self.connection:
            self._world.on_router_link(self.id, True, partial(self._router, self.connection, message))

    def _ring(self, timer: int) -> None:
        if timer == self._timers:
            self._carry_out(self._liaison.timer_fired())
