"""Calls that are JSON objects, with the name and the arguments inside."""

import json
from dataclasses import dataclass
from typing import Any

from baton.text.calls.shared.format import CallFormat, Chat, Wanted, json_arguments_rule
from baton.text.calls.shared.reader import Reader
from baton.text.conversation import Tool
from baton.text.lark import Lark, literal
from baton.text.scanner import Reading

_ARGUMENT_KEYS = "arguments", "parameters"


@dataclass(frozen=True)
class ObjectCalls(CallFormat):
    arguments_key: str = "arguments"

    def adapt(self, chat: Chat, template: str) -> Chat:
        return chat if "tool_calls" in template or not self.opener else self.with_calls_in_text(chat, self.spell_call)

    def spell_call(self, function: dict[str, Any]) -> str:
        return json.dumps(function, ensure_ascii=False)

    def read_call(self, reader: Reader) -> Reading[bool]:
        """Arguments are passed on as they come if the name came first, and otherwise at the end."""
        if not (yield from reader.skip_after_spaces("{")):
            return False
        name, arguments, bare, begun = "", "", not self.opener, False
        while not (yield from reader.skip_after_spaces("}")):
            yield from reader.skip_after_spaces(",")
            key = _string((yield from reader.json_text()))
            if not key or not (yield from reader.skip_after_spaces(":")):
                return begun
            yield from reader.spaces()
            if begun:
                yield from reader.json_text()
            elif key in _ARGUMENT_KEYS and name and (yield from reader.peek()) == "{":
                reader.begin_call(name)
                begun = True
                yield from reader.json_arguments()
            elif key in _ARGUMENT_KEYS:
                arguments = yield from reader.json_text()
            elif key == "name":
                name = _string((yield from reader.json_text()))
                # With no marker to go by, any other JSON is an answer.
                if bare and name not in reader.tools:
                    return False
            elif bare and key != "type":
                return False
            else:
                yield from reader.json_text()
        if name and not begun:
            reader.begin_call(name)
            reader.arguments((arguments if arguments.startswith("{") else _string(arguments)) or "{}")
        return bool(name)

    def another_follows(self, reader: Reader) -> Reading[bool]:
        # Models write a brace too many often enough.
        for separator in "},;":
            yield from reader.skip_after_spaces(separator)
        yield from reader.spaces()
        return (yield from reader.peek()) == "{"

    def call_rule(self, lark: Lark, tool: Tool, wanted: Wanted) -> str:
        head = "{", '"name"', ": ", literal(tool.name), ", ", f'"{self.arguments_key}"', ": "
        # Where a JSON answer is its rival, it is cut into words as that is.
        words = head if wanted.answer_is_json and not self.opener else ["".join(head)]
        return f'{" ".join(map(literal, words))} {json_arguments_rule(lark, tool)} "}}"'


@dataclass(frozen=True)
class ListedCalls(ObjectCalls):
    before: str = "["
    between: str | None = ", "
    after: str = "]"

    def before_rule(self, lark: Lark) -> str:
        return r"/ ?\[/"


def _string(text: str) -> str:
    """Empty unless it is a JSON string of valid Unicode."""
    try:
        return str(json.loads(text).encode().decode()) if text.startswith('"') else ""
    except ValueError:
        return ""
