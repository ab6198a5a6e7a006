"""Calls with JSON arguments, each between markers of its own, and all in one section."""

from dataclasses import dataclass

from baton.text.calls.shared.format import CallFormat, Wanted, json_arguments_rule
from baton.text.calls.shared.reader import Reader
from baton.text.conversation import Tool
from baton.text.lark import MARKER, Lark
from baton.text.scanner import Reading


@dataclass(frozen=True)
class SectionCalls(CallFormat):
    """A call is `call_opener NAME arguments_opener JSON call_closer`."""

    between: str | None = ""
    call_opener: str = ""
    arguments_opener: str = ""
    call_closer: str = ""

    def read_call(self, reader: Reader) -> Reading[bool]:
        if not (yield from _skip_words(reader, self.call_opener)):
            return False
        name = yield from self.read_name(reader)
        if not name or not (yield from _skip_words(reader, self.arguments_opener)):
            return False
        reader.begin_call(name)
        yield from reader.json_arguments()
        for word in _words(self.call_closer):
            yield from reader.skip_ending(word)
        return True

    def read_name(self, reader: Reader) -> Reading[str]:
        return (yield from reader.name(self.arguments_opener))

    def call_rule(self, lark: Lark, tool: Tool, wanted: Wanted) -> str:
        head = f"{lark.text(self.call_opener)} {self.name_rule(lark, tool)} {lark.text(self.arguments_opener)}"
        return f"{head} {json_arguments_rule(lark, tool)} {lark.text(self.call_closer)}"

    def name_rule(self, lark: Lark, tool: Tool) -> str:
        return lark.text(tool.name)


def _words(text: str) -> list[str]:
    return [word for piece in MARKER.split(text) for word in piece.split()]


def _skip_words(reader: Reader, text: str) -> Reading[bool]:
    """With any spaces around them."""
    for word in _words(text):
        if not (yield from reader.skip_after_spaces(word)):
            return False
    yield from reader.spaces()
    return True
