"""Writes the grammar that a reply must follow, in llguidance's Lark dialect."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llguidance import regex_to_lark

from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.text.constraints import grammar_problem
from baton.text.conversation import Tool
from baton.text.dialect import Layout
from baton.text.schemas import schema_rule

MAX_GRAMMAR_CHARACTERS = 1 << 20
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Calling(NamedTuple):
    tools: Sequence[Tool] = ()
    required: bool = False


def write_grammar(
    params: SamplingParams, layout: Layout, calling: Calling, added_token: Callable[[str], int | None]
) -> str:
    """Empty if the reply is free. Raises if the grammar does not compile."""
    writer = _Writer(layout, added_token)
    answer = None if calling.required else writer.answer(params)
    if calling.required:
        body = writer.calls(calling.tools)
    elif answer and calling.tools:
        body = f"{answer} | {writer.calls(calling.tools)}"
    elif answer:
        body = answer
    elif any(tool.strict for tool in calling.tools):
        body = writer.text_or_calls(calling.tools)
    else:
        return ""
    grammar, param = writer.finish(body), "response_format" if answer else "tools"
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        size = f"{len(grammar)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise InvalidRequestError(f"the schemas or patterns in {param} come to {size}", param)
    if problem := grammar_problem(grammar):
        raise InvalidRequestError(f"{param} cannot be enforced: {problem}", param)
    return grammar


class _Writer:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, layout: Layout, added_token: Callable[[str], int | None]) -> None:
        self._layout, self._format = layout, layout.calls
        self._added_token = added_token
        self._rules = [r"TEXT: /(.|\n)*/"]

    def finish(self, body: str) -> str:
        body = self._rule(body)
        if markers := self._layout.reasoning:
            thought = rf"{self._text_through(markers.closer)} /\n{{1,2}}/?"
            opened = thought if self._layout.starts_in_reasoning else f"({self._marker(markers.opener)} {thought})?"
            body = f"{opened} {body}"
        return "\n".join([f"start: {body}", *self._rules])

    def answer(self, params: SamplingParams) -> str | None:
        if params.json_schema is not None:
            return self._rule(schema_rule(params.json_schema, "response_format"))
        if params.regex is not None:
            # llguidance would drop it without a word.
            if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
                raise InvalidRequestError("the regex ends in a backslash that escapes nothing", "response_format")
            return self._rule(f"/{regex_to_lark(params.regex, '')}/" if params.regex else '""')
        if params.choice is not None:
            self._rules.append(f"CHOICE: {' | '.join(map(_literal, params.choice))}")
            return "CHOICE"
        return None

    def calls(self, tools: Sequence[Tool]) -> str:
        opener, rest = self._marker(self._format.opener), self._after_opener(tools)
        gap = r'"\n"' if self._format.closer else ""
        return f"{opener} {rest} ({gap} {opener} {rest})*" if self._repeats else f"{opener} {rest}"

    def text_or_calls(self, tools: Sequence[Tool]) -> str:
        if not self._format.opener:
            return rf"{self._after_opener(tools)} | /\s*[^{{\s](.|\n)*/"
        call = f"{self._text_through(self._format.opener)} {self._after_opener(tools)}"
        return f"({call})* TEXT" if self._repeats else f"{call} | TEXT"

    @property
    def _repeats(self) -> bool:
        return self._layout.parallel_calls and bool(self._format.opener) and not self._format.listed

    def _after_opener(self, tools: Sequence[Tool]) -> str:
        call = self._rule(" | ".join(map(self._call, tools)))
        if self._format.listed:
            more = f'(", " {call})*' if self._layout.parallel_calls else ""
            return self._rule(f'/ ?\\[/ {call} {more} "]"')
        if self._format.closer:
            return self._rule(rf'"\n" {call} "\n" {self._marker(self._format.closer)}')
        return call

    def _call(self, tool: Tool) -> str:
        schema = tool.parameters or {}
        if schema.get("properties") in (None, {}) and schema.keys() <= {"type", "properties", "required", "title"}:
            schema = _NO_ARGUMENTS
        arguments = self._rule(schema_rule({**schema, "type": "object"}, "tools", best_effort=not tool.strict))
        if self._format.name_end:
            return f"{_literal(tool.name)} {self._marker(self._format.name_end)} {arguments}"
        head = f'{{"name": {_literal(tool.name)}, "{self._format.arguments_key}": '
        return f'{_literal(head)} {arguments} "}}"'

    def _marker(self, marker: str) -> str:
        if not marker:
            return ""
        token = self._added_token(marker)
        return _literal(marker) if token is None else f"<[{token}]>"

    def _text_through(self, marker: str) -> str:
        """Any text, up to and with the first such marker."""
        return self._rule(f"TEXT {self._marker(marker)}", "[lazy]" if self._added_token(marker) is None else "")

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _literal(text: str) -> str:
    # Lark takes every other control character as JSON escapes it.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
