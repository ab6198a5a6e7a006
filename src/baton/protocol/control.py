"""What the router and a worker say to each other, over a link that keeps order until it breaks."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.core.keys import Key
from baton.core.request import FinishReason, Request, Token
from baton.core.state import Kind
from baton.protocol.editions import Edition
from baton.protocol.messages import Claim, Fingerprint, Peer

Role = Literal["prefill", "decode", "both"]
# "prefill" includes the copies that overlap with it, so "transfer" is only the time that a handoff adds.
Phase = Literal["queued", "prefill", "transfer", "decode"]
# What becomes of the requests that have begun: they end now, run to their ends, or stand still.
PauseMode = Literal["abort", "wait", "keep"]
# A retry starts where the fault struck, so this many new tokens show that the request did not cause it.
TOKENS_TO_CLEAR = 4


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
    # Prompt tokens that were not computed, by where their state was found. An export counts on its sender.
    memory_hit_tokens: int = 0
    disk_hit_tokens: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.prefill_tokens + self.memory_hit_tokens + self.disk_hit_tokens


class Effort(Struct, frozen=True, array_like=True):
    """Where a worker's time has gone since it started."""

    export_s: float = 0.0
    # Prompts that were long enough for a handoff, and were computed here.
    own_prompt_s: float = 0.0
    # The time that its streams would have taken, had it been as full as its limits and its target allow.
    stream_s: float = 0.0


class StoreStatus(Struct, frozen=True):
    # Workers find each other's entries if they agree in both. The first is empty until the folder has been opened.
    folder: str
    scope: str
    # Of the whole folder, when this worker last wrote to it.
    used_bytes: int
    limit_bytes: int
    # The rest are this worker's own.
    pending_bytes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    evictions: int = 0
    errors: int = 0
    # "unwritable" from a write that fails until one that does not.
    state: Literal["ready", "unwritable", "stalled"] = "ready"


class WorkerStatus(Struct, frozen=True):
    stuck: bool
    running: int
    waiting: int
    pools: dict[Kind, PoolStatus]
    counters: Counters
    # Exports that are held for a receiver.
    leases: int = 0
    # How it last read the pages of each sender, by name.
    transports: dict[str, str] = {}
    # What its exports have yet to compute, for all routers.
    export_tokens: int = 0
    store: StoreStatus | None = None
    # None from a release that does not measure it.
    effort: Effort | None = None


class Output(Struct, frozen=True, array_like=True):
    """News of one attempt. The first comes when it is admitted. One without tokens tells of a new phase."""

    attempt: str
    tokens: list[Token] = []
    cached_tokens: int = 0
    finish: FinishReason | None = None
    error: str = ""
    # The whole step failed, so the fault may be another request's.
    shared_fault: bool = False
    phase: Phase = "prefill"
    # The name of the worker that prefills it, if that is another.
    sender: str = ""
    # The error was a `GrammarError`.
    bad_grammar: bool = False
    # It has to make way for another router's suspect, and is to be placed anew.
    is_returned: bool = False


class Others(Struct, frozen=True, array_like=True):
    """A worker's other routers."""

    routers: int = 0
    requests: int = 0
    # One of them is retrying a request alone there.
    have_reserved_it: bool = False
    # The stamp of a pause in which they all stand still.
    still_in: int = 0


class SenderInfo(Struct, frozen=True):
    peer: Peer
    max_length: int
    # If a ticket named it.
    claim: Claim | None = None


class RankInfo(Struct, frozen=True):
    """One of a worker's processes."""

    rank: int
    pid: int | None
    device: str
    threads: int
    # Set where a host has several.
    numa_node: int | None
    weight_bytes: int
    pool_bytes: int


class _Control(Struct, frozen=True, tag=True):
    pass


class Submit(_Control, frozen=True):
    attempt: str
    request: Request
    # The id of the worker to ask first for the prefill.
    preferred_sender: str | None = None
    # It is suspected of a fault, so it is not handed off, and its worker prefills for no other until it is cleared.
    alone: bool = False
    # Has much of the prompt cached. It is asked before any other, although prefilling is not its role here.
    lender: SenderInfo | None = None
    # The next message is another choice of the same prompt.
    sibling_follows: bool = False
    # The request's `SharedFields` are left out, because they are those of the submit before it.
    shares_fields: bool = False


class Senders(_Control, frozen=True):
    """From now on, these workers prefill for this one. By id."""

    senders: dict[str, SenderInfo]


class Duty(_Control, frozen=True):
    """A worker's liaison keeps it, and passes each change on to all its routers. The process has no use for it."""

    role: Role
    draining: bool = False
    # They rise with each order from an operator. At 0, the field is as the worker was started.
    role_stamp: int = 0
    draining_stamp: int = 0

    def merged(self, other: "Duty") -> "Duty":
        """With the later order for each field. All who have heard the same orders agree, in whichever sequence."""
        merged = self
        if other.role_stamp and (other.role_stamp, other.role) > (self.role_stamp, self.role):
            merged = replace(merged, role=other.role, role_stamp=other.role_stamp)
        if (other.draining_stamp, other.draining) > (self.draining_stamp, self.draining):
            merged = replace(merged, draining=other.draining, draining_stamp=other.draining_stamp)
        return merged


class Pause(_Control, frozen=True):
    """The latest pause or resume at any router. It spreads as a duty does, until a worker has no router left."""

    mode: PauseMode | None = None
    stamp: int = 0
    # From a router: none of its requests is running.
    is_still: bool = False

    def follows(self, other: "Pause") -> bool:
        return (self.stamp, self.mode or "") > (other.stamp, other.mode or "")


class Cancel(_Control, frozen=True, omit_defaults=True):
    attempt: str
    # It is freed at once all the same, but its end is reported only when no step has it any more.
    awaits_step: bool = False


class Ping(_Control, frozen=True):
    """A worker answers it with a report, and a router with a ping of its own."""


class Greet(_Control, frozen=True):
    """Answer with a hello, for a router that is about to be joined."""


class Declare(_Control, frozen=True):
    """From a router: it binds new requests to this edition. To one: another router does, so follow it."""

    edition: Edition


class Stage(_Control, frozen=True):
    """For the worker's parent: read this edition and keep it ready, in place of any other. Answered by `Staged`."""

    ask: int
    edition: Edition
    # Each router has one kept ready.
    holder: str = ""


class Unstage(_Control, frozen=True):
    holder: str


class Adopt(_Control, frozen=True):
    """Compute with this edition, which was staged. No request is left that needs the one before."""

    edition: Edition


class Staged(_Control, frozen=True):
    ask: int
    # With every digest.
    edition: Edition = Edition()
    error: str = ""
    holder: str = ""


class Adopted(_Control, frozen=True):
    """It comes once every router of the worker has asked for it."""

    edition: Edition


class Hello(_Control, frozen=True):
    peer: Peer
    fingerprint: Fingerprint
    max_length: int
    max_sequences: int
    status: WorkerStatus
    # The prefixes that it could resume from, and the distance between their borders.
    cached_keys: list[Key] = []
    page_tokens: int = 16
    # Workers that differ in it may pair, but do not round alike.
    hardware: str = ""
    pid: int = 0
    kernels: str = ""
    edition: Edition = Edition()
    ranks: list[RankInfo] = []
    # About how many keys its stored cache has room for.
    stored_capacity: int = 0


class Report(_Control, frozen=True):
    outputs: list[Output]
    status: WorkerStatus
    # Those that came (True) and went since the last report or hello.
    cached_keys: dict[Key, bool] = {}
    # Those that it has seen in the stored cache since then, the most recently used last.
    stored_keys: list[Key] = []
    others: Others = Others()
    # Otherwise it comes from the liaison's memory, and does not show that the process lives.
    is_fresh: bool = True


class Goodbye(_Control, frozen=True):
    """The worker is about to exit, through no fault of its requests."""

    reason: str


class Join(Struct, frozen=True):
    """The first word of a worker that dials in."""

    worker: str
    duty: Duty
    # Tells a worker that dials again from another of the same name.
    incarnation: str
    hello: Hello
    # As the worker was given it, for the router's log.
    model: str = ""
    pause: Pause = Pause()


class JoinReply(Struct, frozen=True):
    # Empty if the worker is now a member.
    refusal: str = ""
    may_retry: bool = False


FromRouter = Submit | Senders | Duty | Pause | Cancel | Ping | Declare | Stage | Adopt
ToWorker = FromRouter | Greet | Unstage
# What a member sends.
News = Report | Staged | Adopted | Duty | Pause | Declare | Ping | Goodbye
ToRouter = Hello | Report | Adopted | Goodbye
