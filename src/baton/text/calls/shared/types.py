"""Gives an argument that a model wrote as bare text the type that its tool's schema asks for."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, NoReturn

from baton.text.calls.shared.shapes import TYPES, Shape, TooInvolvedError, shapes, type_of
from baton.text.keywords import Schema

# Templates print these as Python does, so models do too.
WORDS = {"null": ("null", "None"), "true": ("true", "True"), "false": ("false", "False")}
_AS_JSON = {spelling: word for word, spellings in WORDS.items() for spelling in spellings}
# What the text of each type can begin with.
BEGINNINGS = {
    "array": ("[",),
    "object": ("{",),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "boolean": WORDS["true"] + WORDS["false"],
    "null": WORDS["null"],
}
JSON_SPACES = " \t\r\n"


class ValueType(NamedTuple):
    types: frozenset[str] = TYPES
    # The strings that the schema lists. They stay strings, whatever they look like.
    strings: frozenset[str] = frozenset()

    @property
    def other_beginnings(self) -> tuple[str, ...]:
        """Text that begins in any other way is a string."""
        kinds = self.types - {"string"} if "string" in self.types else BEGINNINGS
        return tuple(beginning for kind in sorted(kinds) for beginning in BEGINNINGS[kind])

    def as_json(self, text: str) -> str | None:
        """None if the text is best taken as a string."""
        if text in self.strings:
            return None
        written = _AS_JSON.get(text.strip(JSON_SPACES), text.strip(JSON_SPACES))
        try:
            value = json.loads(written, parse_constant=_refuse)
        except (ValueError, RecursionError):
            return None
        kind = type_of(value)
        if kind == "string" or (kind not in self.types and "string" in self.types):
            return None
        return str(int(value)) if kind == "integer" and "number" not in self.types else written


@dataclass
class ArgumentTypes:
    """Worked out only for the arguments that are written."""

    schema: Schema
    _known: dict[str | None, ValueType] = field(default_factory=dict, compare=False)

    def of(self, name: str | None) -> ValueType:
        listing = [shape for shape in self._shapes if name in shape.properties]
        if (key := name if listing else None) not in self._known:
            self._known[key] = self._work_out(key, listing or self._shapes)
        return self._known[key]

    @cached_property
    def _shapes(self) -> list[Shape]:
        try:
            return shapes([self.schema], self.schema)
        except TooInvolvedError:
            return []

    def _work_out(self, name: str | None, owners: list[Shape]) -> ValueType:
        try:
            found = shapes([{"anyOf": [{"allOf": owner.of_property(name)} for owner in owners]}], self.schema)
        except TooInvolvedError:
            found = []
        strings = (value for shape in found for value in shape.constants or () if isinstance(value, str))
        return ValueType(frozenset().union(*(shape.types for shape in found)) or TYPES, frozenset(strings))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
