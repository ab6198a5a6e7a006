"""`[TOOL_CALLS]name[ARGS]{...}`, and in older models `[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from baton.text.calls.shared.format import CallFormat, Chat, Wanted, json_arguments_rule
from baton.text.calls.shared.objects import ListedCalls
from baton.text.calls.shared.reader import Reader
from baton.text.conversation import Tool
from baton.text.lark import Lark
from baton.text.scanner import Reading

# The templates refuse any other id.
_SHORT_ID = "[A-Za-z0-9]{9}"


class _Mistral(CallFormat):
    def new_id(self, name: str, earlier_calls: int) -> str:
        return _shortened(super().new_id(name, earlier_calls))

    def adapt(self, chat: Chat, template: str) -> Chat:
        messages, variables = list(map(_with_short_ids, chat.messages)), chat.variables
        if "[THINK]" in template and "reasoning_content" not in template:
            messages = list(map(_with_reasoning_in_text, messages))
        # Mistral 4 knows two efforts, and no other switch.
        if "[MODEL_SETTINGS]" in template and "enable_thinking" in variables:
            variables = variables | {"reasoning_effort": "high" if variables["enable_thinking"] else "none"}
        return Chat(messages, chat.tools, variables)


class _Listed(_Mistral, ListedCalls):
    pass


@dataclass(frozen=True)
class _Named(_Mistral):
    id_opener: str = "[CALL_ID]"
    arguments_opener: str = "[ARGS]"
    writes_ids: bool = False

    def read_call(self, reader: Reader) -> Reading[bool]:
        name = yield from reader.name(self.id_opener, self.arguments_opener)
        if (yield from reader.skip(self.id_opener)):
            yield from reader.name()
        if not name or not (yield from reader.skip(self.arguments_opener)):
            return False
        reader.begin_call(name)
        yield from reader.json_arguments()
        return True

    def call_rule(self, lark: Lark, tool: Tool, wanted: Wanted) -> str:
        call_id = f"({lark.text(self.id_opener)} /{_SHORT_ID}/)?" if self.writes_ids else ""
        return f"{lark.text(tool.name)} {call_id} {lark.text(self.arguments_opener)} {json_arguments_rule(lark, tool)}"


def recognise(template: str) -> CallFormat | None:
    if "[ARGS]" in template:
        return _Named(opener="[TOOL_CALLS]", writes_ids="[CALL_ID]" in template)
    return _Listed(opener="[TOOL_CALLS]") if "[TOOL_CALLS]" in template else None


def _shortened(given: str) -> str:
    return given if re.fullmatch(_SHORT_ID, given) else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_call_id" in message:
        message = message | {"tool_call_id": _shortened(message["tool_call_id"])}
    calls = [call | {"id": _shortened(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _with_reasoning_in_text(message: dict[str, Any]) -> dict[str, Any]:
    thought = message.get("reasoning_content")
    return message | {"content": f"[THINK]{thought}[/THINK]{message['content']}"} if thought else message
