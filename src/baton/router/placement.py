"""Which worker gets a request. This policy is all that a role means."""

from collections.abc import Collection

from baton.router.records import Job, Member


def decoders(members: Collection[Member], job: Job) -> list[Member]:
    """Those that could take the job, least busy first. Prefill workers stand in when there is no other."""
    able = [member for member in members if member.hello.max_length >= job.request.max_length]
    chosen = [member for member in able if member.role != "prefill"] or able
    return sorted(chosen, key=lambda member: (not member.responsive, len(member.jobs) / member.hello.max_sequences))


def prefillers(members: Collection[Member], decoder: Member, job: Job) -> list[Member]:
    """Those that may prefill for `decoder`, least busy first."""
    if decoder.role == "prefill" or job.suspect:
        return []
    able = [
        member
        for member in members
        if member.role == "prefill" and member.responsive and member.hello.max_length >= len(job.tokens)
    ]
    return sorted(able, key=lambda member: member.prefill_load)
