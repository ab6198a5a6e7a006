"""Finds stop strings in text that arrives in pieces, and lets no part of one through."""


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self.met: str | None = None
        self._stops = stops
        self._held = ""

    def feed(self, piece: str) -> str:
        """Returns the text that can no longer be a part of a stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (start, self.met), self._held = min(found), ""
            return text[:start]
        safe = min(start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest end of the text that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
