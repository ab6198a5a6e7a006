"""`<|tool_call|>[{"name": ..., "arguments": ...}, ...]<|/tool_call|>`: Phi-4-mini."""

import json
import re

from baton.text.calls.shared.format import CallFormat, Chat
from baton.text.calls.shared.objects import ListedCalls
from baton.text.history import with_results_as, with_system_turn


class _Phi(ListedCalls):
    def adapt(self, chat: Chat, template: str) -> Chat:
        """Its template takes the tools as text on the system turn, and makes a marker of each role's name."""
        if not re.search(r"""\[['"]tools['"]\]|\.tools\b""", template):
            return super().adapt(chat, template)
        messages = with_results_as("tool_response", chat.messages)
        if chat.tools:
            system, *rest = with_system_turn(messages)
            tools = json.dumps([tool["function"] for tool in chat.tools], ensure_ascii=False)
            messages = [system | {"tools": tools}, *rest]
        return super().adapt(chat._replace(messages=messages), template)


def recognise(template: str) -> CallFormat | None:
    if "<|/tool|>" not in template:
        return None
    return _Phi(opener="<|tool_call|>", closer="<|/tool_call|>", ends=("<|end|>",))
