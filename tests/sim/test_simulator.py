"""Seeds of the simulator, and bugs planted from outside to show that its checks can fail."""

import pytest
from msgspec.structs import replace

from baton.cache.cache import Cache
from baton.cache.holds import Pin
from baton.cache.recurrent import RecurrentState
from baton.cache.trail import Trail
from baton.protocol.control import Adopt, Cancel, Duty, JoinReply
from baton.protocol.receiver import Receiver
from baton.protocol.sender import Sender
from baton.router import gate, roles
from baton.router.blame import Blame
from baton.router.editions import Editions
from baton.router.membership import Membership
from baton.router.records import Job
from baton.router.roles import Rebalancer
from baton.router.router import Router
from baton.router.scaling import Scaler
from baton.scheduler.deferrals import Deferral
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Stage
from baton.sim.checks import run_seed
from baton.worker.accord import Accord
from baton.worker.errands import Errands
from baton.worker.liaison import Liaison
from baton.worker.lines import TellProcess
from baton.worker.loads import Loads
from baton.worker.saves import Saves
from baton.worker.stored import StoredCache
from baton.worker.switchboard import Switchboard


@pytest.mark.parametrize("first", range(0, 1500, 500))
def test_seeds_keep_every_promise(first):
    for seed in range(first, first + 500):
        try:
            run_seed(seed)
        except Exception as error:
            raise AssertionError(f"replay with: python -m baton.sim --replay {seed}") from error


def test_a_reply_outlives_its_only_worker_while_other_routers_change_its_adapter():
    assert run_seed(4255).clients.endings["q7"][1].finish == "length"


def test_a_router_forgets_a_worker_that_was_removed_behind_a_broken_link():
    assert "w1" not in run_seed(30878).fronts[0].router.members


def test_a_suspect_is_not_failed_for_a_step_of_another_routers_request():
    assert run_seed(90667).clients.endings["q19"][1].finish == "length"


def test_a_seed_replays_exactly():
    def trace(seed):
        lines = []
        run_seed(seed, lines.append)
        return lines

    assert all(trace(seed) == trace(seed) for seed in range(20))
    assert trace(1) != trace(2)


def pages_not_freed_on_a_cancel_mid_transfer(patch):
    end = Scheduler.end

    def forgetful_end(self, sequence):
        if sequence.stage is Stage.RESERVED:
            sequence.holding = None
        return end(self, sequence)

    patch(Scheduler, "end", forgetful_end)


def pages_freed_under_a_running_copy(patch):
    """The books still add up, so only a wrong token can show it."""

    class EmptyPin(Pin):
        def held(self):
            return iter(())

    patch(Cache, "pin", lambda _, owner, holding, units: EmptyPin(owner, [(u[0], holding.locate(u)) for u in units]))


def refuse_admission(patch, refuses):
    first_waiting, admit = Scheduler._first_waiting, Scheduler._admit

    def choosy_admit(self, *arguments):
        self._first_waiting = lambda: None if (s := first_waiting(self)) and refuses(self, s) else s
        admit(self, *arguments)
        del self._first_waiting

    patch(Scheduler, "_admit", choosy_admit)


def the_prefill_budget_applied_to_imports(patch):
    refuse_admission(patch, lambda self, s: s.may_import and len(s.tokens) > self.step_tokens)


def recompute_that_needs_a_single_step(patch):
    refuse_admission(patch, lambda self, s: len(s.tokens) > max(len(s.request.tokens), self.step_tokens))


def a_wait_by_choice_holds_up_the_queue(patch):
    refuse_admission(patch, lambda self, s: any(deferred < s for deferred in self._deferred))


def a_wait_by_choice_outlasts_its_reason(patch):
    patch(Deferral, "is_over", property(lambda deferral: deferral.elder.stage is not Stage.RUNNING))


def history_taken_from_the_remaining_tokens(patch):
    open_holding = Cache.open

    def open_with_short_history(self, holding, goal, imported):
        length = holding.length
        if imported and "window" in self.pools:
            holding.length -= self.longest_hit(holding.keys, length)
        missing = open_holding(self, holding, goal, imported)
        holding.length = length
        return missing

    patch(Cache, "open", open_with_short_history)


def slots_left_out_of_admission(patch):
    patch(RecurrentState, "fits", lambda *_: True)


def drafts_left_in_recurrent_state(patch):
    patch(RecurrentState, "tentative", lambda *_: 0)


def accepted_drafts_never_put_into_recurrent_state(patch):
    advance = Scheduler._advance
    patch(Scheduler, "_advance", lambda self, one, span, tokens: advance(self, one, span._replace(tentative=0), tokens))


def a_lost_release_is_never_made_up_for(patch):
    patch(Sender, "tick", lambda *_: [])


def an_import_waits_for_ever(patch):
    patch(Receiver, "tick", lambda *_: [])


def a_step_interrupted_while_some_still_want_it(patch):
    wanted = property(lambda self: self.stepping and all(one.stage is Stage.RUNNING for one, _ in self._in_step))
    patch(Scheduler, "step_is_wanted", wanted)


def any_model_may_join(patch):
    judge = Membership.judge
    patch(Membership, "judge", lambda *a, **k: reply if (reply := judge(*a, **k)).may_retry else JoinReply())


def a_namesake_passes_for_the_worker_itself(patch):
    start = Liaison.__init__
    patch(Liaison, "__init__", lambda self, worker, role, incarnation, model: start(self, worker, role, "same", model))


def a_dead_namesake_is_never_checked_on(patch):
    patch(Router, "probe", lambda _: [])


def a_worker_that_dials_again_keeps_its_old_requests(patch):
    patch(Router, "answer", lambda self, join: (self.membership.judge(join, has_requests=bool(self.jobs)), []))


def a_restart_undoes_what_the_operator_asked(patch):
    patch(Membership, "duty_of", lambda self, worker, at_start: at_start)


def the_worker_forgets_its_duty(patch):
    hear = Liaison.from_router
    patch(Liaison, "from_router", lambda self, address, m: [] if isinstance(m, Duty) else hear(self, address, m))


def a_worker_keeps_a_dead_routers_requests(patch):
    evict = Switchboard.evict
    patch(
        Switchboard,
        "evict",
        lambda self, tenant: [one for one in evict(self, tenant) if not isinstance(one[0], Cancel)],
    )


def a_routers_death_ends_the_others_requests(patch):
    evict = Switchboard.evict
    patch(Switchboard, "evict", lambda self, one: [*evict(self, one), *map(TellProcess, map(Cancel, self._owners))])


def a_worker_dials_only_once_after_its_router_dies(patch):
    ended = Liaison.link_ended
    patch(Liaison, "link_ended", lambda self, at, why, **k: ended(self, at, why, **k)[: 0 if why else None])


def two_addresses_pass_for_two_routers(patch):
    patch(Liaison, "_has_twin", lambda *_: False)


def a_suspect_shares_its_worker_with_other_routers_requests(patch):
    submit = Switchboard._submit
    patch(Switchboard, "_submit", lambda self, tenant, one: submit(self, tenant, replace(one, alone=False)))


def a_router_hears_only_of_its_own_steps(patch):
    patch(Switchboard, "send_digests", lambda _: [])


def one_router_changes_the_weights_under_another(patch):
    hear = Accord.from_router

    def with_everyones_vote(self, tenant, message):
        for other in self._tenants.values() if isinstance(message, Adopt) else ():
            other.vote = message.edition
        return hear(self, tenant, message)

    patch(Accord, "from_router", with_everyones_vote)
    patch(Editions, "note_adopted", lambda self, member, edition: setattr(member, "edition", edition))


def a_pause_does_not_wait_for_other_routers(patch):
    patch(Router, "is_still", property(Router._holds_all))


def a_router_does_not_follow_anothers_change(patch):
    patch(Editions, "follow", lambda *_: [])


def a_suspect_is_condemned_without_a_run_alone(patch):
    patch(Blame, "is_suspect", property(lambda _: False))
    patch(Blame, "is_conclusive", lambda self, admitted: self.faults > 0)


def the_cache_outlives_its_weights(patch):
    patch(Cache, "forget", lambda _: None)


def a_reply_goes_on_with_other_weights(patch):
    patch(
        Job,
        "runs_on",
        lambda self, edition: self.is_bound and edition.serves(edition.weights.digest, self.request.adapter),
    )


def a_change_does_not_wait_for_running_requests(patch):
    patch(Editions, "awaits", lambda *_: False)


def a_worker_that_comes_back_keeps_its_old_weights(patch):
    welcome = Editions.welcome
    patch(Editions, "welcome", lambda self, theirs: [] if self.current else welcome(self, theirs))


def adapters_share_cached_prefixes(patch):
    bound = gate.with_adapter_of
    patch(gate, "with_adapter_of", lambda *both: (request := bound(*both)) and replace(request, cache_salt=b""))


def a_pause_lets_new_requests_in(patch):
    patch(gate.Gate, "holds", lambda self, job: not job.is_bound and self._editions.delays(job.request.adapter))


def a_save_does_not_pin_its_pages(patch):
    copy_out = Saves._copy_out

    def without_pin(self, kind, now):
        copy_out(self, kind, now)
        if pin := self.pins.get(kind):
            self._cache.release(pin)
            pin.units.clear()

    patch(Saves, "_copy_out", without_pin)


def a_load_goes_on_past_an_unsound_entry(patch):
    close = Loads._close_batch
    patch(Loads, "_close_batch", lambda self, load, units, sound_count: close(self, load, units, len(units)))


def a_request_waits_for_a_stalled_disk(patch):
    patch(Errands, "tick", lambda *_: None)


def stored_entries_outlive_their_weights(patch):
    patch(StoredCache, "change_scope", lambda *_: None)


def the_last_checkpoint_of_a_reply_is_not_stored(patch):
    patch(Trail, "release", lambda *_: None)


def copies_for_the_disk_have_no_limit(patch):
    start = Saves.__init__
    patch(Saves, "__init__", lambda self, config, *rest: start(self, replace(config, pending_bytes=10**9), *rest))


def the_last_decode_worker_may_be_moved(patch):
    def move_all(self, tick=Rebalancer.tick):
        moves = tick(self)
        return dict.fromkeys(self._members, "prefill") if "prefill" in moves.values() else moves

    patch(Rebalancer, "tick", move_all)


def a_move_may_be_undone_at_once(patch):
    patch(Rebalancer, "_may_move_to", lambda *_: True)
    patch(roles, "_NOISE", 0)


def a_worker_is_removed_without_a_drain(patch):
    patch(Scaler, "_dismiss", lambda self, staff, *_: [self._retire(staff[-1])])


def spare_workers_stay(patch):
    patch(Scaler, "_dismiss", lambda *_: [])


@pytest.mark.parametrize(
    ("plant", "symptom", "first_seed"),
    [
        (pages_not_freed_on_a_cancel_mid_transfer, "differ from what their owners list", 1),
        (pages_freed_under_a_running_copy, "got a wrong token", 320),
        (the_prefill_budget_applied_to_imports, "blocked the worker|again and again", 1),
        (recompute_that_needs_a_single_step, "blocked the worker|again and again", 0),
        (a_wait_by_choice_holds_up_the_queue, "was held up", 72),
        (a_wait_by_choice_outlasts_its_reason, "was passed|was held up", 19),
        (history_taken_from_the_remaining_tokens, "failed|wrong token|out of range|no longer holds", 87),
        (slots_left_out_of_admission, "dictionary is empty", 7),
        (drafts_left_in_recurrent_state, "got a wrong token", 13),
        (accepted_drafts_never_put_into_recurrent_state, "got a wrong token", 29),
        (a_lost_release_is_never_made_up_for, "still busy", 48),
        (an_import_waits_for_ever, "still busy|a lease ran out", 9),
        (a_step_interrupted_while_some_still_want_it, "got a wrong token", 0),
        (any_model_may_join, "let in with another model", 11),
        (a_namesake_passes_for_the_worker_itself, "took the place of its namesake", 2),
        (a_dead_namesake_is_never_checked_on, "still busy", 78),
        (a_worker_that_dials_again_keeps_its_old_requests, "still busy", 37),
        (a_restart_undoes_what_the_operator_asked, "has the wrong duty", 72),
        (the_worker_forgets_its_duty, "disagree on its duty", 2),
        (a_worker_keeps_a_dead_routers_requests, "kept the requests of a router that is gone", 53),
        (a_routers_death_ends_the_others_requests, "cancelled unasked", 72),
        (two_addresses_pass_for_two_routers, "dialled again|still busy", 6),
        (a_suspect_shares_its_worker_with_other_routers_requests, "brought down a worker", 921),
        (a_router_hears_only_of_its_own_steps, "is stale", 8),
        (one_router_changes_the_weights_under_another, "got a wrong token|were replaced", 250),
        (a_pause_does_not_wait_for_other_routers, "a pause was answered before", 12),
        (a_router_does_not_follow_anothers_change, "still busy", 12),
        (a_worker_dials_only_once_after_its_router_dies, "never came back|no worker was available|had not read it", 2),
        (a_suspect_is_condemned_without_a_run_alone, "brought down a worker", 37),
        (the_cache_outlives_its_weights, "got a wrong token", 76),
        (a_reply_goes_on_with_other_weights, "got a wrong token|were replaced", 25),
        (a_change_does_not_wait_for_running_requests, "no worker was available", 488),
        (a_worker_that_comes_back_keeps_its_old_weights, "left behind|no worker was available", 4),
        (adapters_share_cached_prefixes, "got a wrong token", 2),
        (a_pause_lets_new_requests_in, "ran during a pause", 15),
        (a_save_does_not_pin_its_pages, "got a wrong token|stored different state", 7),
        (a_load_goes_on_past_an_unsound_entry, "got a wrong token|stored different state", 36),
        (a_request_waits_for_a_stalled_disk, "still busy", 37),
        (stored_entries_outlive_their_weights, "got a wrong token|stored different state", 154),
        (the_last_checkpoint_of_a_reply_is_not_stored, "never stored", 135),
        (copies_for_the_disk_have_no_limit, "pile up", 11),
        (the_last_decode_worker_may_be_moved, "the last decode worker", 108),
        (a_move_may_be_undone_at_once, "roles flap", 188),
        (a_worker_is_removed_without_a_drain, "before it was drained", 3),
        (spare_workers_stay, "kept its added workers", 188),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom, first_seed):
    """The search begins at a seed that has shown the bug. It goes on from there if the scenarios have changed."""
    plant(monkeypatch.setattr)
    with pytest.raises((AssertionError, LookupError), match=symptom):
        for seed in range(first_seed, first_seed + 4000):
            run_seed(seed)
