"""Counts a reply's reasoning as its tokens come, and says which tokens end it once the budget is spent.

It reads bytes, because a marker may be one token or many, and it finds reasoning where the reply's parser does.
"""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from baton.core.request import ReasoningBudget

# Whatever opens reasoning is shorter than this, and so is whatever closes it.
HEAD_BYTES, _CLOSER_BYTES = 256, 32


class Progress(NamedTuple):
    """Immutable, so that a wrong draft leaves no trace."""

    # Reasoning can open only at the head of a message. The rest of one that does not is "past".
    place: Literal["head", "inside", "past", "done"] = "head"
    # What may yet turn out to be a part of a marker.
    text: bytes = b""
    used_tokens: int = 0
    # The part of a forced ending that has been written.
    ending: tuple[int, ...] = ()


class Meter:
    def __init__(self, budget: ReasoningBudget, spelling: Callable[[int], bytes]) -> None:
        self._budget, self._spelling = budget, spelling
        self._opener, self._closer = re.compile(budget.opener, re.DOTALL), re.compile(budget.closer)
        self.start = self._read(Progress(), budget.begun)

    def after(self, progress: Progress, token: int) -> Progress:
        if progress.place == "done" and not progress.ending:
            return progress
        ending = (*progress.ending, token) if token in self.forced(progress) else ()
        used_tokens = progress.used_tokens + (progress.place == "inside")
        progress = progress._replace(used_tokens=used_tokens, ending=() if ending in self._budget.endings else ending)
        return progress if progress.place == "done" else self._read(progress, self._spelling(token))

    def forced(self, progress: Progress) -> set[int]:
        """The next token must be one of these, unless there are none."""
        written = progress.ending
        if not written and (progress.place != "inside" or progress.used_tokens < self._budget.tokens):
            return set()
        return {ending[len(written)] for ending in self._budget.endings if ending[: len(written)] == written}

    def _read(self, progress: Progress, piece: bytes) -> Progress:
        place, text = progress.place, progress.text + piece
        if place == "head" and (opener := self._opener.match(text := text.lstrip())):
            place, text = "inside", text[opener.end() :]
        if closer := self._closer.search(text):
            place, text = "head" if self._budget.repeats else "done", text[closer.end() :]
        elif place != "head" or len(text) > HEAD_BYTES:
            place, text = "inside" if place == "inside" else "past", text[-_CLOSER_BYTES:]
        return progress._replace(place=place, text=text)
