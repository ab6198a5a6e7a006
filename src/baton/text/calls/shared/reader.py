"""Reads a reply, and collects its parts."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from baton.text.calls.shared.types import ArgumentTypes
from baton.text.scanner import Reading, Scanner

PartKind = Literal["reasoning", "content", "call", "arguments"]
_NAME = re.compile(r"[\w.\-/]*")


class Part(NamedTuple):
    """A call's text is its name. The arguments that follow it belong to it, and join to JSON."""

    kind: PartKind
    text: str
    call_id: str = ""


class Reader(Scanner):
    def __init__(self, tools: Mapping[str, ArgumentTypes], parallel_calls: bool, new_id: Callable[[str], str]) -> None:
        super().__init__()
        self.tools = tools
        self.parts: list[Part] = []
        self.calls = 0
        self.in_reasoning = False
        self._parallel_calls, self._new_id = parallel_calls, new_id
        self._dropping_call = False

    def reasoning(self, text: str) -> None:
        self._emit("reasoning", text)

    def content(self, text: str) -> None:
        self._emit("content", text)

    def arguments(self, text: str) -> None:
        self._emit("arguments", "" if self._dropping_call else text)

    def begin_call(self, name: str) -> ArgumentTypes:
        self.unmark()
        self.drops_cut_markers = True
        self._dropping_call = bool(self.calls) and not self._parallel_calls
        if not self._dropping_call:
            self.parts.append(Part("call", name, self._new_id(name)))
            self.calls += 1
        return self.tools.get(name) or ArgumentTypes({})

    def json_arguments(self) -> Reading[None]:
        yield from self.spaces()
        if (yield from self.peek()) == "{":
            yield from self.json_value(self.arguments)
        elif not (yield from self.is_cut_within(0)):
            self.arguments("{}")

    def name(self, *followers: str) -> Reading[str]:
        """A tool's name where no quotes enclose it. One with unusual characters must be known, and be followed so."""
        for name in sorted((name for name in self.tools if not _NAME.fullmatch(name)), key=len, reverse=True):
            if (yield from self.ahead(*(name + follower for follower in followers))):
                return (yield from self.skip(name))
        return (yield from self.run(_NAME))

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))
