"""Finds stop strings in text that arrives in pieces, and lets no part of one through."""


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, piece: str) -> str:
        """Returns the text that can no longer be a part of a stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
