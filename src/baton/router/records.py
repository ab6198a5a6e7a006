"""What the router knows of each worker and each request."""

from __future__ import annotations

from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.core.request import Request
from baton.handoff.control import Hello, Role, WorkerStatus

# A request that was in this many faults in a row is retried alone. A fault while it is alone is its own.
_FAULTS_BEFORE_ISOLATION = 2
# A retry starts where the fault struck, so this many new tokens show that the request did not cause it.
_TOKENS_TO_CLEAR = 4


@dataclass(eq=False, slots=True)
class Member:
    id: str
    role: Role
    hello: Hello
    status: WorkerStatus
    # By attempt.
    jobs: dict[str, Job] = field(default_factory=dict)
    # The prompt tokens that it is first choice to prefill.
    prefill_load: int = 0
    # The family of the last request that it was given.
    last_family: str = ""
    # Set while it serves one suspect and nothing else.
    isolating: bool = False
    unanswered_pings: int = 0

    @property
    def responsive(self) -> bool:
        # One ping may simply be on its way.
        return self.unanswered_pings <= 2 and not self.status.stuck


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
    faults: int = 0
    fault_position: int = 0
    unplaceable_ticks: int = 0

    @property
    def attempt(self) -> str:
        return f"{self.id}.{self.attempts}"

    @property
    def family(self) -> str:
        """Choices part ways with their first token."""
        return self.request.family if len(self.tokens) == len(self.request.tokens) else ""

    @property
    def suspect(self) -> bool:
        return self.faults >= _FAULTS_BEFORE_ISOLATION

    @property
    def is_proven_guilty(self) -> bool:
        """Whether one more fault, now, is its own. Until it is admitted, an earlier step may still be the cause."""
        return self.suspect and (self.admitted or self.faults >= 2 * _FAULTS_BEFORE_ISOLATION)

    def blame(self) -> None:
        self.faults, self.fault_position = self.faults + 1, self.next_position

    def advance(self, token_ids: list[int]) -> None:
        self.tokens += token_ids[len(self.tokens) - self.next_position :]
        self.next_position += len(token_ids)
        if self.next_position >= self.fault_position + _TOKENS_TO_CLEAR:
            self.faults = 0

    def remainder(self) -> Request:
        """Sampling depends on the position alone, so this continues the same answer on any worker."""
        return replace(self.request, tokens=list(self.tokens), report_from=self.next_position, family=self.family)

    def release_prefiller(self) -> None:
        if self.prefiller:
            self.prefiller.prefill_load -= self.prefill_load
            self.prefiller = None
