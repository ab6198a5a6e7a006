"""The tools of a Messages request, which its turns may load, add and remove."""

import json
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from baton.api.writer import Json
from baton.core.errors import InvalidRequestError
from baton.core.params import check_nesting
from baton.text.conversation import unsupported

# Anthropic's own search among deferred tools. Listing them all does as much.
_HOSTED_SEARCH = "tool_search_tool_"


class ClientTool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def checked_name(self) -> str:
        if self.type not in (None, "custom"):
            raise unsupported(f"a tool of type {str(self.type)[:100]!r}", "tools")
        if not self.name:
            raise InvalidRequestError("each tool needs a name", "tools")
        return self.name

    def function(self) -> Json:
        check_nesting("tools", [self.input_schema, self.input_examples])
        examples = [f"Example input: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples or []]
        description = "\n".join([self.description or "", *examples]).lstrip() if examples else self.description
        fields = {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}
        return {name: value for name, value in fields.items() if value is not None}


class Toolbox:
    """A tool that a turn loads is defined in that turn, so that the prompt before it stays cached."""

    def __init__(self, tools: Iterable[ClientTool]) -> None:
        self._tools: dict[str, ClientTool] = {}
        lists_all = False
        for tool in tools:
            if (tool.type or "").startswith(_HOSTED_SEARCH):
                lists_all = True
            elif self._tools.setdefault(tool.checked_name(), tool) is not tool:
                raise InvalidRequestError("two tools have the same name", "tools")
        self._listed = {name: tool for name, tool in self._tools.items() if lists_all or not tool.defer_loading}
        self._defined, self._callable = set(self._listed), set(self._listed)

    def load(self, name: str) -> str:
        """Returns what the model is told."""
        if name not in self._tools:
            return f"The tool {name} is not available."
        self._callable.add(name)
        if name in self._defined:
            return f"You can call the tool {name}."
        self._defined.add(name)
        return f"You can now call this tool: {json.dumps(self._tools[name].function(), ensure_ascii=False)}"

    def add(self, tool: ClientTool) -> str:
        self._tools[name := tool.checked_name()] = tool
        self._defined.discard(name)
        return self.load(name)

    def remove(self, name: str) -> str:
        self._callable.discard(name)
        return f"You can no longer call the tool {name}."

    def require(self, name: str) -> None:
        """For the tool that `tool_choice` names."""
        if name in self._tools and name not in self._defined:
            self._listed[name] = self._tools[name]

    def callable_names(self) -> list[str]:
        return [name for name in self._tools if name in self._callable]

    def for_chat(self) -> list[Json]:
        return [
            {"type": "function", "function": self._listed[name].function()}
            if name in self._listed
            else {"type": "function", "function": tool.function(), "defer_loading": True}
            for name, tool in self._tools.items()
            if name in self._listed or name in self._defined
        ]
