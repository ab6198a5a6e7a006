"""Which worker gets a request. This policy is all that a role means."""

import math
from collections.abc import Collection

from baton.router.records import Job, Member

# A worker with a request's prefix gets it while it has at most this much of its fair share of requests.
_LOAD_BOUND = 1.25
# A token that is computed a second time delays its own request, and then those that queue behind it.
_RECOMPUTE_WEIGHT = 3
# For less, a handoff between two workers that both decode is not worth the lender's time.
_LEAST_LOAN_PAGES = 16
# A stream's last page is not cached yet, and the one before may not have been reported.
_FRESH_PAGES = 2


def can_place(members: Collection[Member], job: Job) -> bool:
    return any(member.can_go_on_with(job) for member in members)


def best_decoder(members: Collection[Member], job: Job) -> Member | None:
    """Prefill workers stand in when there is no other, and draining ones when there is no other at all.

    One that is too small for the whole reply takes it as far as it can, which for most replies is to their end.
    The choices of one prompt go to one worker, which computes or imports it once.
    """
    able = [member for member in members if member.can_go_on_with(job)]
    able = [member for member in able if not member.draining] or able
    able = [member for member in able if member.hello.max_length >= job.request.max_length] or able
    able = [member for member in able if member.role != "prefill"] or able
    able = [member for member in able if not member.is_reserved]
    able = [member for member in able if member.responsive] or able
    if len(able) < 2:
        return next(iter(able), None)
    if sibling := next((member for member in able if job.family and member.last_family == job.family), None):
        return sibling
    jobs_per_row = (1 + sum(one.load for one in able)) / sum(one.hello.max_sequences for one in able)

    def rank(member: Member) -> tuple[int, float, int]:
        bound = math.ceil(_LOAD_BOUND * jobs_per_row * member.hello.max_sequences)
        hit = member.hit(job) if member.load < bound and not member.is_full else -1
        return -hit, member.load / member.hello.max_sequences, len(member.cached_keys)

    return min(able, key=rank)


def is_worth_moving(members: Collection[Member], job: Job) -> bool:
    """Off a worker that has just turned to prefill, where even one stream leaves prompts a third of their speed.

    It must cost a stream no more than a handoff: that worker has its state cached, and a decode worker has room.
    """
    assert job.member
    uncached_tokens = len(job.tokens) - job.member.hit(job, expected=False)
    if job.is_streaming and uncached_tokens > _FRESH_PAGES * job.member.hello.page_tokens:
        return False
    # Choices that have yet to part stay together, and an outside lender would be asked before this worker.
    if job.blame.is_suspect or job.family or job.outside_lender:
        return False
    decoder = best_decoder(members, job)
    return decoder is not None and decoder.role != "prefill" and decoder.responsive and decoder.has_room_for(job)


def best_prefiller(members: Collection[Member], decoder: Member, job: Job) -> Member | None:
    if decoder.role == "prefill":
        return None
    able = [one for one in members if not one.draining and one.hello.max_length >= len(job.tokens)]
    able = [one for one in able if job.runs_on(one.edition)]
    if prefillers := [member for member in able if member.role == "prefill"]:
        return min(prefillers, key=lambda one: (not one.responsive, _prefill_cost(one, job), len(one.cached_keys)))
    return _best_lender([member for member in able if member is not decoder], decoder, job)


def _prefill_cost(member: Member, job: Job) -> int:
    return member.prefill_backlog + _RECOMPUTE_WEIGHT * (len(job.tokens) - member.hit(job))


def _best_lender(others: list[Member], decoder: Member, job: Job) -> Member | None:
    """Where no worker is there to prefill, one that has most of the prompt cached finishes it and hands it over.

    So load can spread from the worker with a hot prefix without the prefix being computed again. No worker lends and
    borrows at once, or two could fill up waiting for each other.
    """
    least_tokens = _LEAST_LOAN_PAGES * decoder.hello.page_tokens
    if decoder.prefill_backlog or len(job.tokens) < least_tokens:
        return None
    willing = [one for one in others if one.responsive and not (one.borrowing or one.is_reserved or one.is_full)]
    if (lender := min(willing, key=lambda one: _prefill_cost(one, job), default=None)) is None:
        return None
    lent_tokens, own_tokens = lender.hit(job), decoder.hit(job, expected=False)
    is_worthwhile = lent_tokens - own_tokens >= max(least_tokens, len(job.tokens) - lent_tokens)
    return (
        lender
        if is_worthwhile and _prefill_cost(lender, job) < _RECOMPUTE_WEIGHT * (len(job.tokens) - own_tokens)
        else None
    )
