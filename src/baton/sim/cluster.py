"""The product's `Router` and its workers in virtual time, with clients, a supervisor and faults around them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from random import Random
from typing import assert_never

from baton.core.request import Token, Update
from baton.handoff.control import Greet, Hello, Report
from baton.handoff.messages import Send
from baton.router.router import TICK_S, Expel, Moved, Router, RouterAction, Tell
from baton.sim.clock import Clock
from baton.sim.network import Network
from baton.sim.node import Node
from baton.sim.scenario import Fault, Scenario


class Cluster:
    def __init__(self, scenario: Scenario, random: Random, log: Callable[[str], object] | None = None) -> None:
        self.scenario, self.random = scenario, random
        self.clock = Clock()
        self.network = Network(self.clock, random, scenario)
        self.router = Router(max_waiting=len(scenario.arrivals))
        # Every incarnation there has been, by name.
        self.nodes: dict[str, Node] = {}
        self.received: defaultdict[str, list[Token]] = defaultdict(list)
        self.endings: dict[str, tuple[float, Update]] = {}
        # Suspects that were running alone when their worker died of something else. No router can tell that from guilt.
        self.framed: set[str] = set()
        self._log = log
        self._joined: dict[str, Node] = {}
        self._roles = {worker: role for worker, (role, _) in scenario.workers.items()}
        self._ticking = False
        for worker in scenario.workers:
            self._join(node := self._boot(worker), node.worker.hello())
        for index, (at_s, request, cancel_after_s) in enumerate(scenario.arrivals):
            more = any(later_s == at_s for later_s, _, _ in scenario.arrivals[index + 1 : index + 2])
            self.clock.at(at_s, partial(self._route, partial(self.router.submit, f"r{index}", request, more=more)))
            if cancel_after_s is not None:
                self.clock.at(at_s + cancel_after_s, partial(self._route, partial(self.router.cancel, f"r{index}")))
        for fault in scenario.faults:
            self.clock.at(fault.at_s, partial(self._strike, fault))

    def trace(self, who: str, what: object) -> None:
        if self._log:
            self._log(f"{self.clock.now:9.4f} {who:8} {what}")

    def report(self, node: Node, report: Report) -> None:
        self._from_worker(node, lambda: self.router.report(node.id, report))

    def rejoin(self, node: Node, hello: Hello) -> None:
        self.network.on_router_link(node.id, True, lambda: self._join(node, hello))

    def send(self, source: Node, send: Send) -> None:
        target, peer = self.nodes[send.peer.name], source.worker.peer
        event = partial(target.worker.from_peer, peer, send.message)
        self.network.between_workers(source.id, target.id, lambda: target.handle(event))

    def kill(self, node: Node, cause: str | None) -> None:
        """`cause` is None for a worker that leaves in good order."""
        if not node.alive:
            return
        self.trace(node.name, f"ends: {cause}")
        node.alive = False

        def leave() -> list[RouterAction]:
            if cause != "poison":
                self._note_framed(node.id)
            del self._joined[node.id]
            return self.router.leave(node.id, cause)

        self._from_worker(node, leave)
        # A machine that loses power closes no connection.
        if self.random.random() < 0.8:
            self._break_links(node)
        self.clock.after(self.random.uniform(0.2, 3), lambda: self._restart(node.id))

    def _boot(self, worker: str) -> Node:
        name = f"{worker}#{len(self.nodes)}"
        self.nodes[name] = Node(self, worker, name, self.scenario.workers[worker][1])
        return self.nodes[name]

    def _restart(self, worker: str) -> None:
        node = self._boot(worker)
        self.rejoin(node, node.worker.hello())

    def _join(self, node: Node, hello: Hello) -> None:
        self._joined[node.id] = node
        self._route(lambda: self.router.join(node.id, self._roles[node.id], hello))

    def _from_worker(self, node: Node, event: Callable[[], list[RouterAction]]) -> None:
        def deliver() -> None:
            if self._joined.get(node.id) is node:
                self._route(event)

        self.network.on_router_link(node.id, True, deliver)

    def _route(self, event: Callable[[], list[RouterAction]]) -> None:
        for action in event():
            self.trace("router", action)
            match action:
                case Tell(worker, message):
                    node = self._joined[worker]
                    handle = partial(node.handle, partial(node.worker.from_router, message))
                    self.network.on_router_link(worker, False, handle)
                case Update():
                    assert action.request not in self.endings, f"{action.request} got more after its ending"
                    self.received[action.request] += action.tokens
                    if action.finish:
                        self.endings[action.request] = self.clock.now, action
                case Expel(worker, reason):
                    assert self.scenario.faults, f"{worker} was expelled for nothing: {reason}"
                    self._cut_off(self._joined.pop(worker), reason)
                case Moved():
                    assert action.request not in self.endings, f"{action.request} moved after its ending"
                case _:
                    assert_never(action)
        if self.router.needs_ticks and not self._ticking:
            self._ticking = True
            self.clock.after(TICK_S, lambda: self._route(self._tick))

    def _cut_off(self, node: Node, reason: str) -> None:
        """It may still talk to other workers. A local one is then killed; one on another host dials in again."""
        if self.random.random() < 0.5:
            self.clock.after(self.random.choice([0, 2]), partial(self.kill, node, reason))
        else:
            self.network.on_router_link(node.id, False, partial(node.handle, partial(node.worker.from_router, Greet())))

    def _tick(self) -> list[RouterAction]:
        self._ticking = False
        for member in self.router.members.values():
            if not member.responsive:
                self._note_framed(member.id)
        return self.router.tick()

    def _note_framed(self, worker: str) -> None:
        self.framed.update(job.id for job in self.router.members[worker].jobs.values() if job.is_proven_guilty)

    def _break_links(self, node: Node) -> None:
        for other in self.nodes.values():
            if other is not node and other.alive:
                for one, lost in ((node, other), (other, node)):
                    self.clock.after(
                        self.network.delay_s(), partial(one.handle, partial(one.worker.peer_lost, lost.name))
                    )

    def _strike(self, fault: Fault) -> None:
        if (node := self._joined.get(fault.worker)) is None:
            return
        self.trace("fault", fault)
        until = self.clock.now + fault.duration_s
        match fault.kind:
            case "crash" | "leave":
                self.kill(node, "crash" if fault.kind == "crash" else None)
            case "freeze":
                node.frozen_until = until
            case "cut_from_router":
                self.network.router_cut_until[node.id] = until
            case "cut_from_peers":
                self.network.peers_cut_until[node.id] = until
            case "break_link":
                self._break_links(node)
            case "change_role":
                self._roles[node.id] = self.random.choice(["prefill", "decode", "both"])
                self._route(lambda: self.router.set_role(node.id, self._roles[node.id]))
            case "drain":
                self._route(lambda: self.router.set_draining(node.id, True))
                self.clock.at(until, lambda: self._from_worker(node, lambda: self.router.set_draining(node.id, False)))
            case _:
                assert_never(fault.kind)
