"""The turns and content blocks of a Messages request, translated into messages."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from baton.api.anthropic.tools import ClientTool, Toolbox
from baton.core.errors import InvalidRequestError
from baton.text.conversation import ContentPart, FunctionCall, Message, PastCall, join_text, unsupported

# Claude Code begins its system prompt with this line. It is meant for no model, and may differ in each request.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class Source(Struct):
    type: str
    data: str | None = None
    content: str | list[ContentPart] | None = None


class Citations(Struct):
    enabled: bool | None = None


class Passage(ContentPart):
    """What a turn and a tool's result may both hold."""

    # An object stands only in blocks that are refused, which is then done by their name.
    content: str | list[ContentPart] | dict[str, Any] | None = None
    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    citations: Citations | list[Any] | None = None
    tool_name: str | None = None

    def as_text(self, toolbox: Toolbox) -> str:
        if self.type == "tool_reference":
            return toolbox.load(self.tool_name or "")
        if self.type not in ("document", "search_result"):
            return join_text([self], "messages")
        if isinstance(self.citations, Citations) and self.citations.enabled:
            raise unsupported(f"a {self.type} with citations", "messages")
        return "\n".join(filter(None, [self.title, *self._lines()]))

    def _lines(self) -> tuple[str | None, str | None]:
        source = self.source
        if self.type == "search_result" and isinstance(source, str) and isinstance(self.content, list):
            return source, join_text(self.content, "messages")
        if self.type == "document" and isinstance(source, Source) and source.type in ("text", "content"):
            return self.context, source.data or join_text(source.content, "messages")
        raise unsupported(f"a {self.type} that is not plain text", "messages")


class ChangedTool(Struct):
    type: str
    name: str | None = None
    definition: ClientTool | None = None


class ContentBlock(Passage):
    content: str | list[Passage] | dict[str, Any] | None = None  # type: ignore[assignment]
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: str | None = None
    tool: ChangedTool | None = None

    def as_text(self, toolbox: Toolbox) -> str:
        if self.type not in ("tool_addition", "tool_removal") or not self.tool:
            return super().as_text(toolbox)
        if self.tool.type == "tool_reference":
            return (toolbox.load if self.type == "tool_addition" else toolbox.remove)(self.tool.name or "")
        if self.type == "tool_addition" and self.tool.definition:
            return toolbox.add(self.tool.definition)
        raise unsupported(f"a {self.type} of type {self.tool.type[:100]!r}", "messages")

    def result(self, toolbox: Toolbox) -> Message:
        if isinstance(content := self.content or "", dict):
            raise InvalidRequestError("the content of a tool_result is a string or a list of blocks", "messages")
        if self.status == "running":
            raise unsupported("a tool_result with the status 'running'", "messages")
        text = content if isinstance(content, str) else "\n".join(part.as_text(toolbox) for part in content)
        failed = self.is_error or self.status == "failed"
        return Message("tool", f"Error: {text}" if failed else text, tool_call_id=self.tool_use_id)


class TurnConfig(Struct):
    effort: str | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None
    # For system turns.
    output_config: TurnConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = None

    def messages(self, toolbox: Toolbox) -> Iterator[Message]:
        """Each tool result is a message of its own, before the text that came with it."""
        if self.role == "system" and self.output_config and not self.content:
            return
        if self.content is None:
            raise InvalidRequestError(f"a turn of the role {self.role} needs content", "messages")
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        texts: list[ContentPart] = []
        calls, thoughts, has_results = [], [], False
        for block in self.content:
            if block.type == "tool_result":
                has_results = True
                yield block.result(toolbox)
            elif block.type == "tool_use":
                if not block.name:
                    raise InvalidRequestError("a tool_use block needs a name", "messages")
                calls.append(PastCall(FunctionCall(block.name, block.input), block.id))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking or "")
            else:
                texts.append(ContentPart("text", block.as_text(toolbox)))
        if texts or calls or not has_results:
            yield Message(self.role, texts, tool_calls=calls, reasoning="".join(thoughts))


def history(system: str | list[ContentPart] | None, turns: Sequence[Turn], toolbox: Toolbox) -> list[Message]:
    last_user_turn = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages = [
        message
        for index, turn in enumerate(turns)
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user_turn)
        for message in turn.messages(toolbox)
    ]
    text = _BILLING_LINE.sub("", join_text(system, "system"))
    return [Message("system", text), *messages] if messages and text else messages
