"""LFM2's `<|tool_call_start|>[name(key=value, ...), ...]<|tool_call_end|>`, with values as in Python or JSON."""

import json
import re
from typing import Any

from baton.text.calls.shared.format import CallFormat, Wanted
from baton.text.calls.shared.literals import Literals
from baton.text.calls.shared.objects import ListedCalls
from baton.text.calls.shared.reader import Reader
from baton.text.calls.shared.shapes import KEYWORDS, Shape
from baton.text.calls.shared.strings import unescaped
from baton.text.calls.shared.types import quoted
from baton.text.calls.shared.values import Values
from baton.text.conversation import Tool
from baton.text.history import as_object
from baton.text.lark import Lark, literal
from baton.text.scanner import Reading


class _Values(Values):
    python_words = "null", "boolean"

    def argument(self, name: str | None, key: str, schemas: list[Any]) -> str | None:
        is_bare = name is None or re.fullmatch(r"[\w$@.\-]+", name)
        spelling = self.lark.enclosed("", key if is_bare else literal(quoted(name or "")), "=")
        return (value := self.value(schemas)) and f"{spelling} {value}"

    def key(self, name: str | None, key: str) -> str:
        single = "" if name and {"'", "\\"} & set(name) else " | " + self.lark.enclosed("'", key, "'")
        return self.lark.rule(super().key(name, key) + single)

    def string(self, shape: Shape) -> str | None:
        # An escape would be counted and matched as two characters.
        is_restricted = any(map(shape.every, KEYWORDS["string"]))
        text = unescaped(shape, r"/[^'\\]*/" if is_restricted else r"""/([^'\\]|\\[\\'"nrt])*/""", "'", "\\")
        single = text and self.lark.enclosed("'", text, "'")
        return self.lark.either(filter(None, [super().string(shape), single]))


class _Lfm(ListedCalls):
    """It writes JSON objects in the list instead, if its system turn asks for them."""

    arguments_are_json = False

    def spell_call(self, function: dict[str, Any]) -> str:
        arguments = as_object(function["arguments"]).items()
        return f"{function['name']}({', '.join(f'{key}={_spelt(value)}' for key, value in arguments)})"

    def read_call(self, reader: Reader) -> Reading[bool]:
        yield from reader.spaces()
        if (yield from reader.peek()) == "{":
            return (yield from super().read_call(reader))
        name = yield from reader.name("(")
        if not name or not (yield from reader.skip("(")):
            return False
        yield from Literals(reader, self.closer).read("{", reader.arguments, reader.begin_call(name))
        return True

    def another_follows(self, reader: Reader) -> Reading[bool]:
        return (yield from CallFormat.another_follows(self, reader))

    def call_rule(self, lark: Lark, tool: Tool, wanted: Wanted) -> str:
        values = _Values(lark, tool)
        return f'{lark.text(tool.name + "(")} {values.arguments(values.argument, values.separator)} ")"'


def recognise(template: str) -> CallFormat | None:
    if not any(sign in template for sign in ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: [")):
        return None
    return _Lfm(opener="<|tool_call_start|>", closer="<|tool_call_end|>")


def _spelt(value: Any) -> str:
    return str(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
