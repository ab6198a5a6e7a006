"""The tools of a Responses request. A model knows only functions, so each kind of tool is shown as one."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from baton.api.responses.lark import as_regex
from baton.api.writer import Json
from baton.core.errors import InvalidRequestError
from baton.core.params import check_nesting
from baton.text.abandoning import stop_if_abandoned
from baton.text.conversation import MAX_TOOLS, unsupported

SEARCH = "tool_search"
# OpenAI's servers would run these. Agents offer them unasked, and work without them.
_HOSTED = re.compile(
    r"(web_search|file_search|code_interpreter|image_generation|programmatic_tool_calling)\w*|mcp|clock"
)
_MAX_NAMESPACE_CHARACTERS = 128
# Also if the string is cut short, or the model has misnamed its key.
_FIRST_STRING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"((?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*+)')


def is_hosted(tool: Json) -> bool:
    kind = str(tool.get("type"))
    return tool.get("execution") != "client" if kind == SEARCH else bool(_HOSTED.fullmatch(kind))


def function_name(namespace: str | None, name: str) -> str:
    """`functions` is the namespace of tools that have none."""
    return name if not namespace or namespace == "functions" else f"{namespace.rstrip('_')}__{name}"


def free_text(arguments: str) -> str:
    """A free-form tool's input, from the arguments of the function that stands for it."""
    match = _FIRST_STRING.match(arguments)
    # Half of a surrogate pair may be left at a cut.
    return json.loads(f'"{match[1]}"', strict=False).encode(errors="ignore").decode() if match else ""


class Tool(NamedTuple):
    kind: str
    name: str
    namespace: str | None
    given: Json
    # The namespace's description, which only its first tool carries.
    preface: str | None = None

    @property
    def function_name(self) -> str:
        return function_name(self.namespace, self.name)

    def function(self) -> Json:
        stop_if_abandoned()
        check_nesting("tools", self.given)
        skipped = "type", "defer_loading", "execution", "format"
        function = {key: value for key, value in self.given.items() if key not in skipped and value is not None}
        function["name"] = self.function_name
        if self.preface:
            function["description"] = f"{self.preface}\n\n{function.get('description', '')}".rstrip()
        return function | _as_one_string(self.given.get("format")) if self.kind == "custom" else function


class Toolbox:
    """A tool that a search finds is defined in the search's result, so that the prompt before it stays cached."""

    def __init__(self, offered: list[Json], found: Iterable[Json]) -> None:
        self.tools: dict[str, Tool] = {}
        for tool in flattened(offered):
            if self.tools.setdefault(tool.function_name, tool) is not tool:
                raise InvalidRequestError(f"two tools have the same name, {tool.function_name[:200]!r}", "tools")
        # Where the client does not search, deferred tools could never be found.
        if any(tool.kind == SEARCH for tool in self.tools.values()):
            self.tools = {name: tool for name, tool in self.tools.items() if not tool.given.get("defer_loading")}
        self._listed = set(self.tools)
        self.tools |= {tool.function_name: tool for tool in flattened(found) if tool.function_name not in self._listed}

    def for_chat(self) -> list[Json]:
        return [
            {"type": "function", "function": tool.function()}
            | ({} if name in self._listed else {"defer_loading": True})
            for name, tool in self.tools.items()
        ]


def flattened(given: Iterable[Json]) -> Iterator[Tool]:
    for count, tool in enumerate(tool for one in given if not is_hosted(one) for tool in _members(one)):
        if count == MAX_TOOLS:
            raise InvalidRequestError(f"there are more tools than the limit of {MAX_TOOLS}", "tools")
        yield tool


def _members(given: Json) -> Iterator[Tool]:
    if given.get("type") != "namespace":
        yield _tool(given, None, None)
        return
    name, members, description = given.get("name"), given.get("tools"), given.get("description")
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAMESPACE_CHARACTERS and isinstance(members, list)):
        problem = f"a namespace needs a name of 1 to {_MAX_NAMESPACE_CHARACTERS} characters, and a list of tools"
        raise InvalidRequestError(problem, "tools")
    for index, member in enumerate(members):
        yield _tool(member, name, description if isinstance(description, str) and not index else None)


def _tool(given: Any, namespace: str | None, preface: str | None) -> Tool:
    if not isinstance(given, dict):
        raise InvalidRequestError("each tool of a namespace must be an object", "tools")
    if (kind := given.get("type") or "function") not in ("function", "custom", SEARCH):
        raise unsupported(f"a tool of type {str(kind)[:100]!r}", "tools")
    if not isinstance(name := SEARCH if kind == SEARCH else given.get("name"), str):
        raise InvalidRequestError("each tool needs a name", "tools")
    return Tool(kind, name, namespace, given, preface)


def _as_one_string(form: Any) -> Json:
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    regex: str | None = None
    match form:
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(definition)}:
            regex = definition
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            text["description"] += f" It follows this Lark grammar:\n{grammar}"
            regex = as_regex(grammar)
        case _:
            problem = "a custom tool's format is text, or a grammar with a definition in the syntax lark or regex"
            raise InvalidRequestError(problem, "tools")
    if regex is not None:
        text["pattern"] = f"^(?:{regex})$"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return {"parameters": schema} | ({} if regex is None else {"strict": True})
