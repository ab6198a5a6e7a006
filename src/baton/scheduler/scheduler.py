"""Two verbs: `schedule` chooses the work of a step, and `apply` takes its result. Results come in order."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.cache.cache import Cache
from baton.cache.holds import Holding
from baton.core.request import FinishReason, Request, Token
from baton.core.state import Unit
from baton.core.step import Span, StepPlan, StepResult
from baton.scheduler.deferrals import Deferral, LoadDeferral, behind_load, behind_prompt
from baton.scheduler.families import Families
from baton.scheduler.pacing import Pacer
from baton.scheduler.sequence import Sequence, Source, Stage
from baton.scheduler.step_builder import StepBuilder

# Up to this many prompts are prefilled side by side, so that a short one need not wait behind long ones.
CONCURRENT_PROMPTS = 8


class Reservation(NamedTuple):
    sequence: Sequence
    # The parts of its snapshot that are not cached.
    missing: list[Unit]
    # What it could skip without this source.
    hit_tokens: int


@dataclass(slots=True)
class Schedule:
    plan: StepPlan = ()
    # Those that lost their state and wait again, in their old place in the queue.
    evicted: list[Sequence] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    # Of the admitted, those that await a snapshot.
    reserved: list[Reservation] = field(default_factory=list)


class Outcome(NamedTuple):
    sequence: Sequence
    tokens: list[Token]
    finish: FinishReason | None


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        max_sequences: int,
        step_tokens: int,
        pacer: Pacer,
        draft_tokens: int = 0,
        max_local_prefill: int = 0,
    ) -> None:
        """A sequence that may import does so if it has more uncached tokens than `max_local_prefill`."""
        self.cache = cache
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.sequences: dict[str, Sequence] = {}
        self.waiting_count = 0
        self.prefill_tokens = self.generated_tokens = self.preemptions = 0
        self.drafted_tokens = self.accepted_tokens = self.memory_hit_tokens = self.disk_hit_tokens = 0
        # How much a sequence with this hit in memory could skip by a load. None makes the queue wait for the answer.
        self.stored_tokens: Callable[[Sequence, int], int | None] = lambda sequence, hit: 0
        # Some pages are pinned for a moment, so a shortage is no reason to preempt.
        self.room_is_coming = False
        # By arrival. Ended sequences stay until they reach the top or outnumber the rest.
        self._waiting: list[Sequence] = []
        # These wait outside the queue, so that they hold up nobody, and then get their old place back.
        self._deferred: dict[Sequence, Deferral | LoadDeferral] = {}
        # Reserved and running: each has a row of the batch.
        self._active: dict[str, Sequence] = {}
        self._in_step: list[tuple[Sequence, Span]] = []
        # The step after that one. None until it has been considered.
        self._ahead: list[tuple[Sequence, Span]] | None = None
        self._families = Families(cache)
        self._pacer = pacer
        self._draft_tokens = draft_tokens
        # The last token is always computed here.
        self._max_local_prefill = max(1, max_local_prefill)
        self._arrivals = itertools.count()
        self._steps = 0

    @property
    def stepping(self) -> bool:
        return bool(self._in_step)

    @property
    def running_plan(self) -> StepPlan:
        return tuple(span for _, span in self._in_step)

    @property
    def step_is_wanted(self) -> bool:
        return any(sequence.stage is Stage.RUNNING for sequence, _ in self._in_step)

    def is_in_step(self, sequence: Sequence) -> bool:
        """The one that runs, or the one that is planned after it."""
        return any(one is sequence for one, _ in (*self._in_step, *(self._ahead or ())))

    def add(self, sequence_id: str, request: Request, *, yields_snapshot: bool = False) -> Sequence:
        sequence = self.sequences[sequence_id] = Sequence(sequence_id, request, next(self._arrivals), yields_snapshot)
        self.waiting_count += 1
        if self._families.join(sequence):
            sequence.stage = Stage.FOLLOWING
        else:
            self._enqueue([sequence])
        return sequence

    def end(self, sequence: Sequence) -> None:
        """The one way out, at any stage. It frees at once, even under a running step.

        That is safe because pages and slots get their next owner only in `schedule`, which waits for the step.
        """
        del self.sequences[sequence.id]
        self._active.pop(sequence.id, None)
        self._deferred.pop(sequence, None)
        was_waiting, sequence.stage = sequence.stage in (Stage.WAITING, Stage.FOLLOWING), Stage.ENDED
        if was_waiting:
            self.waiting_count -= 1
            if len(self._waiting) > 2 * self.waiting_count:
                self._waiting = sorted(other for other in self._waiting if other.stage is Stage.WAITING)
        self._enqueue(self._families.leave(sequence))
        self._release(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Takes back the state of a sequence that is in no step."""
        del self._active[sequence.id]
        sequence.first_decode_position = max(sequence.first_decode_position, len(sequence.tokens) - 1)
        self._release(sequence)
        self.waiting_count += 1
        self._enqueue([sequence])

    def fulfil(self, sequence: Sequence) -> None:
        """The reserved snapshot has arrived and was verified."""
        assert sequence.holding and sequence.stage is Stage.RESERVED
        sequence.stage = Stage.RUNNING
        self._note_hit(sequence)
        self.cache.advance(sequence.holding, 0, sequence.goal)
        self._fork_if_due(sequence, hold=True)
        self._park_if_done(sequence)

    def schedule(self) -> Schedule:
        assert not self.stepping
        self._steps += 1
        schedule, step = Schedule(), StepBuilder(self.cache, self.step_tokens)
        # Whatever a newcomer took would be missing to those already short of room.
        if self._give_one_token_each(step, schedule) and not schedule.evicted:
            self._admit(step, schedule)
        step.complete_streams()
        step.share_among_prompts(self._pacer)
        if self._draft_tokens:
            step.add_drafts(self._draft_tokens)
        self._in_step = step.spans()
        for sequence, _ in self._in_step:
            sequence.last_step = self._steps
        schedule.plan = self.running_plan
        return schedule

    def schedule_ahead(self) -> StepPlan:
        """While a step runs, plans the next if that is simply one more token for each stream, so that no gap opens.

        It only adds pages to running sequences. Steps run in order, so a page that it takes has no other writer left.
        """
        if self._ahead is not None:
            return ()
        self._ahead = []
        streams = [(sequence, span) for sequence, span in self._in_step if sequence.stage is Stage.RUNNING]
        if self._draft_tokens or len(streams) < sum(one.stage is Stage.RUNNING for one in self._active.values()):
            return ()
        if any(span.start + span.length < len(sequence.tokens) for sequence, span in streams):
            return ()
        going_on = [sequence for sequence, _ in streams if len(sequence.tokens) + 1 < sequence.request.max_length]
        if self.waiting_count and len(self._active) - len(streams) + len(going_on) < self.max_sequences:
            return ()
        ahead = []
        for sequence in going_on:
            assert sequence.holding
            end, sampling = len(sequence.tokens), sequence.request.sampling
            if (placement := self.cache.placement_after(sequence.holding, end)) is None:
                return ()
            span = Span(sequence.id, end, 1, [], placement, end + 1, sampling, 0, sequence.tokens, sequence.constraint)
            span = span._replace(adapter=sequence.request.adapter) if sequence.request.adapter else span
            ahead.append((sequence, span))
        self._ahead = ahead
        return tuple(span for _, span in ahead)

    def apply(self, result: StepResult) -> list[Outcome]:
        """Returns an outcome for each sequence of the step that is still wanted. Those that finished are ended."""
        outcomes = []
        for sequence, span in self._close_step():
            if sequence.id in result.errors:
                outcome = Outcome(sequence, [], "error")
            else:
                outcome = self._advance(sequence, span, result.tokens.get(sequence.id, []))
            if outcome.finish:
                self.end(sequence)
            outcomes.append(outcome)
        return outcomes

    def blocker(self) -> Sequence | None:
        """When nothing can be scheduled, the sequence that all others are behind."""
        running = [sequence for sequence in self._active.values() if sequence.stage is Stage.RUNNING]
        return min(running) if running else self._first_waiting()

    def holdings(self) -> Iterator[Holding]:
        yield from (sequence.holding for sequence in self.sequences.values() if sequence.holding)
        yield from self._families.holdings()

    def name_prefixes(self, sequence: Sequence, length: int) -> None:
        self.cache.name_prefixes(sequence.keys, sequence.tokens, length, sequence.request.cache_salt)

    def memory_hit(self, sequence: Sequence) -> int:
        self.name_prefixes(sequence, len(sequence.tokens) - 1)
        return self.cache.longest_hit(sequence.keys, sequence.hit_limit)

    def _give_one_token_each(self, step: StepBuilder, schedule: Schedule) -> bool:
        running = [sequence for sequence in self._active.values() if sequence.stage is Stage.RUNNING]
        all_can_step = True
        # Longest unserved first, so that all take turns when they outnumber the budget.
        for sequence in sorted(running, key=lambda sequence: (sequence.last_step, sequence.arrival)):
            if not step.budget:
                break
            while sequence.stage is Stage.RUNNING and not step.extend(sequence, 1):
                if self.room_is_coming or not (
                    self._families.drop_snapshots() or self._evict_for(sequence, step, schedule)
                ):
                    all_can_step = False
                    break
        return all_can_step

    def _evict_for(self, needy: Sequence, step: StepBuilder, schedule: Schedule) -> bool:
        """Reservations go first, as they have cost this worker nothing. The oldest sequence thus always gets on."""
        reserved = [sequence for sequence in self._active.values() if sequence.stage is Stage.RESERVED]
        victim = max(reserved or (sequence for sequence in self._active.values() if sequence not in step))
        if victim is needy:
            return False
        self.preemptions += not reserved
        self.requeue(victim)
        schedule.evicted.append(victim)
        return True

    def _admit(self, step: StepBuilder, schedule: Schedule) -> None:
        """Strictly in order of arrival, so that small requests cannot starve a large one."""
        for due in [sequence for sequence, deferral in self._deferred.items() if deferral.is_over]:
            del self._deferred[due]
            self._enqueue([due])
        while len(self._active) < self.max_sequences and (sequence := self._first_waiting()):
            has_turn = step.budget > 0 and (len(step.prompts) < CONCURRENT_PROMPTS or step.has_spare_budget)
            if not has_turn and not sequence.may_import:
                return
            origin = self._families.origin(sequence)
            self.name_prefixes(sequence, len(sequence.tokens) - 1)
            hit = origin.length if origin else self.memory_hit(sequence)
            if (stored := 0 if origin else self.stored_tokens(sequence, hit)) is None:
                return
            length, source = self._starting_point(sequence, hit, stored)
            if source != "peer" and not has_turn:
                return
            if source != "peer" and (deferral := self._deferral(sequence, hit, length, step)):
                self._deferred[heapq.heappop(self._waiting)] = deferral
                continue
            holding = self._holding(sequence, length, origin)
            missing = self.cache.open(holding, sequence.goal, imported=source is not None)
            if missing is None:
                # While others run, room will come free by itself.
                if self._active or not self._families.drop_snapshots():
                    return
                continue
            heapq.heappop(self._waiting)
            self.waiting_count -= 1
            self._active[sequence.id], sequence.holding = sequence, holding
            schedule.admitted.append(sequence)
            if source == "store" and sequence.memory_hit is None:
                sequence.memory_hit = hit
            if source:
                sequence.stage, sequence.source = Stage.RESERVED, source
                schedule.reserved.append(Reservation(sequence, missing, max(hit, stored) if source == "peer" else hit))
            else:
                self._start(sequence, origin is not None, step)

    def _starting_point(self, sequence: Sequence, hit: int, stored: int) -> tuple[int, Source | None]:
        """The length of the snapshot that it is to start from, and its source unless that is memory."""
        if sequence.may_import and len(sequence.tokens) - max(hit, stored) > self._max_local_prefill:
            return len(sequence.tokens) - 1, "peer"
        return (stored, "store") if stored > hit else (hit, None)

    def _deferral(self, sequence: Sequence, hit: int, length: int, step: StepBuilder) -> Deferral | LoadDeferral | None:
        loading = behind_load(self.cache, sequence, hit, self._active.values()) if length > hit else None
        return loading or behind_prompt(self.cache, sequence, length, step.prompts)

    def _holding(self, sequence: Sequence, length: int, origin: Holding | None) -> Holding:
        spec, request = self.cache.spec, sequence.request
        return Holding(
            sequence.id,
            sequence.keys,
            length,
            prompt_border=spec.last_border(len(sequence.tokens) - 1),
            turn_border=spec.turn_border(len(request.tokens)),
            task_border=spec.turn_border(min(request.task_tokens, len(request.tokens))),
            origin=origin,
        )

    def _start(self, sequence: Sequence, forked: bool, step: StepBuilder) -> None:
        sequence.stage = Stage.RUNNING
        self._note_hit(sequence)
        if forked:
            self._families.leave(sequence)
        # A leader that finds all of it cached needs to hold nothing: so will its followers.
        self._fork_if_due(sequence, hold=False)
        if not self._park_if_done(sequence):
            step.extend(sequence, 1)

    def _note_hit(self, sequence: Sequence) -> None:
        if sequence.cached_tokens is None:
            hit = sequence.cached_tokens = sequence.computed
            in_memory = hit if sequence.memory_hit is None else min(hit, sequence.memory_hit)
            self.memory_hit_tokens += in_memory
            self.disk_hit_tokens += hit - in_memory

    def _close_step(self) -> list[tuple[Sequence, Span]]:
        stepped, self._in_step, self._ahead = self._in_step, self._ahead or [], None
        for sequence, span in stepped:
            self.prefill_tokens += max(0, min(span.length - span.drafts, sequence.first_decode_position - span.start))
        return [(sequence, span) for sequence, span in stepped if sequence.stage is Stage.RUNNING]

    def _advance(self, sequence: Sequence, span: Span, tokens: list[Token]) -> Outcome:
        assert sequence.holding
        known, drafts = len(sequence.tokens), span.tokens[span.length - span.drafts : span.length]
        standing, finish = sequence.accept(tokens, drafts)
        void = len(span.reported_positions) - len(standing)
        self.generated_tokens += len(sequence.tokens) - known
        self.drafted_tokens += span.drafts
        self.accepted_tokens += span.drafts - void
        # Only verified tokens count as computed, so nothing is published or released on the strength of a draft.
        sequence.holding.length += span.length - max(void, span.tentative)
        self.name_prefixes(sequence, sequence.holding.length)
        self.cache.advance(sequence.holding, span.start, sequence.goal)
        self._fork_if_due(sequence, hold=True)
        self._park_if_done(sequence)
        return Outcome(sequence, standing, finish)

    def _park_if_done(self, sequence: Sequence) -> bool:
        if sequence.yields_snapshot and sequence.computed == sequence.goal:
            sequence.stage = Stage.PARKED
            del self._active[sequence.id]
        return sequence.stage is Stage.PARKED

    def _fork_if_due(self, sequence: Sequence, *, hold: bool) -> None:
        if sequence.computed == sequence.fork_at:
            self._enqueue(self._families.fork(sequence, hold=hold))

    def _enqueue(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.stage = Stage.WAITING
            heapq.heappush(self._waiting, sequence)

    def _first_waiting(self) -> Sequence | None:
        while self._waiting and self._waiting[0].stage is not Stage.WAITING:
            heapq.heappop(self._waiting)
        return self._waiting[0] if self._waiting else None

    def _release(self, sequence: Sequence) -> None:
        if sequence.holding:
            self.cache.release(sequence.holding)
            self.cache.renew_turn(sequence.holding)
            sequence.holding = None
