"""The scheduler and the cache, over every kind of state, with the simulator's model of hashes."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.cache.cache import Cache
from baton.core.request import Request
from baton.core.state import StateSpec
from baton.scheduler.drafts import Drafter
from baton.scheduler.pacing import Pacer
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Stage
from baton.sim.model import lone_run, run_step

MIXES = [("full",), ("window",), ("state",), ("full", "window"), ("full", "state"), ("full", "window", "state")]


class Bench:
    def __init__(self, kinds, page_tokens=4, window=8, step_tokens=64, full=100, window_pages=100, state=20, drafts=0):
        self.pacer = Pacer(0.1, math.inf)
        self.spec = StateSpec(page_tokens, dict.fromkeys(kinds, 1), window if "window" in kinds else 0)
        self.cache = Cache(self.spec, {"full": full, "window": window_pages, "state": state})
        self.scheduler = Scheduler(self.cache, 8, step_tokens, self.pacer, drafts)
        self.memory, self.answers, self.finished = {}, {}, []

    def add(self, tokens, output=1):
        sequence = self.scheduler.add(str(len(self.answers)), Request(list(tokens), len(tokens), len(tokens) + output))
        self.answers[sequence] = []
        return sequence

    def step(self):
        plan = self.scheduler.schedule().plan
        assert 0 < sum(span.length for span in plan) <= self.scheduler.step_tokens
        for sequence, tokens, finish in self.scheduler.apply(run_step(self.spec, self.memory, plan)):
            self.answers[sequence] += tokens
            if finish:
                assert self.answers[sequence] == lone_run(self.spec, sequence.request)
                self.finished.append(sequence)
        self.cache.audit(self.scheduler.holdings())
        return plan

    def drain(self):
        while self.scheduler.sequences:
            self.step()
        assert not any(pool.used for pool in self.cache.pools.values())

    def hit(self, tokens, output=1):
        sequence = self.add(tokens, output)
        self.drain()
        return sequence.cached_tokens


@given(
    kinds=st.sampled_from(MIXES),
    page_tokens=st.integers(1, 5),
    window=st.integers(1, 11),
    step_tokens=st.integers(1, 20),
    spare=st.integers(0, 3),
    moves=st.lists(
        st.one_of(
            st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 10)), st.integers(-3, 5)
        ),
        max_size=30,
    ),
)
def test_any_traffic_gets_lone_answers_from_the_smallest_pools(kinds, page_tokens, window, step_tokens, spare, moves):
    spec = StateSpec(page_tokens, {}, window)
    sizes = {"full": spec.pages_for(30) + spare, "window_pages": spec.window_span_pages + spare, "state": 1 + spare}
    bench = Bench(kinds, page_tokens, window, step_tokens, **sizes, drafts=spare)
    for move in moves:
        live = list(bench.scheduler.sequences.values())
        if isinstance(move, tuple):
            bench.add(*move)
        elif live and move < 0:
            bench.scheduler.end(live[move % len(live)])
        elif live:
            bench.step()
    bench.drain()


def test_memory_is_taken_as_a_sequence_grows():
    bench = Bench(["full"])
    bench.add(range(6), output=300)
    bench.step()
    assert bench.cache.pools["full"].used == 2


def test_a_large_request_is_not_starved_by_small_ones():
    bench = Bench(["full"], full=10)
    bench.add([1] * 8, output=5)
    large = bench.add([2] * 38)
    for step in range(8):
        bench.add([3, step], output=5)
        bench.step()
    assert bench.finished[1] is large


def test_sequences_take_turns_when_they_outnumber_the_budget():
    bench = Bench(["full"], step_tokens=3)
    for token in range(3):
        bench.add([token], output=50)
    bench.step()
    bench.scheduler.step_tokens = 1
    assert [bench.step()[0].sequence_id for _ in range(6)] == list("012012")


def test_pressure_revokes_a_reservation_before_it_preempts():
    bench = Bench(["full"], full=5)
    first, second, imported = bench.add([1] * 4, output=8), bench.add([2] * 4, output=4), bench.add([3] * 12)
    imported.may_import = True
    bench.step()
    assert imported.stage is Stage.RESERVED
    bench.step()
    assert (first.stage, second.stage, imported.stage) == (Stage.RUNNING, Stage.RUNNING, Stage.WAITING)
    assert bench.scheduler.preemptions == 0


@pytest.mark.parametrize("kinds", MIXES)
def test_equal_prompts_that_arrive_together_are_computed_once(kinds):
    bench = Bench(kinds, step_tokens=16)
    for _ in range(4):
        bench.add(range(42))
    bench.drain()
    assert bench.scheduler.prefill_tokens == 42 + 3 * 2


def test_a_prefix_is_evicted_from_its_end():
    bench = Bench(["full"], full=10)
    bench.hit(range(33))
    bench.hit(range(100, 116))
    assert bench.hit(range(33)) == 24


def test_a_prefix_whose_window_is_gone_is_not_resumed_from():
    bench = Bench(["full", "window"], window_pages=4, step_tokens=4)
    bench.hit(range(41))
    assert bench.hit([*range(41), 7, 7, 7]) == 40
    assert bench.hit([*range(20), 7]) == 0


def test_pages_that_left_the_window_stay_reusable():
    bench = Bench(["window"], step_tokens=4)
    bench.hit(range(61))
    assert bench.cache.pools["window"].peak <= 3
    assert bench.hit([*range(20), 7]) == 20


def test_a_hit_is_a_length_that_every_kind_accepts():
    """The window could resume at 20 and the recurrent state at 28 or 40, but only 12 suits both."""
    bench = Bench(["window", "state"])
    bench.hit(range(13))
    longer = bench.add(range(41))
    bench.drain()
    windows = bench.cache.pools["window"]
    for page in (6, 9):
        windows.unpublish(windows.lookup(longer.keys[page]))
    assert bench.hit(range(42)) == 12


def test_recurrent_state_is_saved_at_the_ends_and_at_branch_points_only():
    bench, system = Bench(["state"]), list(range(100, 142))
    first = bench.add([*system, *range(20)], output=30)
    bench.drain()
    assert bench.cache.pools["state"].cached == 3
    assert bench.hit([*first.tokens, 1, 2, 3]) == 88
    assert [bench.hit([*system, *[question] * 20]) for question in (7, 8, 9)] == [0, 40, 40]


@pytest.mark.parametrize("kinds", MIXES)
@pytest.mark.parametrize("drafts", [0, 5])
@pytest.mark.parametrize("dropped", [1, 4, 12])
def test_the_next_turn_hits_without_the_prompts_end_and_a_long_answer(kinds, drafts, dropped):
    for length in range(40, 44):
        bench = Bench(kinds, window_pages=14, state=3, drafts=drafts)
        bench.hit(range(length), output=200)
        assert bench.hit([*range(length - dropped), *[99] * 20]) > length - 12 - 4


@pytest.mark.parametrize("kinds", MIXES)
def test_the_next_turn_hits_at_the_end_of_an_answer_that_it_keeps(kinds):
    for output in range(200, 204):
        bench = Bench(kinds, window_pages=14, state=3)
        first = bench.add(range(40), output)
        bench.drain()
        assert bench.hit([*first.tokens, 99]) >= 40 + output - 4


@pytest.mark.parametrize("kind", ["state", "window"])
def test_what_the_next_turn_needs_is_as_young_as_the_answers_end(kind):
    bench = Bench([kind])
    bench.add(range(40), output=40)
    while bench.scheduler.generated_tokens < 20:
        bench.step()
    bench.hit([7] * 22)
    pool = bench.cache.pools[kind]
    taken = [pool.allocate() for _ in range(pool.total - 2)]
    for unit in taken:
        pool.release(unit)
    assert bench.hit([*range(36), *[99] * 20]) == 28


def test_a_lack_of_slots_delays_admission_only():
    bench = Bench(["state"], state=2)
    for token in range(6):
        bench.add([token] * 3, output=12)
    assert [len(bench.step()) for _ in range(36)] == [2] * 36
    assert len(bench.finished) == 6


def test_a_short_prompt_does_not_wait_behind_long_ones():
    bench = Bench(["full"], step_tokens=16, full=400)
    for token in range(3):
        bench.add([token] * 300)
    bench.step()
    short = bench.add([9] * 12)
    bench.step()
    bench.step()
    assert bench.finished == [short]


@pytest.mark.parametrize("kinds", MIXES)
def test_a_short_prompt_passes_those_that_wait_for_a_shared_prefix(kinds):
    bench = Bench(kinds, step_tokens=16, full=400)
    for _ in range(12):
        bench.add(range(302))
    short = bench.add([9] * 12)
    bench.step()
    bench.step()
    assert bench.finished == [short]
    bench.drain()
    assert bench.scheduler.prefill_tokens == 302 + 11 * 2 + 12


def test_a_prompt_that_waited_for_a_prefix_gets_its_place_back():
    bench = Bench(["full"], step_tokens=16, full=400)
    bench.scheduler.max_sequences = 2
    bench.add(range(102), output=99)
    waiter = bench.add(range(102))
    for step in range(16):
        bench.add([200, step])
        bench.add([201, step])
        bench.step()
    assert waiter in bench.finished and bench.scheduler.waiting_count


def test_a_long_prompt_keeps_half_the_budget_under_a_flood_of_short_ones():
    bench = Bench(["full"], step_tokens=32, full=400)
    long = bench.add([1] * 300)
    for step in range(24):
        for copy in range(3):
            bench.add([2 + copy, step] * 8)
        bench.step()
    assert long in bench.finished


@pytest.mark.parametrize("seconds_per_token", [0.001, 0.004])
def test_chunks_follow_the_measured_cost_only_while_there_are_streams(seconds_per_token):
    bench = Bench(["full"], step_tokens=200, full=1000)
    stream = bench.add([1], output=99)
    bench.add([2] * 3000)
    for _ in range(20):
        plan = bench.step()
        duration_s = 0.02 + seconds_per_token * sum(span.length for span in plan)
        bench.pacer.observe(plan, duration_s)
    assert 0.07 < duration_s < 0.1
    bench.scheduler.end(stream)
    assert bench.step()[0].length == 200


@pytest.mark.parametrize("kinds", [kinds for kinds in MIXES if "state" in kinds])
def test_drafts_save_as_many_steps_with_recurrent_state_and_leave_its_checkpoints(kinds):
    bench = Bench(kinds, drafts=6)
    sequence = bench.add(range(9), output=70)
    right = [*range(9), *(token.id for token in lone_run(bench.spec, sequence.request))]
    sequence.drafter.draft = lambda tokens, most: right[len(tokens) : len(tokens) + most]
    while len(sequence.tokens) == 9:
        bench.step()
    for known in range(23, 80, 7):
        bench.step()
        assert len(sequence.tokens) == known
        assert bench.cache.pools["state"].lookup(sequence.keys[(known - 7) // 4 - 1]) is not None
    assert bench.finished == [sequence]


def test_drafts_grow_with_the_match():
    text = [1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert [Drafter().draft([*text, 0, *text[:copied]], 3) for copied in (2, 3, 4, 6)] == [[], [4], [5, 6], [7, 8, 9]]
    assert Drafter().draft([1, 2] * 5, 5) == [1, 2, 1, 2, 1]
