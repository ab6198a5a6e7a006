"""`<TOOLCALL>[{"name": ..., "arguments": ...}, ...]</TOOLCALL>`: Nemotron Nano 2. Nemotron 3 writes Qwen's XML."""

from baton.text.calls.shared.format import CallFormat, Chat
from baton.text.calls.shared.objects import ListedCalls
from baton.text.history import with_system_turn


class _Nemotron(ListedCalls):
    def adapt(self, chat: Chat, template: str) -> Chat:
        """Its template takes the switch for reasoning from the text, and then removes it."""
        if chat.variables.get("enable_thinking") is False and "/no_think" in template:
            system, *rest = with_system_turn(chat.messages)
            chat = chat._replace(messages=[system | {"content": f"{system['content']} /no_think"}, *rest])
        return super().adapt(chat, template)


def recognise(template: str) -> CallFormat | None:
    return _Nemotron(opener="<TOOLCALL>", closer="</TOOLCALL>") if "<TOOLCALL>" in template else None
