"""What the router knows of each worker and each request."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from baton.core.keys import Key, extend_keys
from baton.core.request import Request
from baton.protocol.control import Duty, Hello, Others, Pause, Role, SenderInfo, Staged, WorkerStatus
from baton.protocol.editions import Edition
from baton.router.blame import Blame
from baton.router.stored import StoredKeys

_FULL = 0.9
# Loading a token, as a part of computing it.
_LOAD_COST = 1 / 16


class Loan(NamedTuple):
    """A worker outside this cluster has just computed the prompt."""

    lender: SenderInfo
    # What it had found in its cache then. Its hit on its own work is none.
    cached_tokens: int


@dataclass(eq=False, slots=True)
class Member:
    id: str
    incarnation: str
    duty: Duty
    hello: Hello
    status: WorkerStatus
    # The prefixes that it has reported, and those of the prompts that it is about to have.
    cached_keys: set[Key]
    expected_keys: Counter[Key] = field(default_factory=Counter)
    # Shared with the members that have the same stored cache. Empty while it cannot be read.
    stored_keys: StoredKeys = field(default_factory=StoredKeys)
    # By attempt.
    jobs: dict[str, Job] = field(default_factory=dict)
    # The uncached tokens that it is first choice to prefill for others, and its own requests that await a lender.
    prefill_load: int = 0
    borrowing: int = 0
    others: Others = field(default_factory=Others)
    # The family of the last request that it was given.
    last_family: str = ""
    # Set while it serves one suspect and nothing else.
    isolating: bool = False
    unanswered_pings: int = 0
    edition: Edition = field(default_factory=Edition)
    # Those that it has been told to adopt and has not yet. Any of them may be what the next message finds.
    votes: list[Edition] = field(default_factory=list)
    # The last that it was told this router serves.
    declared: Edition | None = None
    told_pause: Pause = field(default_factory=Pause)
    # The last that it was asked to stage, the number of that ask, and its answer.
    asked: Edition = field(default_factory=Edition)
    ask: int = -1
    staged: Staged | None = None
    # One that it was to catch up with, and could not read.
    lacks: Edition | None = None
    # Its status when its work was last counted, and for how many ticks it has been busy with nothing to show.
    counted: WorkerStatus = field(init=False)
    ticks_in_step: int = 0

    def __post_init__(self) -> None:
        self.counted = self.status

    @property
    def responsive(self) -> bool:
        # One ping may simply be on its way.
        return self.unanswered_pings <= 2 and not self.status.stuck

    @property
    def is_full(self) -> bool:
        """A new request would probably have to wait for room."""
        pools = self.status.pools.values()
        return self.load >= self.hello.max_sequences or any(pool.used > _FULL * pool.total for pool in pools)

    @property
    def is_idle(self) -> bool:
        return not (self.jobs or self.status.running or self.status.waiting)

    @property
    def load(self) -> int:
        """Its requests from all routers."""
        return len(self.jobs) + self.others.requests

    @property
    def prefill_backlog(self) -> int:
        """Of other routers' prompts, only the worker knows."""
        return max(self.prefill_load, self.status.export_tokens if self.others.routers else 0)

    @property
    def is_reserved(self) -> bool:
        return self.isolating or self.others.have_reserved_it

    @property
    def role(self) -> Role:
        return self.duty.role

    @property
    def draining(self) -> bool:
        """Its requests move elsewhere. It keeps or gets one only if no other worker can take it."""
        return self.duty.draining

    @property
    def as_sender(self) -> SenderInfo:
        return SenderInfo(self.hello.peer, self.hello.max_length)

    def duty_in(self, role: Role, stamp: int = 0) -> Duty:
        return replace(self.duty, role=role, role_stamp=max(stamp, self.duty.role_stamp + 1))

    def has_room_for(self, job: Job) -> bool:
        """After those of this router's requests that it has yet to admit. Only full layers grow with the length."""
        coming = [job, *(one for one in self.jobs.values() if not one.admitted)]
        pages = sum(len(one.tokens) // self.hello.page_tokens + 1 for one in coming)
        pool = self.status.pools.get("full")
        return not self.is_full and (pool is None or pool.used + pages <= _FULL * pool.total)

    def can_go_on_with(self, job: Job) -> bool:
        runs_here = job.runs_on(self.edition) and all(map(job.runs_on, self.votes))
        return runs_here and self.hello.max_length >= min(job.request.max_length, len(job.tokens) + 1)

    def note_keys(self, changes: dict[Key, bool]) -> None:
        for key, is_cached in changes.items():
            (self.cached_keys.add if is_cached else self.cached_keys.discard)(key)

    def hit(self, job: Job, *, expected: bool = True) -> int:
        """An estimate of the tokens that it need not compute, less what loading some costs. The worker decides."""
        keys, in_memory, stored = job.prefix_keys(self.hello.page_tokens), 0, 0
        for border in range(len(keys), 0, -1):
            if keys[border - 1] in self.cached_keys or (expected and keys[border - 1] in self.expected_keys):
                in_memory = border
                break
            if not stored and keys[border - 1] in self.stored_keys:
                stored = border
        return int((in_memory + max(0, stored - in_memory) * (1 - _LOAD_COST)) * self.hello.page_tokens)


@dataclass(eq=False, slots=True)
class Job:
    id: str
    arrival: int
    request: Request
    # The prompt and all output so far, and the first position that the client has not been given.
    tokens: list[int]
    next_position: int
    attempts: int = 0
    member: Member | None = None
    prefiller: Member | None = None
    prefill_load: int = 0
    admitted: bool = False
    cancelled: bool = False
    cached_tokens: int | None = None
    blame: Blame = field(default_factory=Blame)
    unplaceable_ticks: int = 0
    paused_ticks: int = 0
    # None until it has passed the gate.
    weights_digest: str | None = None
    # A worker outside this cluster that has the prompt cached.
    outside_lender: SenderInfo | None = None
    borrows: bool = False
    keys: list[Key] = field(default_factory=list)
    # The members that count on getting its prompt's state, each with the keys of it.
    expected: list[tuple[Member, list[Key]]] = field(default_factory=list)

    @property
    def attempt(self) -> str:
        return f"{self.id}.{self.attempts}"

    @property
    def family(self) -> str:
        """Choices part ways with their first token."""
        return self.request.family if len(self.tokens) == len(self.request.tokens) else ""

    @property
    def is_bound(self) -> bool:
        return self.weights_digest is not None

    @property
    def is_streaming(self) -> bool:
        """This attempt has yielded a token."""
        return self.member is not None and not self.expected

    def runs_on(self, edition: Edition) -> bool:
        return edition.serves(self.weights_digest, self.request.adapter)

    def advance(self, token_ids: list[int]) -> None:
        self.tokens += token_ids[len(self.tokens) - self.next_position :]
        self.next_position += len(token_ids)
        self.blame.note_progress(self.next_position)

    def remainder(self) -> Request:
        """Sampling depends on the position alone, so this continues the same answer on any worker."""
        limit = min(self.request.max_length, self.member.hello.max_length if self.member else self.request.max_length)
        tokens, position = list(self.tokens), self.next_position
        return replace(self.request, tokens=tokens, report_from=position, max_length=limit, family=self.family)

    def prefix_keys(self, page_tokens: int) -> list[Key]:
        extend_keys(self.keys, self.tokens, len(self.tokens) - 1, page_tokens, self.request.cache_salt)
        return self.keys

    def begin_prefill(self, prefiller: Member | None) -> None:
        """Booked at once, so that a burst of prompts is placed as if each had seen the one before it computed."""
        assert self.member
        if prefiller:
            self.prefiller, self.prefill_load = prefiller, len(self.tokens) - prefiller.hit(self)
            self.borrows = prefiller.role != "prefill"
            prefiller.prefill_load += self.prefill_load
            self.member.borrowing += self.borrows
        self.expected = [(member, self.keys[:]) for member in (self.member, prefiller) if member]
        for member, keys in self.expected:
            member.expected_keys.update(keys)

    def end_prefill(self) -> None:
        if self.prefiller and self.member:
            self.prefiller.prefill_load -= self.prefill_load
            self.member.borrowing -= self.borrows
            self.prefiller = None
        while self.expected:
            member, keys = self.expected.pop()
            for key in keys:
                if count := member.expected_keys.pop(key) - 1:
                    member.expected_keys[key] = count
