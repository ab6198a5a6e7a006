"""The input items of a Responses request, translated into messages."""

import json
from collections import defaultdict
from typing import Any, Literal

from msgspec import Struct

from baton.api.responses.tools import SEARCH, flattened, function_name
from baton.core.errors import InvalidRequestError
from baton.text.conversation import ContentPart, FunctionCall, Message, PastCall, join_text, unsupported


class InputItem(Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    # Other shapes stand only in items that are refused, which is then done by their name.
    output: str | list[ContentPart] | dict[str, Any] | None = None
    tools: list[dict[str, Any]] | dict[str, Any] | None = None

    def tools_if(self, item_type: str) -> list[dict[str, Any]]:
        return self.tools if self.type == item_type and isinstance(self.tools, list) else []

    def past_call(self) -> PastCall:
        if not (name := SEARCH if self.type == "tool_search_call" else self.name):
            raise InvalidRequestError(f"a {self.type} needs a name", "input")
        arguments = {"input": self.input or ""} if self.type == "custom_tool_call" else self.arguments
        return PastCall(FunctionCall(function_name(self.namespace, name), arguments), self.call_id)

    def result(self) -> str:
        if self.type == "tool_search_output":
            found = [json.dumps(tool.function(), ensure_ascii=False) for tool in flattened(self.tools_if(self.type))]
            return "\n".join(f"You can now call this tool: {function}" for function in found) or "No tool was found."
        if isinstance(self.output, dict):
            raise InvalidRequestError(f"the output of a {self.type} is a string or a list of parts", "input")
        return join_text(self.output, "input")


def history(items: list[InputItem]) -> list[Message]:
    """One turn of the assistant's is several items here: its reasoning, its text and each call."""
    messages: list[Message] = []
    thoughts: defaultdict[int, list[str]] = defaultdict(list)

    def assistant_turn(*, may_have_text: bool) -> Message:
        # Nothing may come between calls and their results.
        last = messages[-1] if messages else None
        if not (last and last.role == "assistant" and (may_have_text or last.tool_calls or not last.content)):
            messages.append(Message("assistant", [], tool_calls=[]))
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            thought = item.content if isinstance(item.content, list) and item.content else item.summary or []
            assistant_turn(may_have_text=False)
            thoughts[len(messages) - 1].append("".join(part.text or "" for part in thought))
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            calls = assistant_turn(may_have_text=True).tool_calls
            assert calls is not None
            calls.append(item.past_call())
        elif item.type in ("function_call_output", "custom_tool_call_output", "tool_search_output"):
            messages.append(Message("tool", item.result(), tool_call_id=item.call_id))
        elif item.type == "additional_tools":
            continue
        elif item.type not in (None, "message"):
            raise unsupported(f"an input item of type {str(item.type)[:100]!r}", "input")
        elif item.role is None or item.content is None:
            raise InvalidRequestError("a message needs a role and content", "input")
        elif item.role != "assistant":
            messages.append(Message(item.role, join_text(item.content, "input")))
        else:
            texts = assistant_turn(may_have_text=False).content
            assert isinstance(texts, list)
            texts += [ContentPart("text", text)] if (text := join_text(item.content, "input")) else []
    for index, pieces in thoughts.items():
        messages[index].reasoning = "\n".join(filter(None, pieces))
    return messages
