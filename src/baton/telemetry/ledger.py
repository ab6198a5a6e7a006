"""Where each request's time went, for the metrics, the request log and the status page. It holds no prompt or reply."""

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from baton.core.request import Request, Update
from baton.protocol.control import Phase
from baton.router.actions import Moved
from baton.telemetry.logs import label_of, note
from baton.telemetry.metrics import Metrics

_RECENT_REQUESTS, _RECENT_SECONDS = 40, 300


class _Stretch(NamedTuple):
    phase: Phase
    began: float
    worker: str = ""


@dataclass(slots=True)
class _Entry:
    id: str
    prompt_tokens: int
    # Positions of the prompt that will be reported, and so are no output.
    unscored: int
    stretches: list[_Stretch]
    worker: str = ""
    output_tokens: int = 0
    cached_tokens: int = 0
    last_token_at: float | None = None
    ended_at: float | None = None
    outcome: str = ""

    def enter(self, stretch: _Stretch) -> None:
        if (stretch.phase, stretch.worker) != (self.stretches[-1].phase, self.stretches[-1].worker):
            self.stretches.append(stretch)

    def durations(self, now: float) -> list[tuple[_Stretch, float]]:
        ends = [*(stretch.began for stretch in self.stretches[1:]), self.ended_at or now]
        return [(stretch, end - stretch.began) for stretch, end in zip(self.stretches, ends, strict=True)]


class _Second(msgspec.Struct):
    at: int
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_tokens: int = 0
    first_token_total_s: float = 0.0
    gaps: int = 0
    gap_total_s: float = 0.0


class Ledger:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._live: dict[str, _Entry] = {}
        self._ended: deque[_Entry] = deque(maxlen=_RECENT_REQUESTS)
        # Only those in which something happened, so that an idle server needs no timer.
        self._seconds: deque[_Second] = deque(maxlen=_RECENT_SECONDS)

    def arrived(self, request_id: str, request: Request) -> None:
        length, queued = len(request.tokens), _Stretch("queued", time.monotonic())
        self._live[request_id] = _Entry(request_id, length, length - request.report_from, [queued])

    def moved(self, moved: Moved) -> None:
        entry = self._live[moved.request]
        entry.worker = moved.worker
        # A sender's name is its id and its incarnation.
        doer = moved.sender.rpartition("#")[0] if moved.phase == "prefill" else ""
        entry.enter(_Stretch(moved.phase, time.monotonic(), "" if moved.phase == "queued" else doer or moved.worker))

    def cancelled(self, request_id: str, *, answered: bool) -> None:
        """`answered` if it met a stop string, which only the API can see."""
        if (entry := self._live.get(request_id)) and not entry.outcome:
            entry.outcome = "stop" if answered else "abort"
            if not answered:
                self._metrics.cancellations[entry.stretches[-1].phase](1)

    def updated(self, update: Update) -> None:
        entry, now = self._live[update.request], time.monotonic()
        if update.tokens:
            self._count_tokens(entry, update, now)
        if update.finish:
            del self._live[update.request]
            self._end(entry, entry.outcome or update.finish, now)

    def activity(self) -> dict[str, Any]:
        """Each `at` is in seconds from now, and so not above zero."""
        now = time.monotonic()
        entries = [*itertools.islice(reversed(self._live.values()), _RECENT_REQUESTS), *self._ended]
        entries.sort(key=lambda entry: -entry.stretches[0].began)
        seconds = [msgspec.structs.replace(one, at=one.at - int(now)) for one in self._seconds]
        return {
            "seconds": [second for second in seconds if second.at > -_RECENT_SECONDS],
            "requests": [_describe(entry, now) for entry in entries[:_RECENT_REQUESTS]],
        }

    def _count_tokens(self, entry: _Entry, update: Update, now: float) -> None:
        metrics, seconds, count = self._metrics, self._seconds, len(update.tokens)
        if not seconds or now >= seconds[-1].at + 1:
            seconds.append(_Second(int(now)))
        second = seconds[-1]
        if entry.last_token_at is None:
            waited_s, entry.cached_tokens = now - entry.stretches[0].began, update.cached_tokens
            metrics.first_token_s(waited_s)
            metrics.prompt_tokens(entry.prompt_tokens)
            metrics.looked_up(entry.prompt_tokens)
            metrics.cached_tokens(update.cached_tokens)
            second.prompt_tokens += entry.prompt_tokens
            second.first_tokens += 1
            second.first_token_total_s += waited_s
        else:
            metrics.gap_s(gap_s := now - entry.last_token_at)
            second.gaps += 1
            second.gap_total_s += gap_s
        if entry.unscored:
            scored = min(entry.unscored, count)
            entry.unscored, count = entry.unscored - scored, count - scored
        entry.last_token_at = now
        entry.output_tokens += count
        second.output_tokens += count
        metrics.output_tokens(count)
        if count and entry.stretches[-1].phase != "decode":
            entry.enter(_Stretch("decode", now, entry.worker))

    def _end(self, entry: _Entry, outcome: str, now: float) -> None:
        entry.ended_at, entry.outcome = now, outcome
        self._ended.append(entry)
        spent_s: dict[Phase, float] = {}
        for stretch, duration_s in entry.durations(now):
            spent_s[stretch.phase] = spent_s.get(stretch.phase, 0) + duration_s
        self._metrics.endings[outcome](1)
        self._metrics.total_s(now - entry.stretches[0].began)
        for phase, duration_s in spent_s.items():
            self._metrics.phase_s[phase](duration_s)
        times = ", ".join(f"{phase} {duration_s:.3f} s" for phase, duration_s in spent_s.items())
        note(f"ended ({outcome}) with {entry.prompt_tokens} + {entry.output_tokens} tokens: {times}", entry.id)


def merged_activity(activities: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Of several ledgers, each taken just now and given as plain data."""
    seconds: defaultdict[int, Counter[str]] = defaultdict(Counter)
    requests = []
    for activity in activities:
        requests += activity["requests"]
        for second in activity["seconds"]:
            seconds[second["at"]].update(second)
    return {
        "seconds": [{**seconds[at], "at": at} for at in sorted(seconds)],
        "requests": sorted(requests, key=lambda request: -request["at"])[:_RECENT_REQUESTS],
    }


def _describe(entry: _Entry, now: float) -> dict[str, Any]:
    return {
        "id": label_of(entry.id),
        "at": entry.stretches[0].began - now,
        "outcome": entry.outcome if entry.ended_at else None,
        "prompt_tokens": entry.prompt_tokens,
        "cached_tokens": entry.cached_tokens,
        "output_tokens": entry.output_tokens,
        "phases": [{"phase": one.phase, "worker": one.worker, "seconds": s} for one, s in entry.durations(now)],
    }
