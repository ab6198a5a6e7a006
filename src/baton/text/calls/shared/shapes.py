"""Takes a JSON schema apart into plain alternatives, with no reference or combination left at their top."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from baton.text.keywords import Schema, listed, mapping, pointed_at

_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
# Those that restrict the values of each type.
KEYWORDS = {
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "boolean": (),
    "integer": _BOUNDS,
    "null": (),
    "number": _BOUNDS,
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    "string": ("minLength", "maxLength", "pattern", "format"),
}
TYPES = frozenset(KEYWORDS)
# Alternatives multiply, and a reply is read on the thread that serves all streams.
MAX_STEPS = 10_000
_TYPE_OF = {list: "array", bool: "boolean", int: "integer", float: "number", dict: "object", str: "string"}


class TooInvolvedError(Exception):
    """A value's schema has more combinations than are followed."""


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF.get(type(value), "null")


class Shape:
    """A value that matches all of these nodes by their own keywords."""

    def __init__(self, nodes: Sequence[Schema]) -> None:
        self.nodes = nodes

    def every(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def bounds(self, lower: str, upper: str) -> tuple[int, int | None]:
        """The tightest of a pair of keywords that count something."""
        lows, highs = ([int(one) for one in self.every(name) if type(one) in (int, float)] for name in (lower, upper))
        return max([0, *lows]), min(highs, default=None)

    @cached_property
    def constants(self) -> list[Any] | None:
        """None if the value is not held to a list."""
        lists = [[value] for value in self.every("const")] + [one for one in self.every("enum") if type(one) is list]
        if not lists:
            return None
        others = [{(type_of(value), repr(value)) for value in one} for one in lists[1:]]
        return [value for value in lists[0] if all((type_of(value), repr(value)) in one for one in others)]

    @cached_property
    def types(self) -> frozenset[str]:
        """Where there are numbers, there are integers too."""
        types = TYPES
        for node in self.nodes:
            if named := TYPES & set(map(str, listed(node.get("type")) or [node.get("type")])):
                types &= named | ({"integer"} if "number" in named else set())
        return types if self.constants is None else types & set(map(type_of, self.constants))

    @cached_property
    def properties(self) -> dict[str, None]:
        return dict.fromkeys(name for one in self.every("properties") for name in mapping(one))

    def of_property(self, name: str | None) -> list[Any]:
        """All that its value must match. None stands for any that is not listed."""
        return [
            properties[name] if name in properties else node.get("additionalProperties", True)
            for node in self.nodes
            for properties in [mapping(node.get("properties"))]
        ]

    def of_item(self, index: int | None) -> list[Any]:
        """All that it must match. None stands for any after those that are listed."""
        return [first[index] if index is not None and index < len(first) else rest for first, rest in self._items]

    @property
    def listed_items(self) -> int:
        return max((len(first) for first, _ in self._items), default=0)

    @cached_property
    def _items(self) -> list[tuple[list[Any], Any]]:
        return [
            (node["items"], node.get("additionalItems", True))
            if isinstance(node.get("items"), list)
            else (listed(node.get("prefixItems")), node.get("items", True))
            for node in self.nodes
        ]


def shapes(schemas: Iterable[Any], root: Schema) -> list[Shape]:
    """A value matches all the schemas if it has one of these shapes. `oneOf` counts as `anyOf`."""
    found, steps = [], 0
    # Each holds the nodes taken so far, and the choices still to make.
    pending: list[tuple[list[Schema], list[list[Any]]]] = [([], [[schema] for schema in schemas][::-1])]
    while pending:
        taken, choices = pending.pop()
        if not choices:
            found.append(Shape(taken))
            continue
        *later, branches = choices
        if (steps := steps + len(branches) * (1 + (len(taken) + len(later)) // 16)) > MAX_STEPS:
            raise TooInvolvedError
        for branch in reversed(branches):
            if not isinstance(branch, dict) or any(branch is node for node in taken):
                pending += [] if branch is False else [(taken, later)]
            elif branch.get("not") != {}:
                pending.append(([*taken, branch], later + _choices_in(branch, root)))
    return [shape for shape in found if shape.types]


def _choices_in(node: Schema, root: Schema) -> list[list[Any]]:
    referred = [pointed_at(node["$ref"], root)] if isinstance(node.get("$ref"), str) else []
    unions = [node[keyword] for keyword in ("anyOf", "oneOf") if isinstance(node.get(keyword), list)]
    return unions + [[part] for part in reversed(referred + listed(node.get("allOf")))]
