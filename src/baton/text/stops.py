"""Finds stop strings in text that arrives in pieces, and lets no part of one through unless it is asked for."""

from bisect import bisect_left
from collections.abc import Container
from itertools import compress


class StopFilter:
    def __init__(self, stops: list[str], included: Container[str] = ()) -> None:
        """The text ends after a stop that is `included`, and before any other."""
        self.met: str | None = None
        self._stops, self._included = sorted(stops), included
        self._held = ""
        # For each character that is held, whether it is part of the reply.
        self._shown: list[bool] = []

    def feed(self, piece: str) -> str:
        """Returns the text that can no longer be a part of a stop string."""
        return self._take(piece, shown=True) if self._stops else piece

    def feed_special(self, spelling: str) -> str:
        """A special token is no part of the text, so it counts only if a stop string spells it out."""
        return self._take(spelling, shown=False) if any(spelling in stop for stop in self._stops) else ""

    def feed_marker(self, spelling: str) -> str:
        """As `feed_special`, for one that is passed on."""
        return self.feed(spelling) if any(spelling in stop for stop in self._stops) else self.flush() + spelling

    def flush(self) -> str:
        return self._release(len(self._held))

    def _take(self, piece: str, *, shown: bool) -> str:
        text = self._held = self._held + piece
        self._shown += [shown] * len(piece)
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.met = min(found)
            self._held = text[:start]
            return self.flush() + (self.met if self.met in self._included else "")
        # Each start that fails is released, so the work goes by the reply's length, however the stops overlap.
        return self._release(next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:])))

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def _release(self, count: int) -> str:
        released = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return released


def start_of_partial_match(text: str, stop: str, earliest: int) -> int:
    """Where the longest end of the text that could grow into `stop` begins."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
