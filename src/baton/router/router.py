"""Sees every request to its one ending on whichever workers live."""

import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from baton.core.request import FinishReason, Request, Token, Update
from baton.protocol.control import (
    Adopted,
    Cancel,
    Declare,
    Duty,
    Goodbye,
    Join,
    JoinReply,
    News,
    Output,
    Pause,
    PauseMode,
    Ping,
    Role,
    Staged,
    Submit,
)
from baton.protocol.editions import Edition
from baton.protocol.messages import Fingerprint
from baton.protocol.sharing import SharedFields
from baton.router.actions import Expel, Moved, Reassigned, RouterAction, Tell
from baton.router.demand import Demand
from baton.router.gate import Gate, with_adapter_of
from baton.router.membership import Membership
from baton.router.placement import best_decoder, best_prefiller, can_place, is_worth_moving
from baton.router.records import Job, Loan, Member
from baton.router.roles import Rebalancer

# Deadlines are counted in ticks, not read off a clock: a router that was itself paused must not blame its workers.
TICK_S = 1.0
SILENT_TICKS = 5
UNPLACEABLE_TICKS = 60
PAUSED_TICKS = 1800


class Router:
    def __init__(
        self,
        max_waiting: int,
        identity: Fingerprint | None = None,
        model: str = "",
        *,
        target_first_token_s: float = math.inf,
        moves_roles: bool = False,
    ) -> None:
        self.membership = Membership(identity or {}, model)
        self.members, self.editions = self.membership.members, self.membership.editions
        self.gate = Gate(self.editions)
        self.demand = Demand(self.members, target_first_token_s, TICK_S)
        self._rebalancer = Rebalancer(self.members, self.demand) if moves_roles else None
        self.jobs: dict[str, Job] = {}
        self._max_waiting = max_waiting
        self._unplaced: dict[str, Job] = {}
        self._arrivals = itertools.count()

    @property
    def healthy(self) -> bool:
        return any(member.responsive and member.edition == self.editions.current for member in self.members.values())

    @property
    def is_still(self) -> bool:
        """Every request is held at the gate, here and at the workers' other routers."""
        elsewhere = (member.others for member in self.members.values() if member.others.routers)
        return self._holds_all() and all(others.still_in == self.gate.pause.stamp for others in elsewhere)

    @property
    def needs_ticks(self) -> bool:
        return self._watches_workers or (self.demand.needs_ticks and not self.gate.paused)

    @property
    def _watches_workers(self) -> bool:
        """Also while they work for other routers, or a frozen one's last report would count as demand for good."""
        return bool(self.jobs or self.editions.change) or any(
            one.unanswered_pings or one.status.running or one.status.waiting for one in self.members.values()
        )

    @property
    def decoders(self) -> list[Member]:
        return [member for member in self.members.values() if member.role != "prefill"] or list(self.members.values())

    @property
    def decode_rows(self) -> int:
        return sum(member.hello.max_sequences for member in self.decoders)

    @property
    def waiting_count(self) -> int:
        """Pools can fill before rows do, which only the workers can tell."""
        return len(self._unplaced) + sum(min(member.status.waiting, len(member.jobs)) for member in self.decoders)

    def has_room_for(self, count: int) -> bool:
        """The limit is on all routers' requests together, as far as the workers have told of them."""
        others = sum(member.others.requests for member in self.members.values())
        beyond_rows = len(self.jobs) + others + count - self.decode_rows
        queued = len(self._unplaced) + sum(min(member.status.waiting, member.load) for member in self.decoders)
        return max(beyond_rows, queued + count if queued else 0) <= self._max_waiting

    def submit(
        self, request_id: str, request: Request, loan: Loan | None = None, *, more: bool = False
    ) -> list[RouterAction]:
        """With `more`, another call follows at once, and they are placed together."""
        job = Job(request_id, next(self._arrivals), request, list(request.tokens), request.report_from)
        if loan:
            job.outside_lender, job.cached_tokens = loan.lender, loan.cached_tokens
        self.jobs[request_id] = self._unplaced[request_id] = job
        return [] if more else self._place()

    def cancel(self, request_id: str) -> list[RouterAction]:
        """The ending is delivered once the worker has let go of the request."""
        job = self.jobs.get(request_id)
        if job is None or job.cancelled:
            return []
        job.cancelled = True
        if job.member:
            return [Tell(job.member.id, Cancel(job.attempt))]
        return [self._finish(job, [], "cancelled"), *self._place()]

    def pause(self, mode: PauseMode | None, stamp: int = 0) -> list[RouterAction]:
        """None resumes."""
        return self._take_pause(Pause(mode, max(stamp, self.gate.pause.stamp + 1))) + self._place()

    def change(self, draft: Edition) -> list[RouterAction]:
        """For the current edition with something replaced. Call it again only after its `Changed`."""
        self.editions.propose(draft)
        return self._place()

    def holder_of(self, request: Request) -> Member | None:
        """The member that has most of this prompt cached."""
        request = with_adapter_of(self.editions.current or Edition(), request) or request
        job = Job("", 0, request, request.tokens, request.report_from)
        return max(self.members.values(), key=lambda member: member.hit(job, expected=False), default=None)

    def answer(self, join: Join) -> tuple[JoinReply, list[RouterAction]]:
        """For a worker that dials in. Carry out the actions, and then `join` it unless it is refused."""
        reply = self.membership.judge(join, has_requests=bool(self.jobs))
        if reply.refusal:
            # If its namesake is dead, this finds out.
            return reply, self.probe() if reply.may_retry else []
        return reply, self._dismiss(join.worker, "it dialled again")

    def join(self, join: Join) -> list[RouterAction]:
        if problem := self.membership.objection(join.hello, has_requests=bool(self.jobs)):
            return [Expel(join.worker, problem)]
        joined = self.membership.add(join) + self._take_pause(join.pause)
        return [*joined, *self._move_off_draining(), *self._regroup()]

    def set_role(self, worker: str, role: Role, stamp: int = 0) -> list[RouterAction]:
        """Of orders that two routers give without knowing of each other, that with the higher `stamp` stands."""
        member = self.members[worker]
        return self._change_duties({member: member.duty_in(role, stamp)})

    def set_draining(self, worker: str, draining: bool, stamp: int = 0) -> list[RouterAction]:
        """Its requests go on elsewhere at once, if there is an elsewhere."""
        duty = (member := self.members[worker]).duty
        stamp = max(stamp, duty.draining_stamp + 1)
        return self._change_duties({member: replace(duty, draining=draining, draining_stamp=stamp)})

    def leave(self, worker: str, fault: str | None) -> list[RouterAction]:
        """`fault` says how it died. It is None if the worker left in good order, so that no request is suspected."""
        if (member := self.members.pop(worker, None)) is None:
            return []
        jobs = member.jobs.values()
        # Only what had been admitted can have been running. If nothing had, the fault lies in taking a request in.
        involved = {job for job in jobs if job.admitted} or set(jobs)
        return self._evacuate(member, fault, involved) + self._regroup()

    def report(self, worker: str, report: News) -> list[RouterAction]:
        if isinstance(report, Goodbye):
            return self._dismiss(worker, report.reason)
        if (member := self.members.get(worker)) is None:
            return []
        if isinstance(report, Staged):
            self.editions.note_staged(member, report)
            return self._place()
        if isinstance(report, Adopted):
            self.editions.note_adopted(member, report.edition)
            return self._regroup()
        if isinstance(report, Declare):
            return [*self.editions.follow(report.edition), *self._place()]
        if isinstance(report, Pause):
            return self._take_pause(report) + self._place()
        if isinstance(report, Ping):
            return [Tell(worker, report)]
        if isinstance(report, Duty):
            return self._change_duties({member: report}) if report != member.duty else []
        member.status, member.others = report.status, report.others
        member.unanswered_pings = 0 if report.is_fresh else member.unanswered_pings
        member.note_keys(report.cached_keys)
        self.membership.note_stored(member, report.stored_keys)
        actions: list[RouterAction] = []
        for output in report.outputs:
            if job := member.jobs.get(output.attempt):
                actions += self._take(job, member, output)
        return actions + self._place()

    def probe(self) -> list[RouterAction]:
        """Makes an idle router check on its workers."""
        return [] if self._watches_workers else self.membership.ping()

    def tick(self) -> list[RouterAction]:
        """Call every TICK_S while `needs_ticks`."""
        actions: list[RouterAction] = []
        reason = f"it did not answer for {SILENT_TICKS * TICK_S:g} s"
        # All go before anything is placed, or a request could be sent from one to the next.
        for member in (silent := self.membership.remove_silent(SILENT_TICKS)):
            admitted = {job for job in member.jobs.values() if job.admitted}
            actions += [Expel(member.id, reason), *self._evacuate(member, reason, admitted)]
        if silent:
            actions += self._regroup()
        for job in list(self._unplaced.values()):
            if error := self._overdue(job):
                actions.append(self._finish(job, [], "error", error))
        self.editions.tick()
        actions += self._place() if self.editions.change or self.gate.paused else []
        actions += [] if self.gate.paused else self._follow_demand()
        return actions + (self.membership.ping() if self._watches_workers else [])

    def _follow_demand(self) -> list[RouterAction]:
        """Not during a pause, which says nothing of what will be needed after it."""
        self.demand.tick()
        if not (self._rebalancer and (moves := self._rebalancer.tick())):
            return []
        duties = {self.members[worker]: self.members[worker].duty_in(role) for worker, role in moves.items()}
        return [*(Reassigned(worker, role) for worker, role in moves.items()), *self._change_duties(duties)]

    def _overdue(self, job: Job) -> str:
        """Counts a tick of its wait. The wait for a change ends with the requests that the change waits for."""
        is_held = self.gate.holds(job)
        job.paused_ticks = job.paused_ticks + 1 if is_held and self.gate.paused else 0
        job.unplaceable_ticks = 0 if is_held or can_place(self.members.values(), job) else job.unplaceable_ticks + 1
        if job.paused_ticks > PAUSED_TICKS:
            return f"the server has been paused for {PAUSED_TICKS * TICK_S:g} s"
        if job.unplaceable_ticks > UNPLACEABLE_TICKS:
            return f"no worker was available for {UNPLACEABLE_TICKS * TICK_S:g} s"
        return ""

    def _holds_all(self) -> bool:
        return all(self.gate.holds(job) for job in self.jobs.values())

    def _take_pause(self, pause: Pause) -> list[RouterAction]:
        if not pause.follows(self.gate.pause):
            return []
        self.gate.pause, aborts, actions = pause, pause.mode == "abort", list[RouterAction]()
        for job in [job for job in self.jobs.values() if job.is_bound and (aborts or self.gate.holds(job))]:
            actions += [Tell(job.member.id, Cancel(job.attempt))] if job.member else []
            actions += [self._finish(job, [], "abort")] if aborts and not job.cancelled else self._retry(job, None)
        return actions

    def _change_duties(self, duties: dict[Member, Duty]) -> list[RouterAction]:
        """All at once, or a request could be moved from one to the next."""
        actions: list[RouterAction] = [self.membership.note_duty(member, duty) for member, duty in duties.items()]
        actions += [*self._move_off_draining(), *self._regroup()]
        for member in (one for one in duties if self._rebalancer and one.role == "prefill"):
            # Each is placed before the next is weighed, which then sees the room that is left.
            for job in list(member.jobs.values()):
                if job.member is member and is_worth_moving(self.members.values(), job):
                    actions += self._recall(job, member) + self._place()
        return actions

    def _dismiss(self, worker: str, reason: str) -> list[RouterAction]:
        return [Expel(worker, reason), *self.leave(worker, None)] if worker in self.members else []

    def _regroup(self) -> list[RouterAction]:
        return self.membership.announce_senders() + self._place()

    def _move_off_draining(self) -> list[RouterAction]:
        actions: list[RouterAction] = []
        others = [member for member in self.members.values() if not member.draining]
        for member in [member for member in self.members.values() if member.draining]:
            for job in [job for job in member.jobs.values() if can_place(others, job) and not job.blame.is_suspect]:
                actions += self._recall(job, member)
        return actions

    def _recall(self, job: Job, member: Member) -> list[RouterAction]:
        return [Tell(member.id, Cancel(job.attempt)), *self._retry(job, None)]

    def _evacuate(self, member: Member, fault: str | None, involved: set[Job]) -> list[RouterAction]:
        jobs = list(member.jobs.values())
        return [action for job in jobs for action in self._retry(job, fault if job in involved else None)]

    def _take(self, job: Job, member: Member, output: Output) -> list[RouterAction]:
        if output.is_returned:
            return self._retry(job, None)
        job.admitted = True
        if output.shared_fault:
            return self._retry(job, output.error)
        if output.tokens:
            job.end_prefill()
            job.advance([token.id for token in output.tokens])
            member.isolating = member.isolating and job.blame.is_suspect
            if job.cached_tokens is None:
                job.cached_tokens = output.cached_tokens
        if output.finish == "length" and job.next_position < job.request.max_length:
            return [Update(job.id, output.tokens, job.cached_tokens or 0), *self._retry(job, None)]
        if output.finish:
            return [self._finish(job, output.tokens, output.finish, output.error, output.bad_grammar)]
        if output.tokens:
            return [Update(job.id, output.tokens, job.cached_tokens or 0)]
        return [Moved(job.id, output.phase, member.id, output.sender)]

    def _retry(self, job: Job, fault: str | None) -> list[RouterAction]:
        if job.cancelled:
            return [self._finish(job, [], "cancelled")]
        if fault is not None and job.blame.is_conclusive(admitted=job.admitted):
            return [self._finish(job, [], "error", f"the request brought down a worker even when run alone: {fault}")]
        if fault is not None:
            job.blame.add_fault(job.next_position)
        self._unassign(job)
        self._unplaced[job.id] = job
        return [Moved(job.id, "queued")]

    def _finish(
        self, job: Job, tokens: list[Token], finish: FinishReason, error: str = "", bad_grammar: bool = False
    ) -> Update:
        self._unassign(job)
        self._unplaced.pop(job.id, None)
        del self.jobs[job.id]
        return Update(job.id, tokens, job.cached_tokens or 0, finish, error, bad_grammar)

    def _unassign(self, job: Job) -> None:
        job.end_prefill()
        if job.member:
            del job.member.jobs[job.attempt]
            job.member.isolating, job.member = False, None

    def _place(self) -> list[RouterAction]:
        """Every event ends here."""
        actions = self._place_jobs()
        if (pause := self.gate.pause).stamp:
            actions += self.membership.announce_pause(replace(pause, is_still=bool(pause.mode) and self._holds_all()))
        return actions

    def _place_jobs(self) -> list[RouterAction]:
        served, actions = self.editions.current, self.editions.advance(self.jobs.values())
        if self.editions.current is not served:
            actions += self.membership.announce_senders()
        for job in list(self._unplaced.values()):
            if not self.gate.bind(job):
                actions.append(self._finish(job, [], "error", f"the adapter {job.request.adapter!r} is not loaded"))
        if not self._unplaced or all(member.is_reserved for member in self.members.values()):
            return actions
        suspects = [job for job in self._unplaced.values() if job.blame.is_suspect and not self.gate.holds(job)]
        # One worker at a time is given over to suspects. What it was doing goes elsewhere, or waits for a few tokens
        # of each suspect.
        if suspects and not any(member.isolating for member in self.members.values()):
            for job in sorted(suspects, key=lambda job: job.arrival):
                if member := best_decoder(self.members.values(), job):
                    actions += [Tell(member.id, Cancel(attempt)) for attempt in member.jobs]
                    actions += [*self._evacuate(member, None, set()), self._assign(job, member)]
                    break
        tells: list[Tell] = []
        last_place = None
        for job in sorted(self._unplaced.values(), key=lambda job: job.arrival):
            if not (job.blame.is_suspect or self.gate.holds(job)) and (
                member := best_decoder(self.members.values(), job)
            ):
                if job.family and last_place == (member.id, job.family):
                    tells[-1] = Tell(member.id, replace(tells[-1].message, sibling_follows=True))
                last_place = member.id, job.family
                tells.append(self._assign(job, member))
        return [*actions, *_without_repeats(tells)]

    def _assign(self, job: Job, member: Member) -> Tell:
        del self._unplaced[job.id]
        job.attempts += 1
        alone = job.blame.is_suspect
        job.member, job.admitted, member.isolating = member, False, alone
        member.jobs[job.attempt], member.last_family = job, job.family
        prefiller = None if alone or job.outside_lender else best_prefiller(self.members.values(), member, job)
        job.begin_prefill(prefiller)
        lender = prefiller.as_sender if prefiller and job.borrows else job.outside_lender
        submit = Submit(job.attempt, job.remainder(), prefiller.id if prefiller else None, alone, lender)
        return Tell(member.id, submit)


def _without_repeats(tells: list[Tell]) -> Iterator[Tell]:
    """Only among submits that are sent together, so that nothing need be remembered of a link."""
    last_sent: dict[str, SharedFields] = {}
    for worker, submit in tells:
        assert isinstance(submit, Submit)
        if (shared := SharedFields.of(submit.request)) == last_sent.get(worker):
            submit = replace(submit, request=SharedFields().put_into(submit.request), shares_fields=True)
        last_sent[worker] = shared
        yield Tell(worker, submit)
