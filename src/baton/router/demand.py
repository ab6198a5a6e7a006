"""How many workers each role needs. It goes by the workers' reports alone, so every router finds about the same."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from baton.router.records import Member

StaffedRole = Literal["prefill", "decode"]
REMEMBERED_TICKS = 30
# The part of a worker's time that is planned for. A prompt's wait passes, but a stream stays on a crowded worker.
_PREFILL_UTILIZATION, _DECODE_UTILIZATION = 0.9, 0.75
# A queue is to be worked off in this time.
_CATCH_UP_S = 20.0
# Spare workers for this many times a prompt's time over its slack leave few prompts late, by queueing theory.
_TAIL = 1.5
# Each busy prefill worker keeps this many requests in rows of the decode workers: the one it computes, and the next.
_ROWS_PER_PREFILLER = 2
# More than this for each tick means that the router was held up, and not that a worker did more.
_MOST_WORK_S = 5.0
# Less prefill than this is not worth a worker.
_NEGLIGIBLE = 0.1
# On a worker with less than this of its room taken, a request waits for something else, such as a sibling.
_CROWDED = 0.5


class Need(NamedTuple):
    """In workers."""

    prefill: float
    decode: float
    # How long a prompt takes. The longer, the fewer these figures rest on.
    prompt_s: float


class _Sample(NamedTuple):
    """Of one member or of all, for one tick or summed over several."""

    # What was done. Tokens and handoffs are those of the prefill workers.
    export_s: float = 0
    own_prompt_s: float = 0
    stream_s: float = 0
    prompt_tokens: float = 0
    handoffs: float = 0
    # How things then stood. The last three are of the decode workers, with `filled` in workers.
    prefillers: float = 0
    owed_tokens: float = 0
    waiting: float = 0
    running: float = 0
    filled: float = 0


def _sum(samples: Iterable[_Sample]) -> _Sample:
    return _Sample(*map(sum, zip(*samples, strict=True)))


class Demand:
    def __init__(self, members: Mapping[str, Member], target_first_token_s: float, tick_s: float) -> None:
        self._members, self._target_first_token_s, self._tick_s = members, target_first_token_s, tick_s
        # The latest first.
        self._samples = deque([_Sample()] * (REMEMBERED_TICKS + 1), maxlen=REMEMBERED_TICKS + 1)
        self._ticks_to_forget = 0

    @property
    def needs_ticks(self) -> bool:
        """Until all work has been counted, and forgotten."""
        members = self._members.values()
        return self._ticks_to_forget > 0 or any(one.status.effort != one.counted.effort for one in members)

    @property
    def workers_needed(self) -> dict[StaffedRole, int]:
        """Without a prefill worker, the decode workers need the time for both jobs."""
        need = self.need(REMEMBERED_TICKS // 2)
        prefill = math.ceil(need.prefill) if need.prefill > _NEGLIGIBLE else 0
        decode = need.decode if self._samples[0].prefillers else need.decode + need.prefill
        return {"prefill": prefill, "decode": max(1, math.ceil(decode))}

    def tick(self) -> None:
        sample = _sum(map(self._sample_of, self._members.values()))
        self._samples.appendleft(sample)
        is_idle = sample == _Sample(prefillers=sample.prefillers)
        self._ticks_to_forget = max(0, self._ticks_to_forget - 1) if is_idle else len(self._samples)

    def need(self, ticks: int) -> Need:
        """By the last `ticks`."""
        total = _sum(itertools.islice(self._samples, ticks))
        prompt_s = total.export_s / max(1, total.handoffs)
        # Requests that wait for a row will need both roles as those before them did, whichever holds them up.
        pressure = 1 + min(1, total.waiting / max(1, total.running))
        return Need(pressure * self._prefill(total, ticks, prompt_s), pressure * self._decode(total, ticks), prompt_s)

    def _prefill(self, total: _Sample, ticks: int, prompt_s: float) -> float:
        """What was asked for, whether served or queued; headroom for bunches; and a share of the queue."""
        span_s, now, before = ticks * self._tick_s, self._samples[0], self._samples[ticks]
        if now.prefillers:
            # What decode workers compute in spite of them is only reason enough to keep one.
            served_s = max(total.export_s, min(total.own_prompt_s, span_s / 2))
        else:
            served_s = total.export_s + total.own_prompt_s
        token_s = total.export_s / total.prompt_tokens if total.prompt_tokens else 0
        busy = max(0, served_s + token_s * (now.owed_tokens - before.owed_tokens)) / span_s
        # Past the root of the load, more workers shorten hardly any wait.
        headroom = math.sqrt(busy)
        if (slack_s := self._target_first_token_s - prompt_s) > 0:
            headroom = min(headroom, _TAIL * prompt_s / slack_s)
        backlog_s = max(0, token_s * now.owed_tokens - now.prefillers * prompt_s)
        return busy / _PREFILL_UTILIZATION + headroom + backlog_s / _CATCH_UP_S

    def _decode(self, total: _Sample, ticks: int) -> float:
        """Their steps, and the room that they hold for prompts that are being computed."""
        steps_s = total.stream_s + (total.own_prompt_s if self._samples[0].prefillers else 0)
        workers_per_request = total.filled / max(1, total.running)
        reserved_s = _ROWS_PER_PREFILLER * total.export_s * workers_per_request
        return (steps_s + reserved_s) / (ticks * self._tick_s) / _DECODE_UTILIZATION

    def _sample_of(self, member: Member) -> _Sample:
        done, status = self._work_of(member), member.status
        if member.role == "prefill":
            # Streams that it has from before a change of role will end there, and need no decode worker.
            return done._replace(stream_s=0, prefillers=not member.draining, owed_tokens=status.export_tokens)
        filled = max([status.running / member.hello.max_sequences, *(p.used / p.total for p in status.pools.values())])
        waiting = status.waiting if filled > _CROWDED else 0
        return done._replace(prompt_tokens=0, handoffs=0, waiting=waiting, running=status.running, filled=filled)

    def _work_of(self, member: Member) -> _Sample:
        """Since it was last asked."""
        status, before = member.status, member.counted
        member.counted = status
        if status.effort is None or before.effort is None:
            busy_s = self._tick_s if status.running else 0
            return _Sample(export_s=busy_s) if member.role == "prefill" else _Sample(stream_s=busy_s)
        export_s = status.effort.export_s - before.effort.export_s
        own_prompt_s = status.effort.own_prompt_s - before.effort.own_prompt_s
        stream_s = status.effort.stream_s - before.effort.stream_s
        most_s = _MOST_WORK_S * (1 + member.ticks_in_step)
        member.ticks_in_step = member.ticks_in_step + 1 if status.running and status.effort == before.effort else 0
        kept = most_s / max(most_s, export_s + own_prompt_s + stream_s)
        tokens = status.counters.prompt_tokens - before.counters.prompt_tokens
        handoffs = status.counters.handoffs_out - before.counters.handoffs_out
        return _Sample(*(kept * amount for amount in (export_s, own_prompt_s, stream_s, tokens, handoffs)))
