"""`<minimax:tool_call><invoke name="name"><parameter name="key">value</parameter></invoke>...</minimax:tool_call>`."""

from baton.text.calls.shared.format import CallFormat
from baton.text.calls.shared.tagged import TaggedCalls


def recognise(template: str) -> CallFormat | None:
    if "<minimax:tool_call>" not in template:
        return None
    return TaggedCalls(
        opener="<minimax:tool_call>",
        before="\n",
        call_opener='<invoke name="',
        name_closer='">',
        key_opener='<parameter name="',
        key_closer='">',
        value_closer="</parameter>",
        call_closer="</invoke>",
        between="\n",
        after="\n",
        closer="</minimax:tool_call>",
        margin="\n",
    )
