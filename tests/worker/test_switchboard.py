"""What two routers' messages do to each other on their way into one process."""

import pytest

from baton.core.request import Request
from baton.protocol.control import (
    Cancel,
    Counters,
    Duty,
    Goodbye,
    Hello,
    Output,
    Ping,
    Report,
    SenderInfo,
    Senders,
    Stage,
    Staged,
    Submit,
    WorkerStatus,
)
from baton.protocol.editions import Edition
from baton.protocol.messages import Peer
from baton.worker.liaison import Liaison
from baton.worker.lines import Dial, GiveUp, HangUp, TellProcess, TellRouter
from baton.worker.switchboard import DIGEST_TIMER

STATUS = WorkerStatus(False, 0, 0, {}, Counters())
HELLO = Hello(Peer("w"), {}, 99, 4, STATUS)


def joined(*addresses):
    liaison = Liaison("w", "both", "1", "")
    liaison.from_process(HELLO)
    liaison.set_addresses(addresses)
    for address in addresses:
        liaison.reached(address, address)
    liaison.from_process(HELLO)
    liaison.timer_fired(DIGEST_TIMER)
    return liaison


def to_process(actions):
    return [action.message for action in actions if isinstance(action, TellProcess)]


def told(actions):
    return {action.address: action.message for action in actions if isinstance(action, TellRouter)}


def test_a_submit_gets_the_shared_fields_of_its_own_call_though_another_routers_came_between():
    def submit(address, stop, **flags):
        request = Request([1], 1, 9, stop_token_ids=frozenset(stop))
        (sent,) = to_process(liaison.from_router(address, Submit(f"{address}{next(numbers)}", request, **flags)))
        return sent.shares_fields, set(sent.request.stop_token_ids)

    liaison, numbers = joined("a", "b"), iter(range(9))
    assert [submit("a", [7]), submit("a", [], shares_fields=True)] == [(False, {7}), (True, set())]
    assert [submit("b", [8]), submit("a", [], shares_fields=True)] == [(False, {8}), (False, {7})]


def test_steps_without_a_routers_tokens_reach_it_as_one_digest_or_when_it_pings():
    liaison = joined("a", "b")
    for key in b"x", b"y":
        assert not told(liaison.from_process(Report([], STATUS, {key: True})))
    liaison.from_router("a", Ping())
    assert list(told(liaison.from_process(Report([], STATUS, {b"x": False})))) == ["a"]
    ((address, digest),) = told(liaison.timer_fired(DIGEST_TIMER)).items()
    assert (address, digest.cached_keys, digest.is_fresh) == ("b", {b"x": False, b"y": True}, False)


SUSPECT, MADE_WAY = Submit("suspect", Request([2], 1, 9), alone=True), Output("running", finish="cancelled")


def with_held_suspect():
    liaison = joined("a", "b")
    liaison.from_router("a", Submit("running", Request([1], 1, 9)))
    liaison.from_process(Report([Output("running")], STATUS))
    assert liaison.from_router("b", SUSPECT) == [TellProcess(Cancel("running", awaits_step=True))]
    return liaison


@pytest.mark.parametrize(("outputs", "excused"), [([], "b"), ([MADE_WAY], "a")], ids=["before", "after"])
def test_a_death_is_the_suspects_only_after_others_have_made_way(outputs, excused):
    liaison = with_held_suspect()
    liaison.from_process(Report(outputs, STATUS))
    ((address, message),) = told(liaison.process_gone("it died")).items()
    assert address == excused and isinstance(message, Goodbye)


@pytest.mark.parametrize(
    "event",
    [
        lambda liaison: liaison.from_process(Report([MADE_WAY], STATUS)),
        lambda liaison: liaison.link_ended("a"),
        lambda liaison: liaison.from_router("b", Cancel("suspect")),
        lambda liaison: liaison.from_router("b", Submit("next", Request([3], 1, 9))),
    ],
    ids=["way is made", "the other router goes", "it is cancelled", "another follows it"],
)
def test_a_held_suspect_reaches_the_process_when(event):
    assert SUSPECT in to_process(event(with_held_suspect()))


def test_a_displaced_request_goes_back_to_its_router_though_the_suspects_has_gone():
    liaison = with_held_suspect()
    actions = liaison.link_ended("b") + liaison.from_process(Report([MADE_WAY], STATUS))
    assert SUSPECT not in to_process(actions) and told(actions)["a"].outputs == [Output("running", is_returned=True)]


def test_a_sender_stays_while_any_router_lists_it_and_its_later_incarnation_wins():
    liaison, (old, new) = joined("a", "b"), ({"p": SenderInfo(Peer(name), 9)} for name in ("p#1", "p#2"))
    news = [("a", old), ("b", old), ("a", new), ("b", old), ("a", {}), ("b", {})]
    known = [to_process(liaison.from_router(address, Senders(senders)))[0].senders for address, senders in news]
    assert known == [old, old, new, new, old, {}]


def test_a_frozen_router_is_dropped_when_another_drains_the_worker():
    liaison = joined("a", "b")
    liaison.from_router("a", Duty("both", True, draining_stamp=1))
    liaison.from_router("a", Ping())
    assert liaison.timer_fired("roll") == [HangUp("b")]


def test_a_router_that_freezes_just_after_answering_is_found_by_the_next_drain():
    liaison = joined("a", "b")
    liaison.from_router("a", Duty("prefill", role_stamp=1))
    liaison.from_router("b", Ping())
    liaison.from_router("a", Duty("prefill", True, 1, 1))
    liaison.timer_fired("roll")
    liaison.from_router("a", Ping())
    assert liaison.timer_fired("roll") == [HangUp("b")]


def test_an_edition_that_one_router_could_not_have_read_is_staged_for_it_once_another_could():
    liaison, edition = joined("a", "b"), Edition(1)
    for address in "ab":
        liaison.from_router(address, Stage(7, edition))
    assert not to_process(liaison.from_process(Staged(7, error="no such folder", holder="a")))
    assert to_process(liaison.from_process(Staged(7, edition, holder="b"))) == [Stage(7, edition, "a")]


def test_a_refusal_ends_the_worker_only_once_no_other_router_is_left():
    liaison = joined("a")
    liaison.link_ended("a", "no answer")
    liaison.timer_fired("retry a")
    liaison.reached("a", "a")
    liaison.from_process(HELLO)
    assert liaison.set_addresses(["a", "b"]) == [Dial("b")]
    actions = liaison.link_ended("b", "another version", is_refused=True) + liaison.link_ended("a")
    assert not any(isinstance(action, GiveUp) for action in actions)
    liaison.timer_fired("retry a")
    assert liaison.link_ended("a", "no answer") == [GiveUp("b", "another version")]
