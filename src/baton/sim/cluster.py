"""The product's routers and their workers in virtual time, with clients and faults around them."""

from functools import partial
from typing import assert_never

from msgspec.structs import replace

from baton.protocol.control import Duty, Pause, Role
from baton.sim.front import KEEPALIVE_S, Clients, Front
from baton.sim.host import Connection, Host, Upward
from baton.sim.node import Node
from baton.sim.scenario import FINGERPRINT, FIRST_EDITION, Fault
from baton.sim.staffing import Employer
from baton.sim.trainer import Version
from baton.sim.world import World

_ALL_OVER_S = 50


class Cluster:
    def __init__(self, world: World) -> None:
        self.world, self.scenario, self.clock = world, world.scenario, world.clock
        self.clients, versions = Clients(), list[Version | None]([Version.of(FIRST_EDITION)])
        names = (f"r{index}" for index in range(self.scenario.routers))
        watchers = self._confirm_everywhere, self._check_stillness
        self.fronts = [Front(world, name, self.clients, versions, *watchers) for name in names]
        # Every process there has been, by name, and the latest host of each worker.
        self.nodes: dict[str, Node] = {}
        self.hosts = {worker: self._start_host(worker, role) for worker, (role, _) in self.scenario.workers.items()}
        front, limits = self.fronts[0], self.scenario.scaling
        self.employer = limits and Employer(world, limits, front, front.router, self.hosts, self._start_host)
        # What the operator last asked, by worker and field of its duty, unless all who knew of it may have died.
        self.ordered: dict[tuple[str, str], object] = {}
        for index, arrival in enumerate(self.scenario.arrivals):
            self.clock.at(arrival.at_s, partial(self._submit, index))
            if arrival.cancel_after_s is not None:
                self.clock.at(arrival.at_s + arrival.cancel_after_s, partial(self._cancel, index))
        for fault in self.scenario.faults:
            self.clock.at(fault.at_s, partial(self._strike, fault))
        for order in self.scenario.orders:
            self.clock.at(order.at_s, partial(self.fronts[order.router].trainer.give, order))
        # In case a router died before it could pass a resume on.
        for front in self.fronts if self.scenario.orders and self.scenario.faults else ():
            self.clock.at(_ALL_OVER_S, front.trainer.resume)

    def _start_host(self, worker: str, role: Role) -> Host:
        """One that is added is like the first."""
        _, config = self.scenario.workers.get(worker, self.scenario.workers["w0"])
        return Host(self.world, self.nodes, worker, role, config, self._from_host)

    def _from_host(self, connection: Connection, message: Upward) -> None:
        next(front for front in self.fronts if front.name == connection.front).from_host(connection, message)

    def _confirm_everywhere(self, version: int) -> None:
        """A router that was cut off meanwhile may serve the version before for a while."""
        for front in self.fronts if self.scenario.keeps_its_links else ():
            front.trainer.confirm(version)

    def _check_stillness(self, pause: Pause) -> None:
        for front in self.fronts if self.scenario.keeps_its_links else ():
            assert not pause.follows(front.router.gate.pause), f"a pause was answered before {front.name} knew of it"

    def _submit(self, index: int) -> None:
        arrival, *later = self.scenario.arrivals[index : index + 2]
        front, more = self.fronts[arrival.router], any(one.at_s == arrival.at_s for one in later)
        front.trainer.saw_arrive(f"q{index}")
        front.route(front.router.submit(f"q{index}", arrival.request, more=more))

    def _cancel(self, index: int) -> None:
        front = self.fronts[self.scenario.arrivals[index].router]
        front.route(front.router.cancel(f"q{index}"))

    def _strike(self, fault: Fault) -> None:
        if fault.worker not in self.hosts:
            return
        self.world.trace("fault", fault)
        host, random, until = self.hosts[fault.worker], self.world.random, self.clock.now + fault.duration_s
        front, cut_until = self.fronts[fault.router], self.world.router_cut_until
        match fault.kind:
            case "crash":
                host.node.end("crash")
            case "leave":
                host.node.leave()
            case "freeze":
                host.node.frozen_until = until
            case "cut_from_router":
                cut_until[host.id, front.name] = until
            case "cut_from_routers":
                cut_until.update({(host.id, one.name): until for one in self.fronts})
            case "cut_off_router":
                cut_until.update({(worker, front.name): until for worker in self.hosts})
            case "cut_from_peers":
                self.world.peers_cut_until[host.id] = until
            case "break_link":
                host.node.break_links()
            case "lose_router":
                # The router notices only when its keep-alives go unanswered.
                for connection in [one for one in host.connections.values() if one.front == front.name]:
                    host.receive(connection, None)
                    self.clock.after(KEEPALIVE_S, partial(front.from_host, connection, None))
            case "replace_host":
                self.hosts[host.id] = self._start_host(host.id, self.scenario.workers[host.id][0])
                self.clock.at(until, partial(host.stop, silently=random.random() < 0.5))
            case "stranger":
                other = replace(host.config, fingerprint=dict.fromkeys(FINGERPRINT, "other"))
                Host(self.world, self.nodes, "stranger", "both", other, self._from_host)
            case "kill_router":
                self._kill(front, until)
            case "change_role":
                self._order(front, host.id, "role", random.choice(["prefill", "decode", "both"]))
            case "drain":
                self._order(front, host.id, "draining", True)
                self.clock.at(until, partial(self._order, random.choice(self.fronts), host.id, "draining", False))
            case _:
                assert_never(fault.kind)

    def _kill(self, front: Front, until: float) -> None:
        replaced = {fault.worker for fault in self.scenario.faults if fault.kind == "replace_host"}
        for (worker, field), value in list(self.ordered.items()):
            duty: Duty = self.hosts[worker].liaison.duty
            if worker in replaced or getattr(duty, field) != value or not getattr(duty, f"{field}_stamp"):
                del self.ordered[worker, field]
        front.kill(until)

    def _order(self, front: Front, worker: str, field: str, value: object) -> None:
        if worker in front.router.members:
            if not (self.scenario.moves_roles or self.scenario.scaling):
                self.ordered[worker, field] = value
            front.route(getattr(front.router, f"set_{field}")(worker, value, self.clock.stamp))
