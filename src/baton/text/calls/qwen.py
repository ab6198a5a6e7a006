"""`<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`, with a line for each tag.

Qwen3-Coder, Qwen3.5 and Nemotron 3 write it.
"""

from baton.text.calls.shared.format import CallFormat, Wanted
from baton.text.calls.shared.reader import Reader
from baton.text.calls.shared.tagged import TaggedCalls
from baton.text.lark import Lark
from baton.text.scanner import Reading


class _Qwen(TaggedCalls):
    """Qwen3-Coder often leaves out the opener, and begins with the function's tag."""

    def read_opening(self, reader: Reader) -> Reading[None]:
        yield from reader.skip(self.opener)

    def stray_run_rule(self, lark: Lark, wanted: Wanted) -> str:
        call = lark.either(self.named_rule(lark, tool) for tool in wanted.tools)
        return f"{call} ({lark.text(self.after + self.closer)})?"


def recognise(template: str) -> CallFormat | None:
    if "<tool_call>" not in template or "<function=" not in template:
        return None
    return _Qwen(
        opener="<tool_call>",
        stray_opener="<function=",
        before="\n",
        call_opener="<function=",
        name_closer=">",
        key_opener="<parameter=",
        key_closer=">",
        padding="\n",
        value_closer="</parameter>",
        call_closer="</function>",
        after="\n",
        closer="</tool_call>",
        gap="\n",
        margin="\n",
    )
