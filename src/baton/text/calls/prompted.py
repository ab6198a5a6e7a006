"""Baton's own format, for templates that know no tools: `{"name": ..., "arguments": ...}` on a line of its own.

The tools, past calls and results all become the text of ordinary turns. The wording is what worked best with
SmolLM2-1.7B, so measure any change to it with `tests/api/test_real_tools.py`.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from baton.text.calls.shared.format import Chat, Wanted, json_arguments_rule
from baton.text.calls.shared.objects import ObjectCalls
from baton.text.calls.shared.reader import Reader
from baton.text.history import History, with_instructions, without
from baton.text.lark import Lark, literal
from baton.text.scanner import Reading

_INSTRUCTIONS = """You have access to the following tools:
{tools}

If no tool fits the request, answer in plain words. If one does, call it in this format, with no other text:
{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}"""
_RESULT = "The tool {name} returned:\n{text}"
_AFTER_RESULTS = "If this is enough, answer my request with it in plain words."
_FENCE = "```"


@dataclass(frozen=True)
class _Prompted(ObjectCalls):
    """No model was trained on it, so a call may also stand in a list, a fence or the tags that a model is used to."""

    stray_opener: str = "<tool_call>"
    stray_closer: str = "</tool_call>"

    @property
    def openers(self) -> tuple[str, ...]:
        return "\n{", "\n[", _FENCE, self.stray_opener

    def adapt(self, chat: Chat, template: str) -> Chat:
        messages: History = []
        names: dict[str, str] = {}
        for are_results, run in groupby(chat.messages, lambda message: message["role"] == "tool"):
            if are_results:
                messages.append(_results_turn(run, names))
                continue
            for message in run:
                names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
                messages.append(self._with_calls_spelt(message))
        if chat.tools:
            tools = "\n".join(json.dumps(_flattened(tool["function"]), ensure_ascii=False) for tool in chat.tools)
            messages = with_instructions(messages, _INSTRUCTIONS.format(tools=tools))
        return Chat(messages, [], chat.variables)

    def read_opening(self, reader: Reader) -> Reading[None]:
        yield from reader.skip_after_spaces(self.stray_opener, f"{_FENCE}json", _FENCE)
        yield from reader.skip_after_spaces("[")

    def read_closing(self, reader: Reader) -> Reading[None]:
        for closer in ("]", self.stray_closer, _FENCE):
            yield from reader.skip_ending(closer)

    def text_or_calls_rule(self, lark: Lark, wanted: Wanted) -> str:
        """Wherever an object begins with a tool's name, it goes on as a valid call. No call may begin otherwise."""
        text = lark.terminal(r'TEXT & ~(TEXT /\{\s*("(arguments|parameters)"|"type"\s*:\s*"function")/ TEXT)')
        calls = []
        for tool in wanted.tools:
            head = lark.terminal(rf'{text} /\{{\s*"name"\s*:\s*/ {literal(literal(tool.name))}')
            key = r'/,\s{0,9}"arguments": ?/'
            calls.append(rf"{lark.rule(head, '[lazy]')} {key} {json_arguments_rule(lark, tool)} /\n?\}}/")
        return f"{lark.either(calls)}* {text}"

    def _with_calls_spelt(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = [self.spell_call(call["function"]) for call in message.get("tool_calls", ())]
        return without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}


PROMPTED = _Prompted()


def _flattened(function: dict[str, Any]) -> dict[str, Any]:
    """Shown a whole schema, a small model takes its "type" and "properties" for the names of arguments."""
    schema = without(function.get("parameters", {}), "type")
    if not isinstance(properties := schema.pop("properties", None), dict):
        return function
    rest = {keyword: value for keyword, value in schema.items() if keyword not in function}
    return function | {"parameters": properties} | rest


def _results_turn(results: Iterable[dict[str, Any]], names: dict[str, str]) -> dict[str, Any]:
    texts = [
        _RESULT.format(name=names.get(one.get("tool_call_id", "")) or one.get("name", "call"), text=one["content"])
        for one in results
    ]
    return {"role": "user", "content": "\n\n".join([*texts, _AFTER_RESULTS])}
