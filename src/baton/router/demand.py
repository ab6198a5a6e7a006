"""How many workers each role needs. It goes by the workers' reports alone, so every router finds about the same."""

import itertools
import math
from collections import deque
from collections.abc import Mapping
from typing import Literal, NamedTuple

from baton.router.records import Member

StaffedRole = Literal["prefill", "decode"]
REMEMBERED_TICKS = 30
# The part of a worker's time that is planned for. A prompt's wait passes, but a stream stays on a crowded worker.
_PREFILL_UTILIZATION, _DECODE_UTILIZATION = 0.9, 0.75
# A queue is to be worked off in this time.
_CATCH_UP_S = 20.0
# With spare workers for this many times a prompt's time over its slack, about one prompt in twenty is late.
_TAIL = 1.5
# Each busy prefill worker keeps this many requests in rows of the decode workers: the one it computes, and the next.
_ROWS_PER_PREFILLER = 2
# More than this in one tick means that the router was held up, and not that a worker did more.
_MOST_WORK_S = 5.0
# Less prefill than this is not worth a worker.
_NEGLIGIBLE = 0.1


class Need(NamedTuple):
    """In workers."""

    prefill: float
    decode: float


class _Sample(NamedTuple):
    """Of all members: what they did in one tick, and how they stood at its end."""

    export_s: float = 0
    own_prompt_s: float = 0
    stream_s: float = 0
    prompt_tokens: float = 0
    handoffs: float = 0
    prefillers: float = 0
    # What exports have yet to compute.
    export_tokens: float = 0
    # Of the decode workers: their requests that wait and that do not, and how many workers the latter fill.
    waiting: float = 0
    running: float = 0
    filled: float = 0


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
        decode = need.decode + (0 if any(one.role == "prefill" for one in self._members.values()) else need.prefill)
        return {"prefill": math.ceil(need.prefill) * (need.prefill > _NEGLIGIBLE), "decode": max(1, math.ceil(decode))}

    def tick(self) -> None:
        sample = _Sample(*map(sum, zip(*map(_take_sample, self._members.values()), strict=True)))
        self._samples.appendleft(sample)
        is_idle = sample == _Sample(prefillers=sample.prefillers)
        self._ticks_to_forget = max(0, self._ticks_to_forget - 1) if is_idle else len(self._samples)

    def need(self, ticks: int) -> Need:
        """Over the last `ticks`: what was served, what the queues grew by, a share of the queues, and headroom."""
        span_s, now, before = ticks * self._tick_s, self._samples[0], self._samples[ticks]
        total = _Sample(*map(sum, zip(*itertools.islice(self._samples, ticks), strict=True)))
        if now.prefillers:
            # What decode workers compute in spite of them is only reason enough to keep one.
            served_s = max(total.export_s, min(total.own_prompt_s, span_s / 2))
            decode_s = total.stream_s + total.own_prompt_s
        else:
            served_s, decode_s = total.export_s + total.own_prompt_s, total.stream_s
        token_s = (total.export_s + total.own_prompt_s) / max(1, total.prompt_tokens)
        busy = max(0, served_s + token_s * (now.export_tokens - before.export_tokens)) / span_s
        backlog = max(0, token_s * now.export_tokens - now.prefillers) / _CATCH_UP_S
        reserved = _ROWS_PER_PREFILLER * total.export_s / span_s * total.filled / max(1, total.running)
        # Requests that wait for a row will need both roles as those before them did, whichever holds them up.
        pressure = 1 + min(1, total.waiting / max(1, total.running))
        prefill = busy / _PREFILL_UTILIZATION + self._headroom(busy, total) + backlog
        return Need(pressure * prefill, pressure * (decode_s / span_s + reserved) / _DECODE_UTILIZATION)

    def _headroom(self, busy: float, total: _Sample) -> float:
        """For prompts that come in a bunch. Past the root of the load, more workers shorten hardly any wait."""
        prompt_s, most = total.export_s / max(1, total.handoffs), math.sqrt(busy)
        slack_s = self._target_first_token_s - prompt_s
        return min(most, _TAIL * prompt_s / slack_s) if slack_s > 0 else most


def _take_sample(member: Member) -> _Sample:
    status, before, member.counted = member.status, member.counted, member.status
    export_s = status.effort.export_s - before.effort.export_s
    own_prompt_s = status.effort.own_prompt_s - before.effort.own_prompt_s
    stream_s = status.effort.stream_s - before.effort.stream_s
    kept = _MOST_WORK_S / max(_MOST_WORK_S, export_s + own_prompt_s + stream_s)
    tokens = status.counters.prompt_tokens - before.counters.prompt_tokens
    handoffs = status.counters.handoffs_out - before.counters.handoffs_out
    done = _Sample(*(kept * amount for amount in (export_s, own_prompt_s, stream_s, tokens, handoffs)))
    if member.role == "prefill":
        # Streams that it has from before a change of role will end there, and need no decode worker.
        return done._replace(stream_s=0, prefillers=not member.draining, export_tokens=status.export_tokens)
    filled = max(
        [status.running / member.hello.max_sequences, *(one.used / one.total for one in status.pools.values())]
    )
    return done._replace(
        export_tokens=status.export_tokens, waiting=status.waiting, running=status.running, filled=filled
    )
