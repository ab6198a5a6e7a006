"""The events of one worker. The asyncio wiring and the simulator both drive this very object."""

from msgspec.structs import replace

from baton.cache.cache import Cache
from baton.core.errors import GenerationError, GrammarError
from baton.core.request import FinishReason
from baton.core.step import Constraint, StepResult
from baton.protocol.control import (
    Adopt,
    Adopted,
    Cancel,
    Greet,
    Hello,
    Output,
    Ping,
    Report,
    Senders,
    Submit,
    ToWorker,
    WorkerStatus,
)
from baton.protocol.editions import Edition
from baton.protocol.messages import Peer, PeerMessage, ToSender
from baton.protocol.sharing import SharedFields
from baton.protocol.store import Answer
from baton.scheduler.pacing import Pacer
from baton.scheduler.scheduler import Outcome, Scheduler
from baton.scheduler.sequence import Sequence, Stage
from baton.worker.actions import (
    Action,
    CompileGrammar,
    Exit,
    InterruptStep,
    LoadEdition,
    Note,
    RunStep,
    StopCompiling,
    Warn,
)
from baton.worker.config import WorkerConfig
from baton.worker.counting import counters_of, pools_of
from baton.worker.exports import Exports
from baton.worker.imports import Imports
from baton.worker.meter import Meter
from baton.worker.stored import StoredCache
from baton.worker.watchdog import Verdict, Watchdog


class Worker:
    def __init__(self, peer: Peer, config: WorkerConfig, hardware: str = "") -> None:
        self.config, self.peer, self._hardware = config, peer, hardware
        cache = Cache(config.spec, config.pool_sizes, config.prefix_caching)
        self._pacer = Pacer(config.target_step_s, config.tokens_per_doubling, config.sparsity)
        self.scheduler = Scheduler(
            cache,
            config.max_sequences,
            config.step_tokens,
            self._pacer,
            config.speculative_tokens,
            config.max_local_prefill,
        )
        self._meter = Meter(config, self.scheduler)
        self._actions: list[Action] = []
        self._outputs: list[Output] = []
        self.imports = Imports(peer.name, config, self.scheduler, self._actions, self._outputs)
        self.exports = Exports(config, self.scheduler, self._actions)
        self.store: StoredCache | None = None
        if config.store:
            self.store = StoredCache(config.store, config.scope, self.scheduler, self._actions, self._outputs)
        self._watchdog = Watchdog(config.watchdog_s)
        self._index = cache.scarcest_pool
        self._key_changes = self._index.journal = {}
        # Requests whose grammar is being compiled. They take no place in the queue, so they hold up nobody.
        self._compiling: dict[str, Submit] = {}
        # A prompt's choices begin together, or the first could pass the point that the others fork from.
        self._arriving: list[Submit] = []
        self._last_shared = SharedFields()
        self._deferred_cancels: set[Sequence] = set()
        self._endings_after_step: dict[Sequence, Output] = {}
        self._cancellations = 0
        self._transports: dict[str, str] = {}
        self._step_began = 0.0
        self._reported: WorkerStatus | None = None

    @property
    def needs_ticks(self) -> bool:
        is_storing = self.store and self.store.needs_ticks
        return bool(self.scheduler.sequences or self.imports.unreachable or is_storing) or self.scheduler.stepping

    @property
    def is_flushed(self) -> bool:
        """Nothing is left to store, or the disk has stalled."""
        return not (self.store and self.store.saves.has_work)

    def from_router(self, message: ToWorker, now: float) -> list[Action]:
        if isinstance(message, Submit):
            if message.shares_fields:
                message = replace(message, request=self._last_shared.put_into(message.request))
            self._last_shared = SharedFields.of(message.request)
            self._arriving.append(message)
            if message.sibling_follows:
                return []
        for submit in self._arriving:
            self._submit(submit)
        self._arriving.clear()
        if isinstance(message, Senders):
            self.imports.set_senders(message.senders)
        elif isinstance(message, Cancel):
            self._cancel(message.attempt, message.awaits_step)
        elif isinstance(message, Greet):
            self._actions.append(self.hello())
        elif isinstance(message, Adopt):
            self._adopt(message.edition)
        elif isinstance(message, Ping):
            self._reported = None
        return self._settle(now)

    def from_peer(self, peer: Peer, message: PeerMessage, now: float) -> list[Action]:
        if isinstance(message, ToSender):
            self.exports.receive(peer, message, now)
        else:
            self.imports.receive(message, now)
        return self._settle(now)

    def peer_lost(self, name: str, now: float) -> list[Action]:
        self.exports.peer_lost(name)
        self.imports.peer_lost(name)
        self._transports.pop(name, None)
        return self._settle(now)

    def reading_from(self, name: str, transport: str, setback: str, now: float) -> list[Action]:
        """`setback` says why a faster transport did not work, if one should have."""
        if setback and self._transports.get(name) != transport:
            self._actions.append(Warn(f"pages from {name} come over {transport}, which is slower: {setback}"))
        self._transports[name] = transport
        return self._settle(now)

    def copy_done(self, transfer: str, error: str | None, now: float) -> list[Action]:
        self.imports.copy_done(transfer, error, now)
        return self._settle(now)

    def store_task_done(self, number: int, answer: Answer, now: float) -> list[Action]:
        assert self.store
        self.store.errands.answer(number, answer, now)
        return self._settle(now)

    def stop(self, now: float) -> list[Action]:
        """For when the router is gone for good. It takes no new work, so wait until `is_flushed` and then exit."""
        self.exports.close()
        self._drop_requests()
        if self.store:
            self.store.saves.flush()
        return self._settle(now)

    def grammar_ready(self, attempt: str, outcome: Constraint | BaseException, now: float) -> list[Action]:
        if submit := self._compiling.pop(attempt, None):
            if isinstance(outcome, BaseException):
                self._outputs.append(_failure(attempt, outcome))
            else:
                self._enqueue(submit).constraint = outcome
        return self._settle(now)

    def step_done(self, result: StepResult, now: float) -> list[Action]:
        # An unwanted step was cut short, so its time says nothing.
        if self.scheduler.step_is_wanted:
            plan, duration_s = self.scheduler.running_plan, now - self._step_began
            self._pacer.observe(plan, duration_s)
            self._meter.observe(plan, duration_s)
        return self._close_step(result, False, now)

    def step_failed(self, error: str, now: float) -> list[Action]:
        """The step may have left any of its state half written, so all its requests go back to the router."""
        self._actions.append(Warn(f"a step failed: {error}"))
        errors = {span.sequence_id: GenerationError(error) for span in self.scheduler.running_plan}
        return self._close_step(StepResult(errors=errors), True, now)

    def tick(self, step_progress: int, now: float) -> list[Action]:
        """Call several times a second while `needs_ticks`. `step_progress` rises while a step is getting on."""
        self.exports.tick(now)
        self.imports.tick(now)
        if self.store:
            self.store.errands.tick(now)
        self._watch(step_progress, now)
        return self._settle(now)

    def status(self) -> WorkerStatus:
        scheduler, sender = self.scheduler, self.exports.sender
        pools, counters = pools_of(scheduler), counters_of(scheduler, self.imports, sender, self._cancellations)
        running = len(scheduler.sequences) - scheduler.waiting_count
        waiting = scheduler.waiting_count + len(self._compiling)
        leases, transports = len(sender.exports), dict(self._transports)
        to_export = sum(export.length - export.ready_tokens for export in sender.exports.values())
        store, stuck, effort = self.store.status() if self.store else None, self._watchdog.stuck, self._meter.effort
        return WorkerStatus(stuck, running, waiting, pools, counters, leases, transports, to_export, store, effort)

    def hello(self) -> Hello:
        config, status, keys = self.config, self.status(), self._index.published_keys()
        length, rows, page_tokens = config.max_length, config.max_sequences, config.spec.page_tokens
        return Hello(
            self.peer,
            config.fingerprint,
            length,
            rows,
            status,
            keys,
            page_tokens,
            self._hardware,
            edition=config.edition,
            stored_capacity=self.store.capacity if self.store else 0,
        )

    def audit(self) -> None:
        """Raises AssertionError unless every held page and slot has a live owner and every pool adds up."""
        pins = [*self.imports.pins.values(), *(self.store.pins if self.store else ())]
        self.scheduler.cache.audit([*self.scheduler.holdings(), *pins])

    def _drop_requests(self) -> None:
        """Exports go on: they belong to their receivers."""
        for attempt in list(self._compiling):
            self._cancel(attempt)
        for sequence in [one for one in self.scheduler.sequences.values() if not one.yields_snapshot]:
            self._end(sequence, "cancelled")
        self.imports.set_senders({})
        self._outputs.clear()

    def _adopt(self, edition: Edition) -> None:
        """What is left of the edition before is exports, and requests whose cancellation was deferred."""
        before, reason = self.config.edition, "its weights or its adapter were replaced"
        for sequence in list(self.scheduler.sequences.values()):
            if edition.serves(before.weights.digest, sequence.request.adapter):
                continue
            if sequence.yields_snapshot:
                self.exports.fail(sequence, reason)
            else:
                self._end(sequence, "error", reason)
        if (edition.weights.digest, edition.cache_epoch) != (before.weights.digest, before.cache_epoch):
            self.scheduler.cache.forget()
        self.config = self.imports.config = self.exports.config = self.config.with_edition(edition)
        if self.store:
            self.store.change_scope(self.config.scope)
        self._actions += [LoadEdition(edition), Adopted(edition)]

    def _submit(self, submit: Submit) -> None:
        request = submit.request
        if request.max_length > self.config.max_length:
            error = f"{request.max_length} tokens exceed this worker's limit of {self.config.max_length}"
            self._outputs.append(Output(submit.attempt, finish="error", error=error))
        elif (shaping := request.sampling.shaping) and shaping.has_masks:
            self._compiling[submit.attempt] = submit
            self._actions.append(CompileGrammar(submit.attempt, request))
        else:
            self._enqueue(submit)

    def _enqueue(self, submit: Submit) -> Sequence:
        request = submit.request
        sequence = self.scheduler.add(submit.attempt, request)
        if submit.alone:
            self.exports.make_way_for(sequence)
        # Logits are not part of a snapshot, so a prompt is scored where it is computed.
        elif request.report_from >= len(request.tokens):
            self.imports.offer(sequence, submit.preferred_sender, submit.lender)
        if self.store:
            self.store.loads.look_ahead(sequence)
        return sequence

    def _cancel(self, attempt: str, awaits_step: bool = False) -> None:
        if self._compiling.pop(attempt, None):
            self._cancellations += 1
            self._outputs.append(Output(attempt, finish="cancelled"))
            self._actions.append(StopCompiling(attempt))
        if (sequence := self.scheduler.sequences.get(attempt)) is None:
            return
        self._cancellations += 1
        if self.config.deferred_cancel and sequence.may_import:
            self._deferred_cancels.add(sequence)
            return
        self._end(sequence, "cancelled")
        if awaits_step and self.scheduler.is_in_step(sequence):
            self._endings_after_step[sequence] = self._outputs.pop()

    def _end(self, sequence: Sequence, finish: FinishReason, error: str = "") -> None:
        self._forget(sequence)
        self.scheduler.end(sequence)
        self._outputs.append(Output(sequence.id, finish=finish, error=error))

    def _forget(self, sequence: Sequence) -> None:
        self.imports.withdraw(sequence)
        self._deferred_cancels.discard(sequence)

    def _close_step(self, result: StepResult, shared_fault: bool, now: float) -> list[Action]:
        # A step that was planned ahead begins now.
        outcomes, self._step_began = self.scheduler.apply(result), now
        self._watchdog.step_finished(any(outcome.finish != "error" for outcome in outcomes))
        for outcome in outcomes:
            self._take(outcome, result.errors.get(outcome.sequence.id), shared_fault)
        for sequence in [one for one in self._endings_after_step if not self.scheduler.is_in_step(one)]:
            self._outputs.append(self._endings_after_step.pop(sequence))
        return self._settle(now)

    def _take(self, outcome: Outcome, error: GenerationError | None, shared_fault: bool) -> None:
        sequence, tokens, finish = outcome
        if sequence.yields_snapshot:
            if error:
                self.exports.fail(sequence, str(error))
            else:
                self.exports.advanced(sequence)
        elif error:
            self._forget(sequence)
            self._outputs.append(_failure(sequence.id, error, sequence.cached_tokens or 0, shared_fault))
        elif tokens and not finish and sequence in self._deferred_cancels:
            self._end(sequence, "cancelled")
        elif tokens or finish:
            # From its first token on, it is recomputed here if it is preempted.
            self._forget(sequence)
            self._outputs.append(Output(sequence.id, tokens, sequence.cached_tokens or 0, finish))

    def _watch(self, step_progress: int, now: float) -> None:
        scheduler = self.scheduler
        blocker = None if scheduler.stepping else scheduler.blocker()
        in_transfer = self.imports.receiver.imports or any(
            export.ready_tokens == export.length for export in self.exports.sender.exports.values()
        )
        blocked = blocker is not None and not in_transfer and not (self.store and self.store.is_busy)
        verdict = self._watchdog.check(now, stepping=scheduler.stepping, step_progress=step_progress, blocked=blocked)
        if verdict is Verdict.FINE:
            return
        stall = f"no progress in {self._watchdog.limit_s:g} s"
        if verdict is Verdict.REPLACE_WORKER or blocker is None:
            self._actions.append(Exit(f"its step made {stall}" if scheduler.stepping else f"{stall}, again and again"))
            return
        pools = ", ".join(f"{kind} {pool.used}/{pool.total}" for kind, pool in scheduler.cache.pools.items())
        reason = f"it blocked the worker, which made {stall} ({len(blocker.tokens)} tokens; pools held: {pools})"
        self._actions.append(Warn(f"cancelled: {reason}", blocker.id))
        if blocker.yields_snapshot:
            self.exports.fail(blocker, reason)
        else:
            self._end(blocker, "error", reason)

    def _schedule(self, now: float) -> None:
        schedule = self.scheduler.schedule()
        for sequence in schedule.evicted:
            if sequence.yields_snapshot:
                self.exports.fail(sequence, "it was preempted")
            else:
                self.imports.abandon(sequence)
                if self.store:
                    self.store.loads.abandon(sequence)
                self._outputs.append(Output(sequence.id, phase="queued"))
        for sequence in schedule.admitted:
            is_reserved = sequence.stage is Stage.RESERVED
            if sequence.yields_snapshot and not is_reserved:
                self.exports.advanced(sequence)
            elif not (sequence.yields_snapshot or (is_reserved and sequence.source == "peer")):
                self._outputs.append(Output(sequence.id))
                self._actions.append(Note(f"admitted with {sequence.computed} tokens cached", sequence.id))
        for reservation in schedule.reserved:
            if self.store and reservation.sequence.source == "store":
                self.store.loads.begin(reservation)
            else:
                self.imports.begin(reservation, now)
        if schedule.plan:
            self._step_began = now
            self._actions.append(RunStep(schedule.plan))

    def _settle(self, now: float) -> list[Action]:
        self.exports.decide()
        if store := self.store:
            while store.loads.arrived:
                if (sequence := store.loads.arrived.pop()).yields_snapshot:
                    self.exports.advanced(sequence)
            store.saves.go_on(now)
        if not self.scheduler.stepping:
            self._schedule(now)
        elif not self.scheduler.step_is_wanted:
            self._actions.append(InterruptStep())
        if self.scheduler.step_is_wanted and (plan := self.scheduler.schedule_ahead()):
            self._actions.append(RunStep(plan))
        if store:
            store.loads.go_on(now)
        stored_keys = store.saves.take_stored_keys() if store else []
        actions = self._actions[:]
        self._actions.clear()
        if (status := self.status()) != self._reported or self._outputs or self._key_changes or stored_keys:
            # First, so that the router hears of an export's end before any token that follows from it, and of an
            # admission before the step that may kill the worker. Only a hello goes before it.
            place = next((index + 1 for index, action in enumerate(actions) if isinstance(action, Hello)), 0)
            actions.insert(place, Report(self._outputs[:], status, dict(self._key_changes), stored_keys))
            self._reported = status
            self._outputs.clear()
            self._key_changes.clear()
        return actions


def _failure(attempt: str, error: BaseException, cached_tokens: int = 0, shared_fault: bool = False) -> Output:
    bad_grammar = isinstance(error, GrammarError)
    return Output(attempt, [], cached_tokens, "error", str(error), shared_fault, bad_grammar=bad_grammar)
