"""One address in virtual time, and the product's `Router` that answers there until it is killed."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from baton.core.request import Token, Update
from baton.protocol.control import FromRouter, Join, Pause
from baton.router.actions import Changed, Moved, Reassigned, RouterAction
from baton.router.router import TICK_S, Router
from baton.sim.host import Connection, Downward, Knock, Upward
from baton.sim.interpreter import VirtualRouter
from baton.sim.scenario import FINGERPRINT
from baton.sim.staffing import MoveCheck
from baton.sim.trainer import Trainer, Version
from baton.sim.world import World

# How long a link takes to count as broken when nothing closes it.
KEEPALIVE_S = 10


class Clients:
    """What they have got, from all routers."""

    def __init__(self) -> None:
        self.received: defaultdict[str, list[Token]] = defaultdict(list)
        self.endings: dict[str, tuple[float, Update]] = {}
        # Those lost with their router, and suspects that were running alone when their worker died of something else.
        # No router can tell that from guilt.
        self.may_fail: set[str] = set()


class Front(VirtualRouter):
    def __init__(
        self,
        world: World,
        name: str,
        clients: Clients,
        versions: list[Version | None],
        on_changed: Callable[[int], object],
        on_still: Callable[[Pause], object],
    ) -> None:
        self.name, self._world, self._clock, self._clients = name, world, world.clock, clients
        self.trainer = Trainer(world.clock, self.route, versions, on_changed)
        self._ticking, self._lives, self._on_still = False, 0, on_still
        self.moves = 0
        self._start_router(down_until=0)

    def route(self, router_actions: list[RouterAction]) -> None:
        for action in router_actions:
            self._world.trace(self.name, action)
        if not self.router.gate.paused:
            self.trainer.held.clear()
        elif self.router.is_still:
            self._on_still(self.router.gate.pause)
        super().route(router_actions)
        if self.router.needs_ticks and not self._ticking:
            self._ticking = True
            self._clock.after(TICK_S, self._tick)

    def kill(self, until: float) -> None:
        self._clients.may_fail.update(self.router.jobs)
        for request_id in self.router.jobs:
            self._to_client(Update(request_id, [], 0, "error", "its router died"))
        for connection in self._links.values():
            self._clock.after(self._world.random.choice([0, 0, KEEPALIVE_S]), partial(self._send, connection, None))
        self._start_router(until)

    def from_host(self, connection: Connection, message: Upward) -> None:
        worker = connection.host.id
        if isinstance(message, Knock):
            connection.router = self._id
            self._send(connection, self._id if self._clock.now >= self._down_until else None)
        elif isinstance(message, Join):
            self._answer(connection, message)
        elif self._links.get(worker) is not connection:
            return
        elif message:
            self.route(self.router.report(worker, message))
        else:
            if not connection.poisoned:
                self._excuse_suspects(worker)
            del self._links[worker]
            self.route(self.router.leave(worker, "it died or was cut off"))

    def _start_router(self, down_until: float) -> None:
        scenario = self._world.scenario
        self.router = Router(
            len(scenario.arrivals), FINGERPRINT, target_first_token_s=1, moves_roles=scenario.moves_roles
        )
        self._down_until, self._move_check = down_until, MoveCheck(self._world, self.router)
        self._id, self._lives = f"{self.name}#{self._lives}", self._lives + 1
        self.trainer.meet(self.router)
        self._links: dict[str, Connection] = {}

    def _tick(self) -> None:
        self._ticking = False
        for member in self.router.members.values():
            if not member.responsive:
                self._excuse_suspects(member.id)
        self.route(self.router.tick())

    def _answer(self, connection: Connection, join: Join) -> None:
        if connection.router != self._id:
            self._send(connection, None)
            return
        host, earlier = connection.host, self._links.get(join.worker, connection)
        reply, actions = self.router.answer(join)
        self.route(actions)
        self._send(connection, reply)
        if reply.refusal:
            self._send(connection, None)
            return
        assert FINGERPRINT.items() <= host.config.fingerprint.items(), f"{host.id} was let in with another model"
        assert earlier.host is host, f"{host.id} took the place of its namesake"
        self._links[host.id] = connection
        before, theirs = self.router.editions.current, join.hello.edition
        self.route(self.router.join(join))
        if before and theirs.number > before.number:
            # It has a later edition from a router that this one has not heard, and no request can change over to that.
            jobs = self.router.jobs.values()
            self._clients.may_fail.update(job.id for job in jobs if job.is_bound and not job.runs_on(theirs))

    def _send(self, connection: Connection, message: Downward) -> None:
        deliver = partial(connection.host.receive, connection, message)
        self._world.on_router_link(connection.host.id, self.name, False, deliver)

    def _tell(self, worker: str, message: FromRouter) -> None:
        self._send(self._links[worker], message)

    def _expel(self, worker: str, reason: str) -> None:
        scenario = self._world.scenario
        is_poisoned = any(arrival.poisonous for arrival in scenario.arrivals)
        is_expected = (is_poisoned and "another router" in reason) or (scenario.scaling and "told to stop" in reason)
        assert scenario.faults or is_expected, f"{worker} was expelled: {reason}"
        self._send(self._links.pop(worker), None)

    def _note_move(self, move: Reassigned) -> None:
        self.moves += 1
        self._move_check.check(move)

    def _to_operator(self, outcome: Changed) -> None:
        self.trainer.changed(outcome)

    def _to_client(self, news: Update | Moved) -> None:
        clients = self._clients
        assert news.request not in clients.endings, f"{news.request} got more after its ending"
        if isinstance(news, Update):
            assert not (news.tokens and news.request in self.trainer.held), f"{news.request} ran during a pause"
            clients.received[news.request] += news.tokens
            if news.finish:
                clients.endings[news.request] = self._clock.now, news

    def _excuse_suspects(self, worker: str) -> None:
        if (member := self.router.members[worker]).isolating:
            jobs = member.jobs.values()
            self._clients.may_fail.update(job.id for job in jobs if job.blame.is_conclusive(admitted=job.admitted))
