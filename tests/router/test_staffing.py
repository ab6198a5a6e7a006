"""How many workers each role needs, and the moves and hires that follow, on simulated workers and event by event."""

import itertools

import pytest
from msgspec.structs import replace
from swings import CONFIG, LONG_PROMPTS, LONG_REPLIES, run_phases

from baton.core.request import Request, Token
from baton.protocol.control import (
    Counters,
    Duty,
    Effort,
    Hello,
    Join,
    Output,
    PoolStatus,
    Report,
    SenderInfo,
    WorkerStatus,
)
from baton.protocol.messages import Peer
from baton.router.actions import Reassigned
from baton.router.records import Loan
from baton.router.roles import HOLD_TICKS
from baton.router.router import Router
from baton.router.scaling import Bounds, Hire, Limits, Retire, Scaler

IDLE = WorkerStatus(False, 0, 0, {}, Counters(), effort=Effort())
PROMPTS, STREAMS = (1, 0, 0), (0, 0, 1)


def test_roles_follow_swings_that_no_fixed_split_serves():
    phases = [LONG_REPLIES, LONG_PROMPTS]
    run, best = run_phases(phases, 8, 4, 0.65, 300, moves=True), run_phases(phases[1:], 8, 6, 0.65, 300, moves=False)
    assert run.good[0] > 0.9 * run.offered[0] and run.good[1] > 0.9 * best.good[0] > 0.8 * best.offered[0]
    # It may give back what it took to work off a queue.
    turns = [role for role, _ in itertools.groupby(move.role for at_s, move in run.fleet.moves if at_s < 600)]
    assert turns in (["decode", "prefill"], ["decode", "prefill", "decode"])
    for phase, prefill in (LONG_PROMPTS, 4), (LONG_REPLIES, 5):
        fixed = run_phases([phase], 8, prefill, 0.65, 120, moves=False)
        assert fixed.good[0] < fixed.offered[0] / 2


@pytest.mark.parametrize(
    ("phase", "config"),
    [
        (LONG_PROMPTS, CONFIG),
        (LONG_REPLIES, CONFIG),
        (LONG_REPLIES, replace(CONFIG, max_sequences=4)),
        (LONG_REPLIES, replace(CONFIG, pool_sizes={"full": 14})),
    ],
    ids=["prompts", "the target limits", "rows limit", "the pool limits"],
)
def test_the_workers_that_are_said_to_be_needed_suffice_and_half_of_them_do_not(monkeypatch, phase, config):
    def run(prefill, decode):
        return run_phases([phase], prefill + decode, prefill, 4 / (prefill + decode), 60, moves=False, config=config)

    readings, tick = [], Router.tick
    monkeypatch.setattr(Router, "tick", lambda self: readings.append(self.demand.workers_needed) or tick(self))
    run(8, 16)
    prefill, decode = (max(one[role] for one in readings) for role in ("prefill", "decode"))
    enough, half = run(prefill, decode), run(prefill // 2, max(1, decode // 2))
    assert enough.good[0] > 0.9 * enough.offered[0] and half.good[0] < 0.7 * half.offered[0]


class Bench:
    """Routers whose workers do what the test says."""

    def __init__(self, prefill, decode, routers=1, **settings):
        self.routers, self.efforts = [Router(99, **settings) for _ in range(routers)], {}
        self.router, self.members = self.routers[0], self.routers[0].members
        for role, count in ("prefill", prefill), ("decode", decode):
            for index in range(count):
                self.join(f"{role}-{index}", role)

    def join(self, worker, role, max_length=99):
        self.efforts[worker] = 0, 0, 0
        for router in self.routers:
            router.join(Join(worker, Duty(role), worker, Hello(Peer(worker), {}, max_length, 8, IDLE)))

    def tick(self, **work):
        """Each worker of a role that is named does that work. Returns each router's moves."""
        for worker, member in self.members.items():
            done = work.get(member.role, (0, 0, 0))
            effort = self.efforts[worker] = [sum(pair) for pair in zip(self.efforts[worker], done, strict=True)]
            # A prompt takes a second.
            status = replace(member.status, effort=Effort(*effort), counters=Counters(handoffs_out=int(effort[0])))
            for router in self.routers:
                router.report(worker, Report([], status))
        return [[one for one in router.tick() if isinstance(one, Reassigned)] for router in self.routers]

    def count(self, role):
        return sum(member.role == role for member in self.members.values())


def test_one_decode_worker_stays_and_it_is_one_that_answers():
    bench = Bench(1, 2, moves_roles=True)
    bench.router.report("decode-0", Report([], replace(IDLE, stuck=True)))
    assert not any(bench.tick(prefill=(3, 0, 0))[0] for _ in range(50))
    bench.router.report("decode-0", Report([], IDLE))
    assert [move for _ in range(50) for move in bench.tick(prefill=(3, 0, 0))[0]] == [("decode-1", "prefill")]


def test_a_move_is_not_undone_at_once():
    bench = Bench(2, 6, moves_roles=True)
    moves = next(moves for _ in range(9) for moves in bench.tick(prefill=(3, 0, 0)) if moves)
    for worker, _ in moves:
        bench.router.leave(worker, None)
    waits = next(ticks for ticks in range(99) if bench.tick(decode=(0, 0, 3))[0])
    assert waits + 1 == HOLD_TICKS


def test_traffic_that_swings_faster_than_roles_should_is_followed_less_and_less():
    bench, loads = Bench(4, 4, moves_roles=True), [(4.8, 1.5), (1.5, 4)]
    moved_at = []
    for tick in range(800):
        prefill, decode = loads[tick // 25 % 2]
        work = {"prefill": (prefill / bench.count("prefill"), 0, 0), "decode": (0, 0, decode / bench.count("decode"))}
        moved_at += [tick] * bool(bench.tick(**work)[0])
    assert sum(tick < 100 for tick in moved_at) >= 2 and sum(tick >= 400 for tick in moved_at) <= 4


@pytest.mark.parametrize(("roles", "work"), [((5, 3), (0.95, 0.33)), ((3, 5), (0.33, 0.85))], ids=["prefill", "decode"])
def test_a_worker_that_will_not_be_missed_moves_for_a_small_gain(roles, work):
    bench = Bench(*roles, moves_roles=True, target_first_token_s=9)
    moves = [move for _ in range(30) for move in bench.tick(prefill=(work[0], 0, 0), decode=(0, 0, work[1]))[0]]
    assert [move.role for move in moves] == ["prefill" if work[0] > work[1] else "decode"]


def test_no_more_workers_move_than_bring_calm():
    bench = Bench(7, 1, moves_roles=True)
    moves = next(moves for _ in range(30) for moves in bench.tick(prefill=(0.02, 0, 0), decode=(0, 0, 1.1)) if moves)
    assert len(moves) == 1


def streams_that_move(*, moves_roles=True, is_cached=True, other=IDLE, loan=None):
    """Of three on a worker that turns to prefill."""
    router = Router(99, moves_roles=moves_roles)
    router.join(Join("old", Duty("decode"), "", Hello(Peer("old"), {}, 99, 8, IDLE, page_tokens=4)))
    for index in range(3):
        router.submit(f"r{index}", Request([index] * 20, 20, 99), loan)
        keys = dict.fromkeys(router.jobs[f"r{index}"].prefix_keys(4), is_cached)
        router.report("old", Report([Output(f"r{index}.1", [Token(7)])], IDLE, keys))
    router.join(Join("other", Duty("decode"), "", Hello(Peer("other"), {}, 99, 8, other, page_tokens=4)))
    router.set_role("old", "prefill")
    moved = list(router.members["other"].jobs.values())
    assert all(job.prefiller.id == "old" for job in moved) and len(moved) + len(router.members["old"].jobs) == 3
    return len(moved)


def test_streams_leave_a_worker_that_turns_to_prefill_if_a_handoff_does_it_and_there_is_room():
    assert streams_that_move() == 3
    assert streams_that_move(is_cached=False) == streams_that_move(moves_roles=False) == 0
    assert streams_that_move(other=replace(IDLE, pools={"full": PoolStatus(15, 0, 0, 0)})) == 2
    assert streams_that_move(other=replace(IDLE, stuck=True)) == 0
    assert streams_that_move(loan=Loan(SenderInfo(Peer("outside"), 99), 0)) == 0


def test_choices_that_have_not_begun_stay_together_on_a_worker_that_turns_to_prefill():
    bench = Bench(0, 2, moves_roles=True)
    for index in range(2):
        bench.router.submit(f"r{index}", Request([1, 2], 2, 9, family="f"))
    bench.router.set_role(bench.router.jobs["r0"].member.id, "prefill")
    assert [job.attempts for job in bench.router.jobs.values()] == [1, 1]


def test_no_request_is_moved_to_a_worker_that_turns_with_its_own():
    bench = Bench(2, 6, moves_roles=True)
    for index in range(6):
        bench.router.submit(f"r{index}", Request([index, 2], 2, 9))
    bench.router.report("decode-4", Report([Output("r4.1", finish="stop")], IDLE))
    moves = next(moves for _ in range(9) for moves in bench.tick(prefill=(3, 0, 0)) if moves)
    assert [move.worker for move in moves[:2]] == ["decode-5", "decode-4"] and bench.router.jobs["r5"].attempts == 2


def test_two_routers_make_the_same_moves():
    bench = Bench(2, 6, routers=2, moves_roles=True)
    moves = [bench.tick(prefill=PROMPTS) for _ in range(20)]
    assert any(first for first, _ in moves) and all(first == second for first, second in moves)


def test_a_fleet_whose_decode_workers_do_not_come_back_gets_its_largest_worker_for_one():
    bench = Bench(2, 1, moves_roles=True)
    bench.join("prefill-2", "prefill", max_length=200)
    bench.router.leave("decode-0", "it died")
    assert not any(bench.tick()[0] for _ in range(30)) and bench.tick() == [[("prefill-2", "decode")]]


def test_busy_workers_of_a_release_that_measures_nothing_count_whole_and_stay_as_they_are():
    bench = Bench(1, 3, moves_roles=True)
    bench.router.leave("prefill-0", None)
    bench.router.join(Join("old", Duty("prefill"), "", Hello(Peer("old"), {}, 99, 8, replace(IDLE, effort=None))))
    for _ in range(40):
        for worker, member in bench.members.items():
            bench.router.report(worker, Report([], replace(member.status, running=int(worker == "old"))))
        assert not any(isinstance(action, Reassigned) for action in bench.router.tick())
    assert bench.router.demand.workers_needed["prefill"] == 2


def test_a_pause_keeps_the_demand_as_it_was():
    scaler = scaler_of(bench := Bench(1, 2))
    scaled(bench, scaler, 20, decode=(0, 0, 0.7))
    bench.router.pause("keep")
    assert not scaled(bench, scaler, 99) and bench.router.demand.workers_needed["decode"] == 2


def test_a_worker_that_holds_less_than_the_decode_workers_stays_with_prefill():
    bench = Bench(0, 1, moves_roles=True)
    bench.join("prefill-0", "prefill", max_length=50)
    bench.join("prefill-1", "prefill")
    assert [move for _ in range(50) for move in bench.tick(decode=(0, 0, 3))[0]] == [("prefill-1", "decode")]


def test_a_router_that_was_held_up_does_not_take_the_work_meanwhile_for_a_surge():
    bench = Bench(1, 1)
    bench.tick(prefill=(600, 0, 0))
    assert bench.router.demand.workers_needed == {"prefill": 1, "decode": 1}


def test_an_idle_router_forgets_the_demand_and_then_needs_no_ticks():
    bench = Bench(1, 1)
    for _ in range(20):
        bench.tick(prefill=PROMPTS, decode=STREAMS)
    assert bench.router.demand.workers_needed == {"prefill": 2, "decode": 2}
    for _ in range(40):
        bench.tick()
    assert bench.router.demand.workers_needed == {"prefill": 0, "decode": 1} and not bench.router.needs_ticks


def scaled(bench, scaler, ticks, **work):
    actions = []
    for _ in range(ticks):
        bench.tick(**work)
        actions += [one for one in scaler.tick(stamp=1) if isinstance(one, Hire | Retire)]
    return actions


def scaler_of(bench, is_pooled=False):
    limits = Limits({"prefill": Bounds(1, 1), "decode": Bounds(1, 3)}, 5, is_pooled)
    return Scaler(bench.router, limits, {worker: member.role for worker, member in bench.members.items()})


def test_workers_are_added_within_bounds_and_not_for_a_burst():
    scaler = scaler_of(bench := Bench(1, 1))
    assert not scaled(bench, scaler, 8, decode=(0, 0, 1.5)) + scaled(bench, scaler, 30)
    assert scaled(bench, scaler, 99, prefill=PROMPTS, decode=(0, 0, 4)) == [
        Hire(f"decode-{n}", "decode") for n in (1, 2)
    ]
    # They never came up.
    assert scaled(bench, scaler, 99) == [Retire("decode-2"), Retire("decode-1")]
    assert scaled(bench, scaler, 99, decode=STREAMS) == [Hire("decode-3", "decode")]


def test_where_roles_move_only_the_sum_is_bounded():
    scaler = scaler_of(bench := Bench(1, 1), is_pooled=True)
    assert scaled(bench, scaler, 99, prefill=(4, 0, 0)) == [Hire(f"prefill-{n}", "prefill") for n in (1, 2)]


def test_a_spare_worker_goes_only_when_it_has_let_go_of_everything():
    scaler = scaler_of(bench := Bench(1, 2))
    for index in range(2):
        bench.router.submit(f"r{index}", Request([1, 2], 2, 9))
    for worker in "decode-0", "decode-1":
        bench.router.report(worker, Report([], replace(IDLE, running=1)))
    assert not scaled(bench, scaler, 30) and scaler.leaving == "decode-1"
    assert len(bench.members["decode-0"].jobs) == 2
    bench.router.report("decode-1", Report([], IDLE))
    assert scaled(bench, scaler, 30) == [Retire("decode-1")]


def test_a_worker_that_is_leaving_stays_if_the_other_dies():
    scaler = scaler_of(bench := Bench(1, 2))
    assert any(scaled(bench, scaler, 1) or scaler.leaving for _ in range(99))
    bench.router.leave("decode-0", "it died")
    assert not scaled(bench, scaler, 1) and not bench.members["decode-1"].draining
