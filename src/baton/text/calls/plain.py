"""A reply that is `{"name": ..., "arguments": ...}` and nothing else. Llama 3 has "parameters" for "arguments"."""

from baton.text.calls.shared.format import CallFormat, Wanted
from baton.text.calls.shared.objects import ObjectCalls
from baton.text.lark import Lark, literal


class _Plain(ObjectCalls):
    def text_or_calls_rule(self, lark: Lark, wanted: Wanted) -> str:
        names = " | ".join(literal(literal(tool.name)) for tool in wanted.tools)
        key = rf'/"(arguments|parameters)"|"type"\s*:\s*"function"/ | /"name"\s*:\s*/ ({names})'
        no_call = lark.terminal(rf"TEXT & ~(/\s*\{{\s*/ ({key}) TEXT)")
        return f"{self.run_rule(lark, wanted)} | {no_call}"


# Any model can be held to this one by a grammar.
PLAIN_JSON = _Plain()


def recognise(template: str) -> CallFormat | None:
    return _Plain(arguments_key="parameters") if '"parameters":' in template else None
