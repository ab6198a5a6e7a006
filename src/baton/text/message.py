"""Splits a chat reply into reasoning, content and tool calls while it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.text.calls.plain import PLAIN_JSON
from baton.text.calls.shared.format import CallFormat
from baton.text.calls.shared.reader import Part, Reader
from baton.text.calls.shared.types import ArgumentTypes
from baton.text.lark import MARKER
from baton.text.reasoning import Start


@dataclass(frozen=True)
class Layout:
    """What one reply may be made of, besides its content."""

    start: Start = field(default_factory=Start)
    calls: CallFormat = PLAIN_JSON
    # Those that may be called, by name.
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    parallel_calls: bool = True
    past_calls: int = 0

    @property
    def markers(self) -> set[str]:
        """The parser must see these, even where they are special tokens."""
        reasoning = MARKER.findall("".join(self.start.reasoning or ()))
        return {*reasoning, *self.calls.markers(with_tools=bool(self.tools))}


class MessageParser:
    def __init__(self, layout: Layout) -> None:
        self._reader = Reader(
            layout.tools, layout.parallel_calls, lambda name: layout.calls.new_id(name, layout.past_calls + self.calls)
        )
        self._reading = layout.calls.read_reply(self._reader, layout.start)

    @property
    def calls(self) -> int:
        return self._reader.calls

    @property
    def in_reasoning(self) -> bool:
        return self._reader.in_reasoning

    def feed(self, piece: str, *, ended: bool, cut_short: bool = False) -> list[Part]:
        self._reader.add(piece, ended=ended, cut_short=cut_short)
        next(self._reading, None)
        parts, self._reader.parts = self._reader.parts, []
        return parts
