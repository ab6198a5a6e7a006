"""Reads text that is still arriving.

Each method is a generator that yields whenever it needs more text, so no result can depend on where pieces end. What
has been read is let go, and is never looked at again, so the time goes by the length of the text.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from baton.text.stops import start_of_partial_match

T = TypeVar("T")
Reading = Generator[None, None, T]
Take = Callable[[str], object]
_SPACES = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        # The text ended at a limit, and not where its writer meant it to.
        self.cut_short = False
        # Whether the start of a marker, at such an end, is taken for one.
        self.drops_cut_markers = False
        self._text, self._at, self._ended = "", 0, False
        self._marked: list[str] | None = None

    def add(self, piece: str, *, ended: bool, cut_short: bool = False) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0
        self._ended, self.cut_short = ended, cut_short

    def mark(self) -> None:
        """Keeps what is read from here on."""
        self._marked = []

    def unmark(self) -> str:
        marked, self._marked = self._marked, None
        return "".join(marked or ())

    def put_back(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def peek(self) -> Reading[str]:
        """Empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def is_cut_within(self, characters: int) -> Reading[bool]:
        while len(self._text) - self._at <= characters and not self._ended:
            yield
        return self.cut_short and len(self._text) - self._at <= characters

    def character(self) -> Reading[str]:
        return self._advance(len((yield from self.peek())))

    def ahead(self, *literals: str) -> Reading[str]:
        """The first of them that stands next, if any."""
        for literal in filter(None, literals):
            while (text := self._text[self._at : self._at + len(literal)]) != literal:
                if self._ended or not literal.startswith(text):
                    break
                yield
            else:
                return literal
        return ""

    def skip(self, *literals: str) -> Reading[str]:
        return self._advance(len((yield from self.ahead(*literals))))

    def spaces(self) -> Reading[str]:
        return (yield from self.run(_SPACES))

    def skip_after_spaces(self, *literals: str) -> Reading[str]:
        yield from self.spaces()
        return (yield from self.skip(*literals))

    def nearly_ahead(self, *literals: str) -> Reading[bool]:
        """Whether one of them stands next, or as much of one as came before the end."""
        if (yield from self.ahead(*literals)):
            return True
        return self._ended and any(
            one.startswith(self._text[self._at : self._at + len(one)]) for one in literals if one
        )

    def skip_ending(self, literal: str) -> Reading[None]:
        """Passes over the literal, or over as much of it as came before the end."""
        yield from self.spaces()
        if (yield from self.nearly_ahead(literal)):
            self._advance(min(len(literal), len(self._text) - self._at))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The pattern is a class of characters with a star."""
        pieces = []
        while (yield from self.peek()) and (found := characters.match(self._text, self._at)) and found[0]:
            pieces.append(self._advance(len(found[0])))
        return "".join(pieces)

    def until(self, markers: tuple[str, ...], take: Take) -> Reading[bool]:
        """Hands over the text before the first marker, in pieces. Returns False if the end came first."""
        markers = tuple(filter(None, markers))
        # Most pieces have none of these, and need no closer look.
        first_characters = _any_of(tuple(marker[0] for marker in markers))
        while True:
            found, end = None, len(self._text)
            if markers and first_characters.search(self._text, self._at):
                found = _any_of(markers).search(self._text, self._at)
                end = found.start() if found else end
                if not self._ended or (self.cut_short and self.drops_cut_markers and not found):
                    end = min([end, *(start_of_partial_match(self._text, one, self._at) for one in markers)])
            if end > self._at:
                take(self._advance(end - self._at))
            if found and end == found.start():
                return True
            if self._ended:
                self._at = len(self._text)
                return False
            yield

    def trimmed_until(self, markers: tuple[str, ...], take: Take) -> Reading[str | None]:
        """As `until`, but returns the spaces that lead up to the marker. None if the end came first."""
        held: list[str] = []

        def hold_spaces(text: str) -> None:
            if words := text.rstrip():
                take("".join(held) + words)
                held.clear()
            held.append(text[len(words) :])

        if (yield from self.until(markers, hold_spaces if any(markers) else take)):
            return "".join(held)
        take("".join(held))
        return None

    def text_until(self, *markers: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.until(markers, pieces.append)
        return "".join(pieces)

    def json_value(self, take: Take) -> Reading[None]:
        """Finds the end of one JSON value without checking it, and hands its text over in pieces."""
        depth, in_string, escaped, done = 0, False, False, False
        while not done and (yield from self.peek()):
            end = self._at
            while not done and end < len(self._text):
                character = self._text[end]
                # A marker ends a value whose brackets were never closed.
                if not in_string and (
                    character == "<" if depth else not (character.isalnum() or character in '{["+-.')
                ):
                    done = True
                    break
                end += 1
                if in_string:
                    in_string, escaped = escaped or character != '"', not escaped and character == "\\"
                else:
                    in_string, depth = character == '"', depth + (character in "{[") - (character in "}]")
                done = not (depth or in_string) and character in '}]"'
            take(self._advance(end - self._at))

    def json_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.spaces()
        yield from self.json_value(pieces.append)
        return "".join(pieces)

    def _advance(self, characters: int) -> str:
        text = self._text[self._at : self._at + characters]
        self._at += characters
        if self._marked is not None:
            self._marked.append(text)
        return text


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
