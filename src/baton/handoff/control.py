"""What the router and a worker say to each other, over a link that keeps order until it breaks."""

from typing import Literal

from msgspec import Struct

from baton.core.request import FinishReason, Request, Token
from baton.core.state import Kind
from baton.handoff.messages import Fingerprint, Peer

Role = Literal["prefill", "decode", "both"]


class PoolStatus(Struct, frozen=True):
    total: int
    used: int
    cached: int
    peak: int


class Counters(Struct, frozen=True):
    prefill_tokens: int = 0
    generated_tokens: int = 0
    handoffs_in: int = 0
    handoffs_out: int = 0
    handoff_bytes: int = 0
    handoffs_failed: int = 0
    leases_expired: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    cancellations: int = 0


class WorkerStatus(Struct, frozen=True):
    stuck: bool
    running: int
    waiting: int
    pools: dict[Kind, PoolStatus]
    counters: Counters


class Output(Struct, frozen=True, array_like=True):
    """News of one attempt. The first comes when it is admitted, before it has any tokens."""

    attempt: str
    tokens: list[Token] = []
    cached_tokens: int = 0
    finish: FinishReason | None = None
    error: str = ""
    # The whole step failed, so the fault may be another request's.
    shared_fault: bool = False


class _Control(Struct, frozen=True, tag=True):
    pass


class Submit(_Control, frozen=True):
    attempt: str
    request: Request
    # The id of the worker to ask first for the prefill.
    preferred_sender: str | None = None
    may_hand_off: bool = True


class SenderInfo(Struct, frozen=True):
    peer: Peer
    max_length: int


class Senders(_Control, frozen=True):
    """From now on, these workers prefill for this one. By id."""

    senders: dict[str, SenderInfo]


class Cancel(_Control, frozen=True):
    attempt: str


class Ping(_Control, frozen=True):
    """Answered by a report."""


class Hello(_Control, frozen=True):
    peer: Peer
    fingerprint: Fingerprint
    max_length: int
    max_sequences: int
    status: WorkerStatus


class Report(_Control, frozen=True):
    outputs: list[Output]
    status: WorkerStatus


class Goodbye(_Control, frozen=True):
    """The worker is about to exit, through no fault of its requests."""

    reason: str


ToWorker = Submit | Senders | Cancel | Ping
ToRouter = Hello | Report | Goodbye
