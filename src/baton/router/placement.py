"""Which worker gets a request. This policy is all that a role means."""

from collections.abc import Collection

from baton.router.records import Job, Member


def decoders(members: Collection[Member], job: Job) -> list[Member]:
    """Those that could take the job, best first. Prefill workers stand in when there is no other.

    The choices of one prompt go to one worker, which computes or imports it once.
    """
    able = [member for member in members if member.hello.max_length >= job.request.max_length]
    chosen = [member for member in able if member.role != "prefill"] or able

    def rank(member: Member) -> tuple[bool, bool, float]:
        has_sibling = bool(job.family) and member.last_family == job.family
        return not member.responsive, not has_sibling, len(member.jobs) / member.hello.max_sequences

    return sorted(chosen, key=rank)


def best_prefiller(members: Collection[Member], decoder: Member, job: Job) -> Member | None:
    if decoder.role == "prefill":
        return None
    able = [one for one in members if one.role == "prefill" and one.hello.max_length >= len(job.tokens)]
    return min(able, key=lambda member: (not member.responsive, member.prefill_load), default=None)
