"""Gemma 4's `<|tool_call>call:name{key:value,...}<tool_call|>`. Keys are bare, and a string stands between `<|"|>`."""

import re
from dataclasses import dataclass
from typing import Any

from baton.text.calls.shared.format import CallFormat, Wanted
from baton.text.calls.shared.literals import Literals
from baton.text.calls.shared.reader import Reader
from baton.text.calls.shared.shapes import Shape
from baton.text.calls.shared.strings import unescaped
from baton.text.calls.shared.values import Values
from baton.text.conversation import Tool
from baton.text.lark import Lark
from baton.text.scanner import Reading

_QUOTE, _TURN_END = '<|"|>', "<turn|>"


class _Values(Values):
    separator = '","'
    python_words = ("null",)

    def member(self, name: str | None, key: str, schemas: list[Any]) -> str | None:
        is_bare = name is None or re.fullmatch(r"[\w$@.\-]+( [\w$@.\-]+)*", name)
        spelling = self.lark.enclosed("", key, ":") if is_bare else f'{self.lark.enclosed(_QUOTE, key, _QUOTE)} ":"'
        return (value := self.value(schemas)) and f"{spelling} {value}"

    def string(self, shape: Shape) -> str | None:
        text = unescaped(shape, self.lark.text_without(_QUOTE), _QUOTE)
        return text and self.lark.enclosed(_QUOTE, text, _QUOTE)

    def order(self, names: list[str]) -> list[str]:
        """As its template sorts them."""
        return sorted(names, key=str.lower)


@dataclass(frozen=True)
class _Gemma(CallFormat):
    arguments_are_json = False

    quote: str = _QUOTE

    def complete_prompt(self, text: str) -> str:
        """Where text came with the last calls, its template ends the turn after their results, and begins none."""
        before, ending, rest = text.rpartition(f"{_TURN_END}\n")
        return f"{before}{ending}<|turn>model\n{rest}" if ending and rest in ("", "<|channel>thought\n") else text

    def read_call(self, reader: Reader) -> Reading[bool]:
        name = yield from reader.name("{")
        if not name or not (yield from reader.skip_after_spaces("{")):
            return False
        yield from Literals(reader, self.closer, self.quote).read("{", reader.arguments, reader.begin_call(name))
        return True

    def call_rule(self, lark: Lark, tool: Tool, wanted: Wanted) -> str:
        values = _Values(lark, tool)
        return f'{lark.text(tool.name + "{")} {values.arguments(values.member, values.separator)} "}}"'


def recognise(template: str) -> CallFormat | None:
    if "<|tool_call>" not in template:
        return None
    return _Gemma(opener="<|tool_call>", before="call:", closer="<tool_call|>", ends=("<|tool_response>", _TURN_END))
