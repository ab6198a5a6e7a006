"""`<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3."""

from baton.text.calls.shared.format import CallFormat, Chat
from baton.text.calls.shared.objects import ObjectCalls


class _Hermes(ObjectCalls):
    def adapt(self, chat: Chat, template: str) -> Chat:
        # SmolLM3's name for tools that are to be called in this way.
        named = {"xml_tools": chat.tools} if chat.tools and "xml_tools" in template else {}
        return super().adapt(chat._replace(variables=named | chat.variables), template)


def recognise(template: str) -> CallFormat | None:
    if "<tool_call>" not in template:
        return None
    return _Hermes(opener="<tool_call>", before="\n", after="\n", closer="</tool_call>", gap="\n")
