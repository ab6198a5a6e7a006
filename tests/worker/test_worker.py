"""A worker's logic, event by event, for orders and clocks that real processes cannot be made to show."""

import itertools

import pytest
from msgspec.structs import replace

from baton.core.errors import GenerationError, GrammarError
from baton.core.request import Request, Token, Update
from baton.core.state import StateSpec
from baton.core.step import StepResult
from baton.protocol.control import Cancel, Duty, Join, Report, SenderInfo, Senders, Submit
from baton.protocol.messages import Commit, Confirm, Peer, Prefill, Progress, Refuse, Release, Renew, Send
from baton.router.actions import Expel
from baton.router.router import Router
from baton.sim.model import run_step
from baton.worker.actions import Exit, RunStep, StartCopy, StopCopy, Warn
from baton.worker.config import WorkerConfig
from baton.worker.worker import Worker

SPEC = StateSpec(4, {"full": 1})
FINGERPRINT = {"weights": "a", "dtype": "bfloat16", "layout": "4"}
CONFIG = WorkerConfig(SPEC, FINGERPRINT, {"full": 8}, 32, 4, 64, max_local_prefill=0, lease_s=10)
OTHER, TOKENS = Peer("other"), list(range(21))
PREFILL = Prefill("t", TOKENS, FINGERPRINT)


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def sent(actions):
    return [send.message for send in only(Send, actions)]


def outputs(actions):
    return [output for report in only(Report, actions) for output in report.outputs]


def finish_step(worker, actions, now=0):
    (step,) = only(RunStep, actions)
    return worker.step_done(run_step(SPEC, {}, step.plan), now)


def submit(worker, name, tokens, senders=(), now=0):
    worker.from_router(Senders({peer.name: SenderInfo(peer, 32) for peer in senders}), now)
    return worker.from_router(Submit(name, Request(tokens, len(tokens), len(tokens) + 1)), now)


def used(worker):
    worker.audit()
    return worker.status().pools["full"].used


def exporting():
    worker = Worker(Peer("p"), CONFIG)
    finish_step(worker, worker.from_peer(OTHER, PREFILL, 0))
    return worker


def quarantining():
    """Its request was cancelled under a copy of five pages that does not stop."""
    worker = Worker(Peer("d"), CONFIG)
    (prefill,) = sent(submit(worker, "dead", TOKENS, [OTHER]))
    assert only(StartCopy, worker.from_peer(OTHER, Progress(prefill.transfer, 20, 0, 10), 0))
    assert only(StopCopy, worker.from_router(Cancel("dead"), 0))
    assert used(worker) == 5
    return worker, prefill.transfer


@pytest.mark.parametrize(
    ("steps_s", "share"), [([0.0002] * 9 + [0.008], 1), ([0.01] * 99 + [30], 0.035)], ids=["hiccups", "a stall"]
)
def test_a_full_worker_books_all_its_time_but_a_stall(steps_s, share):
    worker, now = Worker(Peer("w"), replace(CONFIG, max_sequences=1, pool_sizes={"full": 128}, max_length=512)), 0
    steps = only(RunStep, worker.from_router(Submit("r", Request([1], 1, 500)), now))
    for step_s in itertools.islice(itertools.cycle(steps_s), 405):
        result = StepResult({span.sequence_id: [Token(1)] for span in steps.pop(0).plan})
        steps += only(RunStep, worker.step_done(result, now := now + step_s))
    assert worker.status().effort.stream_s / now == pytest.approx(share, rel=0.1)


def test_a_release_may_overtake_its_request():
    worker = Worker(Peer("p"), CONFIG)
    worker.from_peer(OTHER, Release("t"), 0)
    assert sent(worker.from_peer(OTHER, PREFILL, 0)) == [Refuse("t", "it was released")]
    assert not worker.needs_ticks


@pytest.mark.parametrize("fault", ["silence", "broken link"])
def test_an_unreachable_sender_delays_no_later_request_and_is_used_once_it_answers(fault):
    worker = Worker(Peer("d"), CONFIG)
    assert sent(submit(worker, "first", TOKENS, [OTHER]))
    failing = worker.tick(0, 5) if fault == "silence" else worker.peer_lost(OTHER.name, 5)
    finish_step(worker, failing, 5)
    second = submit(worker, "second", TOKENS[::-1], [OTHER], 5)
    assert not sent(second)
    finish_step(worker, second, 5)

    assert worker.needs_ticks
    (probe,) = sent(worker.tick(0, 7))
    assert not sent(worker.tick(0, 7.1))
    (answer,) = sent(Worker(OTHER, CONFIG).from_peer(worker.peer, probe, 7))
    worker.from_peer(OTHER, answer, 7.2)
    assert not worker.needs_ticks
    assert only(Prefill, sent(submit(worker, "third", [7] * 21, [OTHER], 8)))


def test_a_repeated_commit_gets_the_same_answer():
    worker = exporting()
    assert [sent(worker.from_peer(OTHER, message, 1)) for message in (Commit("t"), Commit("t"), PREFILL)] == [
        [Confirm("t")]
    ] * 3
    assert (used(worker), worker.status().counters.handoffs_out) == (0, 1)


def test_a_commit_after_the_lease_is_refused_even_before_the_clock_ticks():
    worker = exporting()
    worker.from_peer(OTHER, Renew("t"), 9)
    assert not sent(worker.tick(0, 18))
    assert sent(worker.from_peer(OTHER, Commit("t"), 19)) == [Refuse("t", "its lease expired")]
    assert used(worker) == 0
    assert worker.exports.locate("t", [("full", 0)]) is None


def test_only_finished_pages_of_an_export_can_be_read():
    worker = Worker(Peer("p"), replace(CONFIG, step_tokens=6))
    finish_step(worker, worker.from_peer(OTHER, PREFILL, 0))
    assert worker.exports.locate("t", [("full", 0)]) == [0]
    for unit in [("full", 1), ("full", -1), ("full", 99), ("state", 0)]:
        assert worker.exports.locate("t", [unit]) is None


@pytest.mark.parametrize("field", FINGERPRINT)
def test_workers_that_differ_refuse_to_pair_and_name_the_field(field):
    theirs, worker = FINGERPRINT | {field: "other"}, Worker(Peer("p"), CONFIG)
    refusal = sent(worker.from_peer(OTHER, Prefill("t", TOKENS, theirs), 0))[-1]
    assert f"differ in {field}" in refusal.reason
    router, hello = Router(10), worker.hello()
    assert not only(Expel, router.join(Join("a", Duty("decode"), "a", hello)))
    other = Join("b", Duty("prefill"), "b", replace(hello, fingerprint=theirs))
    assert router.join(other) == [Expel("b", refusal.reason)]


def test_renewal_never_extends_the_wait_for_a_start_and_that_wait_is_no_hang():
    worker = Worker(Peer("d"), CONFIG)
    (prefill,) = sent(submit(worker, "a", TOKENS, [OTHER]))
    submit(worker, "behind", TOKENS[::-1])
    for second in range(1, 60):
        worker.from_peer(OTHER, Progress(prefill.transfer, 0, 0, 10), second)
        assert worker.tick(0, second) == [Send(OTHER, Renew(prefill.transfer))]
    actions = worker.tick(0, 60)
    assert sent(actions) == [Release(prefill.transfer)]
    assert [(span.sequence_id, span.length) for span in only(RunStep, actions)[0].plan] == [("a", 21)]


def test_quarantined_pages_come_back_when_the_copy_is_known_dead():
    worker, transfer = quarantining()
    assert not only(RunStep, submit(worker, "next", TOKENS))
    finish_step(worker, worker.copy_done(transfer, None, 1))
    assert used(worker) == 0


def test_the_watchdog_cancels_only_the_blocker():
    worker, _ = quarantining()
    submit(worker, "large", TOKENS)
    submit(worker, "small", [1, 2])
    assert [bool(worker.tick(0, now)) for now in (0, 9, 11, 29)] == [False, False, True, False]
    assert worker.status().stuck
    actions = worker.tick(0, 30)
    assert ("it blocked the worker" in only(Warn, actions)[0].text, only(Warn, actions)[0].about) == (True, "large")
    assert [(o.attempt, o.finish) for o in outputs(actions)] == [("large", "error"), ("small", None)]
    assert [(o.attempt, o.finish) for o in outputs(finish_step(worker, actions, 30))] == [("small", "length")]
    assert not worker.status().stuck


def test_cancelling_again_and_again_is_not_progress():
    worker, _ = quarantining()
    for index in range(5):
        submit(worker, f"large{index}", TOKENS)
    actions = [action for now in range(95) for action in worker.tick(0, now)]
    assert [type(action) for action in only(Warn | Exit, actions)] == [Warn, Warn, Exit]


def test_a_slow_step_is_waited_for_but_a_stuck_one_is_not():
    worker = Worker(Peer("d"), CONFIG)
    submit(worker, "a", TOKENS)
    assert not any(worker.tick(now, now) for now in range(1, 1000))
    assert only(Exit, [action for now in range(1000, 1031) for action in worker.tick(999, now)])


def test_a_cancel_that_awaits_the_step_frees_at_once_and_is_reported_after_it():
    def finishes(actions):
        return [output.finish for report in only(Report, actions) for output in report.outputs]

    worker = Worker(Peer("d"), CONFIG)
    stepping = submit(worker, "a", TOKENS)
    assert not finishes(worker.from_router(Cancel("a", awaits_step=True), 0)) and not worker.scheduler.sequences
    assert finishes(finish_step(worker, stepping)) == ["cancelled"]


def test_a_suspect_shares_no_step_with_an_export():
    worker = Worker(Peer("p"), replace(CONFIG, step_tokens=6))
    stepping = worker.from_peer(OTHER, PREFILL, 0)
    assert only(Refuse, sent(worker.from_router(Submit("suspect", Request([1], 1, 20), alone=True), 0)))
    assert only(Refuse, sent(worker.from_peer(OTHER, replace(PREFILL, transfer="u"), 0)))
    assert [span.sequence_id for span in only(RunStep, finish_step(worker, stepping))[0].plan] == ["suspect"]
    worker.from_router(Cancel("suspect"), 0)
    assert not only(Refuse, sent(worker.from_peer(OTHER, replace(PREFILL, transfer="v"), 0)))


@pytest.mark.parametrize("error", [GrammarError("too deep"), GenerationError(str(GrammarError("too deep")))])
def test_a_grammar_is_blamed_by_the_type_of_an_error_and_not_by_its_text(error):
    worker, router = Worker(Peer("d"), CONFIG), Router(10)
    router.join(Join("d", Duty("both"), "d", worker.hello()))
    (tell,) = router.submit("a", Request([1], 1, 9))
    worker.from_router(tell.message, 0)
    (report,) = only(Report, worker.step_done(StepResult(errors={"a.1": error}), 0))
    ending = Update("a", [], 0, "error", "the grammar cannot be followed: too deep", type(error) is GrammarError)
    assert router.report("d", report) == [ending]


def test_choices_share_a_prefill_however_slowly_their_messages_arrive():
    worker, router = Worker(Peer("d"), replace(CONFIG, pool_sizes={"full": 32}, prefix_caching=False)), Router(10)
    router.join(Join("d", Duty("both"), "d", worker.hello()))
    request = Request(TOKENS, len(TOKENS), len(TOKENS) + 1, family="f")
    for tell in [tell for name in "abc" for tell in router.submit(name, request, more=name != "c")]:
        actions = worker.from_router(tell.message, 0)
        while only(RunStep, actions):
            actions = finish_step(worker, actions)
    assert (worker.status().counters.prefill_tokens, used(worker)) == (len(TOKENS) - 1 + 3, 0)
