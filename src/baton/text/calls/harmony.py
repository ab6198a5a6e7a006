"""gpt-oss's harmony. A reply is a run of messages, whose headers name a channel and, for a call, a recipient.

The `analysis` channel is reasoning. `final`, and `commentary` with no recipient, are content.
"""

import re
from collections.abc import Iterator
from typing import Any

from baton.text.calls.shared.format import CallFormat, Chat, Wanted, json_arguments_rule
from baton.text.calls.shared.reader import Reader
from baton.text.history import History, one_call_per_turn, remarks_before_calls, without
from baton.text.lark import Lark
from baton.text.reasoning import Start
from baton.text.scanner import Reading

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_BODY_ENDS = _END, _START, _CALL, _RETURN
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class _Harmony(CallFormat):
    frames_all_replies = True

    def markers(self, *, with_tools: bool) -> set[str]:
        return {_CHANNEL, _CONSTRAIN, _MESSAGE, *_BODY_ENDS}

    def adapt(self, chat: Chat, template: str) -> Chat:
        """Its template needs a description of each tool, shows one call a turn, and knows three efforts."""
        tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in chat.tools]
        effort = chat.variables.get(
            "reasoning_effort", "none" if chat.variables.get("enable_thinking") is False else ""
        )
        known = {"reasoning_effort": _EFFORTS[effort]} if str(effort) in _EFFORTS else {}
        return Chat(one_call_per_turn(_with_remarks_placed(chat.messages)), tools, chat.variables | known)

    def read_reply(self, reader: Reader, start: Start) -> Reading[None]:
        spoken: set[bool] = set()
        header = "" if start.in_content else (yield from _header(reader))
        while True:
            if name := _called(header, reader):
                reader.begin_call(name)
                yield from reader.json_arguments()
                yield from reader.text_until(*_BODY_ENDS)
            elif not (yield from reader.nearly_ahead(*_BODY_ENDS)):
                reader.in_reasoning = re.search(rf"{re.escape(_CHANNEL)}\s*analysis", header) is not None
                take = reader.reasoning if reader.in_reasoning else reader.content
                take("\n\n" if reader.in_reasoning in spoken else "")
                spoken.add(reader.in_reasoning)
                yield from reader.until(_BODY_ENDS, take)
                reader.in_reasoning = False
            if not (yield from reader.ahead(*_BODY_ENDS)):
                return
            yield from reader.skip(_END, _CALL, _RETURN)
            header = yield from _header(reader)

    def reply_rule(self, lark: Lark, start: Start, wanted: Wanted) -> str:
        text = (
            lark.text_without(*plain) if (plain := [one for one in _BODY_ENDS if not lark.has_token(one)]) else "TEXT"
        )
        if start.in_content:
            return wanted.answer or text
        is_free = not wanted.required and not wanted.answer
        channels = '("analysis" | "commentary")' if is_free else '"analysis"'
        body = lark.text_through(_END) if lark.has_token(_END) else lark.enclosed("", text, _END)
        aside = f"{lark.text(_CHANNEL)} {channels} {lark.text(_MESSAGE)} {body} {lark.text(_START + 'assistant')}"
        as_json = lark.rule(f'(" "? {lark.text(_CONSTRAIN)} "json" | " json")? {lark.text(_MESSAGE)}')
        final = f'{lark.text(_CHANNEL)} "final" {as_json} {wanted.answer or text}'
        return f"({aside})* {lark.either([*_call_rules(lark, wanted, as_json), *([] if wanted.required else [final])])}"


def recognise(template: str) -> CallFormat | None:
    return _Harmony(ends=(_CALL, _RETURN)) if _CHANNEL in template and _MESSAGE in template else None


def _call_rules(lark: Lark, wanted: Wanted, as_json: str) -> Iterator[str]:
    """The recipient stands before the channel or after it."""
    for tool in wanted.tools:
        recipient, channel = (
            lark.text(f" to=functions.{tool.name}"),
            f'{lark.text(_CHANNEL)} ("commentary" | "analysis")',
        )
        yield f"({recipient} {channel} | {channel} {recipient}) {as_json} {json_arguments_rule(lark, tool)}"


def _header(reader: Reader) -> Reading[str]:
    """Empty if there is none, or if the reply ended in it."""
    spaces = yield from reader.spaces()
    if not (yield from reader.nearly_ahead(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, "to=")):
        reader.put_back(spaces)
        return ""
    header = yield from reader.text_until(_MESSAGE)
    return header if (yield from reader.skip(_MESSAGE)) else ""


def _called(header: str, reader: Reader) -> str:
    """Empty unless the recipient is a function."""
    if not reader.tools or not (found := re.search(r"to=(functions\.)?(([^\s<]+).*)", header)):
        return ""
    namespace, rest, word = found.groups()
    unusual = [name for name in reader.tools if rest.startswith((f"{name} ", f"{name}<")) and len(name) > len(word)]
    return max([word, *unusual], key=len) if namespace or word in reader.tools else ""


def _with_remarks_placed(messages: History) -> History:
    """The template shows the text beside a call as reasoning, and drops both once an answer has followed."""
    answers = [at for at, one in enumerate(messages) if one["role"] == "assistant" and "tool_calls" not in one]
    settled = answers[-1] if answers else 0
    return remarks_before_calls(messages[:settled]) + list(map(_with_one_text, messages[settled:]))


def _with_one_text(message: dict[str, Any]) -> dict[str, Any]:
    if not (message.get("tool_calls") and message["content"] and message.get("reasoning_content")):
        return message
    text = f"{message['reasoning_content']}\n\n{message['content']}"
    return without(message, "reasoning_content") | {"content": text}
