"""DeepSeek's section of calls. V3.1 writes a name, a separator and JSON, and V3 and R1 put the JSON in a fence."""

import json
import re
from typing import Any

from baton.text.calls.shared.format import CallFormat, Chat
from baton.text.calls.shared.sections import SectionCalls
from baton.text.history import as_text, with_instructions


def _marker(words: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}{'▁'.join(words.split())}\N{FULLWIDTH VERTICAL LINE}>"


class _DeepSeek(SectionCalls):
    def adapt(self, chat: Chat, template: str) -> Chat:
        """Its templates name the switch for reasoning otherwise, and leave it to the system turn to list the tools."""
        switch = {"thinking": chat.variables["enable_thinking"]} if "enable_thinking" in chat.variables else {}
        messages = chat.messages
        if chat.tools and not re.search(r"\btools\b", template):
            messages = with_instructions(messages, self._listing(chat))
        chat = Chat(messages, chat.tools, switch | chat.variables)
        # Before V3.1 they leave out calls, or the markers around them.
        return self.with_calls_in_text(chat, self._spell_call) if "```json" in template else chat

    def _spell_call(self, function: dict[str, Any]) -> str:
        arguments = as_text(function["arguments"])
        return f"{self.call_opener}{function['name']}{self.arguments_opener}{arguments}{self.call_closer}"

    def _listing(self, chat: Chat) -> str:
        entries = [
            f"### {function['name']}\nDescription: {function.get('description', '')}\n\n"
            f"Parameters: {json.dumps(function.get('parameters', {}), ensure_ascii=False)}"
            for function in (tool["function"] for tool in chat.tools)
        ]
        call = self._spell_call({"name": "NAME", "arguments": "ARGUMENTS"})
        usage = (
            f"To call a tool, write exactly this:\n{self.opener}{call}{self.closer}\n\nNAME is one of the names above, "
            "and ARGUMENTS is a JSON object that fits its parameters. Further calls go before the last marker."
        )
        return "\n\n".join(["## Tools\nThese tools can be called:", *entries, usage])


def recognise(template: str) -> CallFormat | None:
    if _marker("tool calls begin") not in template:
        return None
    begin, separator, end = map(_marker, ("tool call begin", "tool sep", "tool call end"))
    fenced = "```json" in template
    return _DeepSeek(
        opener=_marker("tool calls begin"),
        call_opener=f"{begin}function{separator}" if fenced else begin,
        arguments_opener="\n```json\n" if fenced else separator,
        call_closer=f"\n```{end}" if fenced else end,
        between="\n" if fenced else "",
        closer=_marker("tool calls end"),
    )
