"""Runs a scenario to its end and checks the promises. Pools are audited by each node, after every event."""

import itertools
from collections.abc import Callable
from random import Random

from baton.protocol.control import Others
from baton.router.records import Member
from baton.router.router import Router
from baton.sim.cluster import Cluster
from baton.sim.model import lone_run
from baton.sim.scenario import Arrival, random_scenario
from baton.sim.storing import check_flushed
from baton.sim.world import World

# Far beyond what any scenario needs, so that reaching it is a hang.
_TIME_LIMIT_S = 3000.0
_CANCEL_LIMIT_S = 1.0


def run_seed(seed: int, log: Callable[[str], object] | None = None) -> Cluster:
    """Raises on a broken promise. The same seed always does the same."""
    random = Random(seed)
    scenario = random_scenario(random, has_staffing=seed % 5 == 3)
    cluster = Cluster(World(scenario, random, log))
    assert cluster.clock.run(until=_TIME_LIMIT_S), (
        f"still busy with {[list(one.router.jobs) for one in cluster.fronts]}"
    )
    for index, arrival in enumerate(scenario.arrivals):
        _check_request(cluster, f"q{index}", arrival)
    for front in cluster.fronts:
        assert len(front.router.members) == len(cluster.hosts), "a worker never came back"
        assert front.router.demand.workers_needed == {"prefill": 0, "decode": 1}, "an idle fleet seems to be needed"
        assert not front.trainer.is_changing, "a change was never answered"
        assert front.router.editions.current == cluster.fronts[0].router.editions.current, "the routers disagree"
        for member in front.router.members.values():
            _check_member(cluster, front.router, member)
    for (worker, field), value in cluster.ordered.items():
        assert getattr(cluster.hosts[worker].liaison.duty, field) == value, f"{worker} has the wrong duty"
    if cluster.employer:
        cluster.employer.check_end()
    return cluster


def _check_member(cluster: Cluster, router: Router, member: Member) -> None:
    assert not member.jobs and not member.prefill_load and not member.isolating, f"{member.id} seems busy"
    assert not member.borrowing and not member.expected_keys, f"{member.id} is still counted on"
    assert not router.gate.paused, "a resume was lost"
    assert member.others == Others(len(cluster.fronts) - 1), f"the router's view of {member.id}'s routers is stale"
    host = cluster.hosts[member.id]
    assert host.liaison.duty == member.duty, f"{member.id} and a router disagree on its duty"
    hello = host.node.worker.hello()
    assert hello.peer == member.hello.peer, f"the router takes a dead process for {member.id}"
    assert hello.edition == member.edition, f"the router's view of {member.id}'s edition is stale"
    assert router.editions.current in (hello.edition, member.lacks), f"{member.id} was left behind"
    status = hello.status
    assert member.cached_keys == set(hello.cached_keys), f"the router's view of {member.id}'s cache is stale"
    assert status == member.status, f"the router's view of {member.id} is stale"
    assert not status.running and not status.waiting, f"{member.id} is not idle: {status}"
    assert not any(pool.used for pool in status.pools.values()), f"{member.id} leaked: {status.pools}"
    check_flushed(host.node.worker, cluster.world)
    assert not (cluster.scenario.calm and status.counters.leases_expired), f"a lease ran out on {member.id}"


def _check_request(cluster: Cluster, request_id: str, arrival: Arrival) -> None:
    scenario, clients, trainer = cluster.scenario, cluster.clients, cluster.fronts[arrival.router].trainer
    assert request_id in clients.endings, f"{request_id} never ended"
    ended_at_s, ending = clients.endings[request_id]
    received, request, versions = clients.received[request_id], arrival.request, trainer.allowed(request_id)
    # Its whole reply is of one version.
    adapters = {version.adapters.get(request.adapter) for version in versions} if request.adapter else {""}
    models = itertools.product({version.weights for version in versions}, adapters - {None})
    answers = (lone_run(scenario.spec, request, weights, adapter or "") for weights, adapter in models)
    right = next((answer for answer in answers if received == answer[: len(received)]), [])
    assert received == right[: len(received)], f"{request_id} got a wrong token"
    if ending.finish == "error":
        lacked_adapter = None in adapters and "is not loaded" in ending.error
        lacked_worker = "no worker" in ending.error and "patchy" in repr(versions)
        is_excused = arrival.poisonous or request_id in clients.may_fail or lacked_adapter or lacked_worker
        assert is_excused, f"{request_id} failed: {ending.error}"
    elif ending.finish == "abort":
        assert any(order.kind == "abort" for order in scenario.orders), f"{request_id} was aborted unasked"
    elif ending.finish == "cancelled":
        assert arrival.cancel_after_s is not None, f"{request_id} was cancelled unasked"
        immediate = scenario.calm and not any(config.deferred_cancel for _, config in scenario.workers.values())
        waited_s = ended_at_s - arrival.at_s - arrival.cancel_after_s
        assert not immediate or waited_s <= _CANCEL_LIMIT_S, f"{request_id} outlived its cancel by {waited_s:.2f} s"
    else:
        assert len(received) == len(right), f"{request_id} ended early"
