"""A chat, in the shape of OpenAI's. The other APIs are translated into it."""

import json
from typing import Any, Literal

from msgspec import Struct

from baton.core.errors import InvalidRequestError
from baton.core.params import check_nesting

MAX_TOOLS = 1024
_MAX_NAME_CHARACTERS = 256


def unsupported(what: str, param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{what} is not supported", param, "unsupported_parameter")


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


def join_text(content: str | list[ContentPart] | None, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported(f"content of type {part.type[:100]!r}", param)
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise InvalidRequestError(f"a {part.type} part needs text", param)
        texts.append(text)
    return "\n".join(texts)


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates expect an object. Text that is none, from a reply that was cut short, stays as it is."""
        arguments = self.arguments or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = self.arguments or {}
        check_nesting("messages", arguments)
        return {"name": self.name, "arguments": arguments}


class PastCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] | None = None
    function_call: FunctionCall | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    # Only to be refused, since a model would otherwise answer as if it had seen them.
    images: Any = None
    audio: Any = None

    def for_template(self) -> dict[str, Any]:
        if self.images or self.audio:
            raise unsupported(f"{'images' if self.images else 'audio'}, in a message,", "messages")
        if self.content is None and self.role not in ("assistant", "function"):
            raise InvalidRequestError(f"a {self.role} message needs content", "messages")
        calls = self.tool_calls or ([PastCall(self.function_call)] if self.function_call else [])
        fields = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                {"id": call.id or "", "type": "function", "function": call.function.for_template()} for call in calls
            ],
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        message = {"role": self.role.replace("function", "tool"), "content": join_text(self.content, "messages")}
        return message | {name: value for name, value in fields.items() if value}


class Tool(Struct, frozen=True):
    name: str
    parameters: dict[str, Any] | None
    strict: bool
    # As it was sent, because templates print it, keys in order.
    for_template: dict[str, Any]

    @property
    def argument_schema(self) -> dict[str, Any]:
        schema = self.parameters or {"properties": {}}
        if schema.get("properties") == {} and schema.keys() <= {"type", "properties", "required", "title"}:
            schema = {"additionalProperties": False}
        return {**schema, "type": "object"}

    @staticmethod
    def parse(given: dict[str, Any]) -> "Tool":
        check_nesting("tools", given)
        if given.get("type") not in ("function", None):
            raise unsupported(f"a tool of type {str(given['type'])[:100]!r}", "tools")
        function = given.get("function")
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise InvalidRequestError("each tool needs a function with a name", "tools")
        if not (0 < len(name) <= _MAX_NAME_CHARACTERS and name.isprintable()):
            raise InvalidRequestError(f"a tool's name has 1 to {_MAX_NAME_CHARACTERS} printable characters", "tools")
        if not isinstance(parameters := function.get("parameters"), dict | None):
            raise InvalidRequestError(f"the parameters of the tool {name!r} must be a JSON schema", "tools")
        function = {key: value for key, value in function.items() if value is not None}
        return Tool(
            name, parameters, function.get("strict") is True, given | {"type": "function", "function": function}
        )


def listed(tools: list[Tool]) -> list[dict[str, Any]]:
    """A deferred tool is described where the history loads it, so that the start of the prompt stays as it was."""
    given = [tool.for_template for tool in tools]
    return [tool for tool in given if tool.get("defer_loading") is not True] or given


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    # In OpenAI's shape.
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # If given, only these may be called.
    allowed_tools: list[str] | None = None
    parallel_calls: bool = True
    template_variables: dict[str, Any] = {}
    # "open" leaves the last message unfinished, for the model to continue.
    ending: Literal["prompt", "closed", "open"] = "prompt"

    def parsed_tools(self) -> tuple[list[Tool], list[Tool]]:
        """All of them, and those that the reply may call."""
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequestError(f"tools has {len(self.tools)} entries; the limit is {MAX_TOOLS}", "tools")
        tools = [Tool.parse(tool) for tool in self.tools]
        by_name = {tool.name: tool for tool in tools}
        if len(by_name) < len(tools):
            raise InvalidRequestError("two tools have the same name", "tools")
        names = list(by_name if self.allowed_tools is None else dict.fromkeys(self.allowed_tools))
        for name in names:
            if name not in by_name:
                raise InvalidRequestError(f"tool_choice names {name[:200]!r}, which is not in tools", "tool_choice")
        if self.tool_choice == "required" and not names:
            raise InvalidRequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
        return tools, [] if self.tool_choice == "none" else [by_name[name] for name in names]
