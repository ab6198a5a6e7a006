"""Writes the grammar that a reply must follow, in llguidance's Lark dialect."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from msgspec.structs import replace

from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.text.calls.shared.format import Wanted
from baton.text.constraints import Compiler
from baton.text.conversation import Tool
from baton.text.lark import Lark, literal
from baton.text.message import Layout
from baton.text.sandbox import MAX_CPU_S, MAX_MEMORY_BYTES, TooCostlyError
from baton.text.schemas import UnenforceableError, check_grammar_size, checked_schema, schema_rule, structure_only

_ONE_OF_ADVICE = "oneOf needs branches that differ in type, or in a property with a const; otherwise use anyOf"


class Calling(NamedTuple):
    tools: Sequence[Tool] = ()
    required: bool = False


class _Answer(NamedTuple):
    """What a reply that is no call must match. At most one is given."""

    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None


def needs_grammar(params: SamplingParams, calling: Calling) -> bool:
    return _has_answer(params, calling) or calling.required or any(tool.strict for tool in calling.tools)


def write_grammar(
    params: SamplingParams,
    layout: Layout,
    calling: Calling,
    added_token: Callable[[str], int | None],
    compiler: Compiler,
) -> str:
    """Empty if the reply is free. Raises unless it compiles within the limits, so a worker gets no other."""
    if not needs_grammar(params, calling):
        return ""
    answer, param = _Answer(), "tools"
    if _has_answer(params, calling):
        param = "response_format"
        if params.json_schema is not None and layout.start.in_content:
            raise InvalidRequestError("a JSON schema cannot be enforced on a reply that the prompt has begun", param)
        schema = None if params.json_schema is None else checked_schema(params.json_schema, param)
        answer = _Answer(schema, params.regex, None if params.choice is None else list(params.choice))
    tools = [
        Tool(tool.name, tool.parameters and checked_schema(tool.parameters, "tools"), tool.strict, {})
        for tool in calling.tools
    ]
    marker_tokens = {marker: added_token(marker) for marker in sorted(layout.markers)}
    # Without what changes from turn to turn, so that the grammar is remembered.
    layout = Layout(layout.start, layout.calls, parallel_calls=layout.parallel_calls)
    try:
        return compiler.sandbox.run(_compiled, answer, layout, Calling(tools, calling.required), marker_tokens, param)
    except TooCostlyError:
        limit = f"the limit of {MAX_CPU_S} s of CPU time and {MAX_MEMORY_BYTES >> 20} MiB"
        raise InvalidRequestError(f"{param} cannot be enforced: compiling it passed {limit}", param) from None


def _has_answer(params: SamplingParams, calling: Calling) -> bool:
    return not calling.required and (params.json_schema, params.regex, params.choice) != (None, None, None)


def _compiled(
    compiler: Compiler,
    answer: _Answer,
    layout: Layout,
    calling: Calling,
    marker_tokens: dict[str, int | None],
    param: str,
) -> str:
    def compiled(layout: Layout, answer: _Answer, calling: Calling) -> str:
        lark = Lark(marker_tokens)
        is_json = answer.json_schema is not None
        wanted = Wanted(calling.tools, calling.required, layout.parallel_calls, _answer_rule(lark, answer), is_json)
        grammar = lark.grammar(layout.calls.reply_rule(lark, layout.start, wanted))
        check_grammar_size(len(grammar), param)
        if problem := compiler.problem(grammar):
            # llguidance advises an option of its own, which no request can set.
            problem = re.sub("oneOf constraints are not supported.*", _ONE_OF_ADVICE, problem)
            raise UnenforceableError(f"{param} cannot be enforced: {problem}", param)
        return grammar

    def with_tools(answer: _Answer, calling: Calling) -> str:
        # Baton writes some notations itself, and leaves it to llguidance to find fault with a schema.
        if calling.tools and not layout.calls.arguments_are_json:
            compiled(Layout(), _Answer(), Calling(calling.tools, required=True))
        return compiled(layout, answer, calling)

    def enforceable(tool: Tool) -> Tool:
        """A tool that is not strict was promised no enforcement, so it keeps as much of its schema as compiles."""
        if tool.strict or not tool.parameters:
            return tool
        for parameters in (tool.parameters, structure_only(tool.parameters)):
            with contextlib.suppress(UnenforceableError):
                with_tools(_Answer(), Calling([loosened := replace(tool, parameters=parameters)], required=True))
                return loosened
        return replace(tool, parameters={"type": "object"})

    try:
        return with_tools(answer, calling)
    except UnenforceableError:
        if (tools := list(map(enforceable, calling.tools))) == list(calling.tools):
            raise
    return with_tools(answer, Calling(tools, calling.required))


def _answer_rule(lark: Lark, wanted: _Answer) -> str | None:
    if wanted.json_schema is not None:
        return lark.rule(schema_rule(wanted.json_schema, "response_format"))
    if wanted.regex is not None:
        # llguidance would drop it without a word.
        if (len(wanted.regex) - len(wanted.regex.rstrip("\\"))) % 2:
            raise InvalidRequestError("the regex ends in a backslash that escapes nothing", "response_format")
        return lark.rule(f"/{regex_to_lark(wanted.regex, '')}/" if wanted.regex else '""')
    return None if wanted.choice is None else lark.terminal(" | ".join(map(literal, wanted.choice)))
