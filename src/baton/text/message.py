"""Splits a chat reply into reasoning, content and tool calls while it arrives.

The parser is a generator that yields whenever it needs more text, so the result cannot depend on where pieces end.
"""

import json
from collections.abc import Callable, Generator
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from baton.text.dialect import CALL_ID_MARKER, Layout
from baton.text.stops import start_of_partial_match

T = TypeVar("T")
Reading = Generator[None, None, T]
PartKind = Literal["reasoning", "content", "call", "arguments"]
_ARGUMENT_KEYS = "arguments", "parameters"


class Part(NamedTuple):
    """A call's text is its name. The arguments that follow it belong to it."""

    kind: PartKind
    text: str
    call_id: str = ""


class MessageParser:
    def __init__(self, layout: Layout) -> None:
        self.calls = 0
        self.in_reasoning = False
        self._layout, self._format = layout, layout.calls
        self._text, self._at, self._ended = "", 0, False
        # Where what may be a call began. If it is none, the text from here on is content after all.
        self._mark: int | None = None
        self._dropping_calls = False
        self._parts: list[Part] = []
        self._reader = self._message()

    def feed(self, piece: str, *, ended: bool) -> list[Part]:
        if self._mark is None:
            self._text, self._at = self._text[self._at :], 0
        self._text, self._ended = self._text + piece, ended
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def _message(self) -> Reading[None]:
        if (markers := self._layout.reasoning) and (yield from self._opens_reasoning(markers.opener)):
            self.in_reasoning = True
            yield from self._skip_spaces()
            yield from self._text_until("reasoning", markers.closer)
            yield from self._skip_after_spaces(markers.closer)
            self.in_reasoning = False
            yield from self._skip_spaces()
        opener = self._format.opener if self._layout.tool_names else ""
        if self._layout.tool_names and not opener:
            yield from self._calls()
        while (yield from self._text_until("content", opener)):
            yield from self._calls()

    def _opens_reasoning(self, opener: str) -> Reading[bool]:
        self._mark = self._at
        opened = yield from self._skip_after_spaces(opener)
        self._at, self._mark = self._at if opened else self._mark, None
        return opened or self._layout.starts_in_reasoning

    def _calls(self) -> Reading[None]:
        self._mark = self._at
        yield from self._skip_after_spaces(self._format.opener)
        if self._format.listed:
            yield from self._skip_after_spaces("[")
        while (yield from self._named_call() if self._format.name_end else self._object_call()):
            # Models write a brace too many often enough.
            for separator in "},;":
                yield from self._skip_after_spaces(separator)
            yield from self._skip_spaces()
            if (yield from self._peek()) != "{":
                yield from self._skip_after_spaces("]" if self._format.listed else self._format.closer)
                yield from self._skip_spaces()
                return
            self._mark = self._at
        self._emit("content", self._text[self._mark : self._at])
        self._mark = None

    def _named_call(self) -> Reading[bool]:
        header = ""
        while not (yield from self._skip(self._format.name_end)):
            if (character := (yield from self._peek())).isspace() or not character:
                return False
            header, self._at = header + character, self._at + 1
        yield from self._skip_spaces()
        if not (name := header.partition(CALL_ID_MARKER)[0]):
            return False
        self._begin_call(name)
        if (yield from self._peek()) == "{":
            yield from self._value(partial(self._emit, "arguments"))
        else:
            self._emit("arguments", "{}")
        return True

    def _object_call(self) -> Reading[bool]:
        """Arguments are passed on as they come if the name came first, and otherwise at the end."""
        if not (yield from self._skip_after_spaces("{")):
            return False
        name, arguments, bare = "", "", not self._format.opener
        while not (yield from self._skip_after_spaces("}")):
            yield from self._skip_after_spaces(",")
            key = _string((yield from self._whole_value()))
            if not key or not (yield from self._skip_after_spaces(":")):
                return self._mark is None
            yield from self._skip_spaces()
            if self._mark is None:
                yield from self._whole_value()
            elif key in _ARGUMENT_KEYS and name and (yield from self._peek()) == "{":
                self._begin_call(name)
                yield from self._value(partial(self._emit, "arguments"))
            elif key in _ARGUMENT_KEYS:
                arguments = yield from self._whole_value()
            elif key == "name":
                name = _string((yield from self._whole_value()))
                # With no marker to go by, any other JSON is an answer.
                if bare and name not in self._layout.tool_names:
                    return False
            elif bare and key != "type":
                return False
            else:
                yield from self._whole_value()
        if self._mark is not None and name:
            self._begin_call(name)
            self._emit("arguments", (arguments if arguments.startswith("{") else _string(arguments)) or "{}")
        return self._mark is None

    def _begin_call(self, name: str) -> None:
        self._mark, self._dropping_calls = None, bool(self.calls) and not self._layout.parallel_calls
        if not self._dropping_calls:
            self.calls += 1
            self._parts.append(Part("call", name, self._format.new_id()))

    def _emit(self, kind: PartKind, text: str) -> None:
        if text and not (kind == "arguments" and self._dropping_calls):
            self._parts.append(Part(kind, text))

    def _text_until(self, kind: PartKind, marker: str) -> Reading[bool]:
        """Stops before the marker and the spaces that lead up to it. Returns False if the reply ended first."""
        while True:
            rest = self._text[self._at :]
            found = rest.find(marker) if marker else -1
            if found >= 0:
                rest = rest[:found].rstrip()
            elif marker and not self._ended:
                rest = rest[: start_of_partial_match(rest, marker)].rstrip()
            self._emit(kind, rest)
            self._at += len(rest)
            if found >= 0 or self._ended:
                return found >= 0
            yield

    def _value(self, take: Callable[[str], object]) -> Reading[None]:
        """Finds the end of one JSON value without checking it, and hands its text over in pieces."""
        depth, in_string, escaped, done = 0, False, False, False
        while not done and (yield from self._peek()):
            start = self._at
            for character in self._text[start:]:
                # A marker ends a value whose brackets were never closed.
                if not in_string and (
                    character == "<" if depth else not (character.isalnum() or character in '{["+-.')
                ):
                    done = True
                    break
                self._at += 1
                if in_string:
                    in_string, escaped = escaped or character != '"', not escaped and character == "\\"
                else:
                    in_string, depth = character == '"', depth + (character in "{[") - (character in "}]")
                if done := not (depth or in_string) and character in '}]"':
                    break
            take(self._text[start : self._at])

    def _whole_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._skip_spaces()
        yield from self._value(pieces.append)
        return "".join(pieces)

    def _peek(self) -> Reading[str]:
        """Empty at the end of the reply."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def _skip(self, literal: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        self._at += len(literal)
        return True

    def _skip_spaces(self) -> Reading[None]:
        while (yield from self._peek()).isspace():
            self._at += 1

    def _skip_after_spaces(self, literal: str) -> Reading[bool]:
        yield from self._skip_spaces()
        return (yield from self._skip(literal))


def _string(literal: str) -> str:
    """Empty unless it is a JSON string of valid Unicode."""
    try:
        return str(json.loads(literal).encode().decode()) if literal.startswith('"') else ""
    except ValueError:
        return ""
