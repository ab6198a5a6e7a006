"""Finds out by trial what a chat template does with tools, and fits a conversation to that."""

import logging
import re
from functools import cached_property
from typing import Any, NamedTuple

from baton.core.errors import InvalidRequestError
from baton.text.calls.known import call_format
from baton.text.calls.prompted import PROMPTED
from baton.text.calls.shared.format import CallFormat, Chat
from baton.text.history import History, later_system_in_place
from baton.text.tokenizer import Tokenizer

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _SCHEMA}}
    for name in ("listed_tool", "called_tool")
]
_CALL = {"id": "call12345", "type": "function", "function": {"name": "called_tool", "arguments": {"key": "past_value"}}}
_SYSTEM, _USER = {"role": "system", "content": "Help."}, {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": "past_answer"}
_ROUND: History = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "past_result", "tool_call_id": _CALL["id"]},
]
_PLAIN_CALL = re.compile(r'\{\s*"name":\s*"called_tool",\s*"(arguments|parameters)":\s*\{\s*"key"')
# The switches of those templates that can keep past reasoning once the user has spoken again.
_KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False, "truncate_history_thinking": False}


class _Shown(NamedTuple):
    tools: bool
    calls: bool
    results: bool
    # Its calls are in a format that Baton reads.
    readably: bool


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._calls = call_format(source)
        self._switches = {name: value for name, value in _KEEP_REASONING.items() if name in source}

    def fit(self, chat: Chat, *, may_call: bool) -> tuple[CallFormat, Chat]:
        """The format in which the model is to call, and what the template is to be given."""
        if chat.tools:
            chat = self._with_stable_history(chat)
        if self._would_leave_out(chat) and not self._calls.frames_all_replies:
            # A model that is told of tools that it may not call writes calls as its answer.
            return PROMPTED, PROMPTED.adapt(chat if may_call else chat._replace(tools=[]), self.source)
        return self._calls, self._calls.adapt(chat, self.source)

    @cached_property
    def drops_past_reasoning(self) -> bool:
        """Whether it shows the reasoning of a tool loop only until the user speaks again, whatever its switches."""
        question, call, result = _ROUND
        loop = [question, call | {"reasoning_content": "past_thought"}, result]
        during, after = (
            "past_thought" in self._trial(messages, _TOOLS) for messages in (loop, [*loop, _ANSWER, _USER])
        )
        return during and not after

    def _with_stable_history(self, chat: Chat) -> Chat:
        """An agent's prompt should begin with the one before it, or its history is computed again."""
        messages = chat.messages if self._keeps_later_system_turns else later_system_in_place(chat.messages)
        return Chat(messages, chat.tools, self._switches | chat.variables)

    def _would_leave_out(self, chat: Chat) -> bool:
        if chat.tools:
            return not all(self._shown)
        has_calls = any("tool_calls" in message for message in chat.messages)
        has_results = any(message["role"] == "tool" for message in chat.messages)
        return (has_calls and not self._shown.calls) or (has_results and not self._shown.results)

    @cached_property
    def _shown(self) -> _Shown:
        if not self._trial([_USER], []):
            # It needs something that only a request can give, such as a variable.
            return _Shown(True, True, True, True)
        texts = [self._trial(messages, _TOOLS) for messages in (_ROUND, [_SYSTEM, *_ROUND])]
        tools, calls, results = (
            all(sign in text for text in texts) for sign in ("listed_tool", "past_value", "past_result")
        )
        is_marked = self._calls.frames_all_replies or bool(self._calls.opener)
        shown = _Shown(tools, calls, results, is_marked or _PLAIN_CALL.search(texts[0]) is not None)
        if not all(shown):
            logging.getLogger("baton").info(
                "the chat template has no tool-call format that Baton can use, so tools go into it as text"
            )
        return shown

    @cached_property
    def _keeps_later_system_turns(self) -> bool:
        """Others refuse them, drop them, or move them to the start."""

        def keeps(role: str) -> bool:
            later = ({"role": one, "content": "later_text"} for one in (role, "user"))
            text, as_user = (self._trial([_SYSTEM, _USER, _ANSWER, turn], []) for turn in later)
            return text != as_user and "later_text" in text.partition("past_answer")[2]

        return keeps("system") and keeps("developer")

    def _trial(self, messages: History, tools: list[dict[str, Any]]) -> str:
        """Empty if it is refused."""
        chat = self._calls.adapt(Chat(messages, tools, self._switches), self.source)
        try:
            return self._tokenizer.render(
                self.source, chat.messages, chat.variables, tools=chat.tools or None, add_generation_prompt=True
            )
        except InvalidRequestError:
            return ""
