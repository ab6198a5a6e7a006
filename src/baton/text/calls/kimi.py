"""Kimi K2's section of calls. Each begins with its id, `functions.name:index`, counted over the whole conversation."""

import itertools
import re

from baton.text.calls.shared.format import CallFormat, Chat
from baton.text.calls.shared.reader import Reader
from baton.text.calls.shared.sections import SectionCalls
from baton.text.conversation import Tool
from baton.text.lark import Lark
from baton.text.scanner import Reading

_INDEX = re.compile("[:0-9]*")


class _Kimi(SectionCalls):
    def new_id(self, name: str, earlier_calls: int) -> str:
        return f"functions.{name}:{earlier_calls}"

    def adapt(self, chat: Chat, template: str) -> Chat:
        """The template shows a call's id in place of its name, so ids that came from elsewhere are spelt anew."""
        messages, indexes = [], itertools.count()
        unanswered: dict[str, list[str]] = {}
        for message in chat.messages:
            if given := message.get("tool_calls"):
                calls = [call | {"id": self.new_id(call["function"]["name"], next(indexes))} for call in given]
                message, unanswered = message | {"tool_calls": calls}, {}
                for old, new in zip(given[::-1], calls[::-1], strict=True):
                    unanswered.setdefault(old["id"], []).append(new["id"])
            elif message["role"] == "tool" and (ids := unanswered.get(message.get("tool_call_id", ""))):
                message = message | {"tool_call_id": ids.pop()}
            messages.append(message)
        return chat._replace(messages=messages)

    def read_name(self, reader: Reader) -> Reading[str]:
        yield from reader.skip("functions.")
        name = yield from reader.name(":")
        yield from reader.run(_INDEX)
        return name

    def name_rule(self, lark: Lark, tool: Tool) -> str:
        return lark.enclosed(f"functions.{tool.name}:", "/[0-9]{1,6}/", "")


def recognise(template: str) -> CallFormat | None:
    if "<|tool_calls_section_begin|>" not in template:
        return None
    return _Kimi(
        opener="<|tool_calls_section_begin|>",
        call_opener="<|tool_call_begin|>",
        arguments_opener="<|tool_call_argument_begin|>",
        call_closer="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
        ends=("<|im_end|>",),
    )
