"""`<|tool_call|>[{"name": ..., "arguments": ...}, ...]`: Granite 3."""

from baton.text.calls.shared.format import CallFormat, Chat
from baton.text.calls.shared.objects import ListedCalls
from baton.text.history import with_results_as


class _Granite(ListedCalls):
    def adapt(self, chat: Chat, template: str) -> Chat:
        """Its templates print a role as they get it, or know results only by this one."""
        if "<|start_of_role|>" in template and "tool_calls" not in template:
            chat = chat._replace(messages=with_results_as("tool_response", chat.messages))
        return super().adapt(chat, template)


def recognise(template: str) -> CallFormat | None:
    # Granite 3.1 is told to write the one, and writes the other.
    return _Granite(opener="<|tool_call|>", stray_opener="<tool_call>") if "<|tool_call|>" in template else None
