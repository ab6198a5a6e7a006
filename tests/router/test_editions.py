"""What the router does when workers go in the middle of a change, and when all are replaced."""

import pytest
from msgspec.structs import replace

from baton.core.request import Request
from baton.protocol.control import Adopted, Counters, Duty, Hello, Join, Staged, WorkerStatus
from baton.protocol.editions import Edition, Source
from baton.protocol.messages import Peer
from baton.router.actions import Changed
from baton.router.router import Router

FIRST = Edition(0, Source("", "old"), {"a": Source("a", "a")})
STATUS = WorkerStatus(False, 0, 0, {}, Counters())


def join(router, edition=FIRST, name="w"):
    hello = Hello(Peer(name), {"weights": edition.weights.digest}, 99, 4, STATUS, edition=edition)
    return router.join(Join(name, Duty("both"), "", hello))


def read(router, error=""):
    member = router.members["w"]
    found = replace(member.asked, weights=Source(*["new"] * 2)) if member.asked.weights.path else member.asked
    return router.report("w", Staged(member.ask, found, error))


def confirm(router):
    return [action for vote in router.members["w"].votes[:] for action in router.report("w", Adopted(vote))]


def outcomes(actions):
    return [action.error for action in actions if isinstance(action, Changed)]


@pytest.mark.parametrize(("weights", "is_taken"), [("old", True), ("other", False)])
def test_a_worker_that_is_ahead_of_the_router_does_not_decide_who_else_may_join(weights, is_taken):
    join(router := Router(9))
    router.submit("on the first weights", Request([1], 1, 9))
    router.change(replace(FIRST, cache_epoch=1))
    join(router, replace(FIRST, number=5, weights=Source("new", "new")), "ahead")
    join(router, replace(FIRST, weights=Source("", weights)), "fresh")
    assert ("ahead" in router.members, "fresh" in router.members) == (True, is_taken)


@pytest.mark.parametrize("is_draining", [False, True])
@pytest.mark.parametrize("error", ["", "it is gone"])
def test_a_change_is_not_reported_until_a_worker_has_it(is_draining, error):
    join(router := Router(9))
    if is_draining:
        router.submit("r", Request([1], 1, 9))
    actions = [*router.change(replace(FIRST, weights=Source("new"))), *read(router), *router.leave("w", "it died")]
    assert not outcomes([*actions, *router.cancel("r"), *join(router)])
    actions = read(router, error)
    if router.editions.current not in (router.members["w"].edition, *router.members["w"].votes):
        read(router)
    assert outcomes(actions + confirm(router)) == [error and f"w: {error}"]
    assert (router.healthy, router.editions.current.weights.digest) == (True, "old" if error else "new")


@pytest.mark.parametrize(
    ("change", "weights", "served"),
    [({"cache_epoch": 1}, "old", "b"), ({"adapters": {}}, "old", ""), ({"adapters": {}}, "other", "b")],
)
def test_new_workers_bring_their_own_adapters_unless_an_operator_chose(change, weights, served):
    join(router := Router(9))
    assert outcomes([*router.change(replace(FIRST, **change)), *read(router), *confirm(router)]) == [""]
    router.leave("w", None)
    join(router, Edition(0, Source("", weights), {"b": Source("b", "b")}))
    assert list(router.editions.current.adapters) == list(served)
