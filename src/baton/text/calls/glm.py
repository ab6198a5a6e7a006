"""`<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`. Before GLM 4.7, on several lines."""

from baton.text.calls.shared.format import CallFormat
from baton.text.calls.shared.tagged import TaggedCalls


def recognise(template: str) -> CallFormat | None:
    if "<arg_key>" not in template:
        return None
    newline = "" if "</arg_key><arg_value>" in template else "\n"
    return TaggedCalls(
        lead=newline,
        opener="<tool_call>",
        key_opener="<arg_key>",
        key_closer="</arg_key>",
        value_opener="<arg_value>",
        value_closer="</arg_value>",
        closer="</tool_call>",
        spacing=newline,
        gap=newline,
        # It ends its turn by beginning the next.
        ends=("<|observation|>", "<|user|>"),
    )
