"""Writes the grammar of a tool's arguments for notations other than JSON, which is all that llguidance knows.

As with JSON, the grammar may allow fewer values than the schema does, and never more.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from baton.text.calls.shared.shapes import KEYWORDS, Shape, TooInvolvedError, shapes, type_of
from baton.text.calls.shared.strings import listed_strings, matching
from baton.text.calls.shared.types import WORDS, quoted
from baton.text.conversation import Tool
from baton.text.keywords import listed, mapping, pointed_at
from baton.text.lark import Lark, literal
from baton.text.schemas import UnenforceableError, json_rule, restated

# From a property's name, the terminal of that name and the schemas of its value. An unlisted one has no name.
Member = Callable[[str | None, str, list[Any]], str | None]


class Values:
    """As it stands, this spells JSON. A notation overrides what it spells otherwise. None means that nothing fits."""

    separator = "/, ?/"
    # Of the names that a schema does not list.
    free_key = r"/[\w.\-]+/"
    # The types that may also be spelt as Python does.
    python_words: tuple[str, ...] = ()

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self.lark, self.tool = lark, tool
        self.root = restated(tool.argument_schema, "tools", best_effort=not tool.strict)
        # With the schemas themselves, whose ids must not be used again.
        self._rules: dict[tuple[int, ...], tuple[str | None, list[Any]]] = {}

    def arguments(self, member: Member, separator: str) -> str:
        """With nothing around them."""
        try:
            found = [self._members(one, member, separator) for one in self._spelt_out([self.root], "object")]
        except (TooInvolvedError, RecursionError):
            raise self.refusal("its schema has too many combinations or levels") from None
        if not any(found):
            raise self.refusal("nothing satisfies its schema")
        return self.lark.either(filter(None, found))

    def member(self, name: str | None, key: str, schemas: list[Any]) -> str | None:
        return (value := self.value(schemas)) and f"{self.key(name, key)} /: ?/ {value}"

    def key(self, name: str | None, key: str) -> str:
        return self.lark.enclosed('"', key, '"') if name is None else literal(quoted(name))

    def string(self, shape: Shape) -> str | None:
        return self._json(shape, "string") if shape.constants is None or listed_strings(shape) else None

    def order(self, names: list[str]) -> list[str]:
        return names

    def value(self, schemas: list[Any]) -> str | None:
        schemas = [schema for schema in schemas if schema not in (True, {})]
        if (key := tuple(map(id, schemas))) not in self._rules:
            self._rules[key] = (name := self.lark.new_name()), schemas
            found = [self.of_type(shape, kind) for shape in self.shapes(schemas) for kind in sorted(shape.types)]
            self.lark.define(name, " | ".join(filter(None, found)) or r"/[^\s\S]/")
            self._rules[key] = name if any(found) else None, schemas
        return self._rules[key][0]

    def shapes(self, schemas: Sequence[Any]) -> list[Shape]:
        found = shapes(schemas, self.root)
        if any(pointed_at(str(target), self.root) is None for shape in found for target in shape.every("$ref")):
            self._pass_over("a $ref that is not a path")
        return found

    def of_type(self, shape: Shape, kind: str) -> str | None:
        if kind == "string":
            return self.string(shape)
        if kind in ("null", "boolean"):
            return self.words(shape, kind, kind in self.python_words)
        if kind in ("integer", "number"):
            covered = kind == "integer" and "number" in shape.types
            return None if covered else self._json(shape, kind)
        found = [
            self._items(one) if kind == "array" else self._members(one, self.member, self.separator)
            for one in self._spelt_out(shape.nodes, kind, shape)
        ]
        opener, closer = map(literal, "[]" if kind == "array" else "{}")
        return f"{opener} {self.lark.either(filter(None, found))} {closer}" if any(found) else None

    def words(self, shape: Shape, kind: str, python_too: bool) -> str:
        values = [None, True, False] if shape.constants is None else shape.constants
        words = (WORDS[json.dumps(value)] for value in values if type_of(value) == kind)
        return self.lark.terminal(" | ".join(literal(one) for word in words for one in word[: 1 + python_too]))

    def refusal(self, reason: str) -> UnenforceableError:
        problem = f"the tool {self.tool.name!r} cannot be enforced in this model's format of calls: {reason}"
        return UnenforceableError(problem, "tools")

    def _json(self, shape: Shape, kind: str) -> str:
        parts = [{name: node[name] for name in KEYWORDS[kind] if name in node} for node in shape.nodes]
        listing = {} if shape.constants is None else {"enum": shape.constants}
        return self.lark.rule(json_rule({"allOf": [{"type": kind, **listing}, *filter(None, parts)]}))

    def _spelt_out(self, schemas: Sequence[Any], kind: str, known: Shape | None = None) -> Iterator[Shape]:
        """Constant arrays and objects become schemas, so that each notation spells them as it spells the others."""
        for shape in [known] if known else self.shapes(schemas):
            if shape.constants is None and kind in shape.types:
                yield shape
            for value in (value for value in shape.constants or () if type_of(value) == kind):
                if kind == "array":
                    exact = {"prefixItems": [{"const": one} for one in value], "items": False, "minItems": len(value)}
                else:
                    properties = {name: {"const": one} for name, one in value.items()}
                    exact = {"properties": properties, "required": list(value), "additionalProperties": False}
                yield Shape([exact, *shape.nodes])

    def _items(self, shape: Shape) -> str | None:
        least, most = shape.bounds("minItems", "maxItems")
        count = max(1, shape.listed_items)
        first = list(itertools.takewhile(bool, (self.value(shape.of_item(index)) for index in range(count))))[:most]
        rest = self.value(shape.of_item(None)) if len(first) == count and count != most else None
        room = most if rest else len(first)
        if room is not None and least > room:
            return None
        more = "" if most is None else most - count
        body = f"({self.separator} {rest}){{{max(0, least - count)},{more}}}" if rest else ""
        for index in reversed(range(len(first))):
            body = self.lark.rule(f"{self.separator if index else ''} {first[index]} {body}") + "?" * (index >= least)
        return body or '""'

    def _members(self, shape: Shape, member: Member, separator: str) -> str | None:
        required = dict.fromkeys(str(name) for names in shape.every("required") for name in listed(names))
        names = self.order(list(shape.properties | required))
        least, most = shape.bounds("minProperties", "maxProperties")
        if least > len(required) or most is not None:
            self._pass_over("minProperties or maxProperties")
        other = self._other_member(shape, names, member)
        # What may follow a member, and what may stand where none has come yet.
        after = self.lark.rule(f"({separator} {other})*") if other else ""
        fresh = self.lark.rule(f"({other} {after})?") if other else '""'
        for name in reversed(names):
            if not (one := member(name, literal(name), shape.of_property(name))):
                if name in required:
                    return None
                continue
            one, is_required = self.lark.rule(one), name in required
            later, after = after, self.lark.rule(f"({separator} {one}){'' if is_required else '?'} {after}")
            fresh = self.lark.rule(f"{one} {later}" + ("" if is_required else f" | {fresh}")) if separator else after
        return fresh

    def _other_member(self, shape: Shape, names: list[str], member: Member) -> str | None:
        keys, schemas = [self.free_key, *(f"~{literal(name)}" for name in names)], shape.of_property(None)
        patterns = [
            (index, pattern, schema)
            for index, node in enumerate(shape.nodes)
            for pattern, schema in mapping(node.get("patternProperties")).items()
        ]
        if len(patterns) == 1 and not names:
            ((index, pattern, schema),) = patterns
            # Keys that do not match are left out, so this stands in for its node's additionalProperties.
            schemas[index] = schema
            keys.append(matching(pattern))
        elif patterns:
            self._pass_over("patternProperties beside other properties or patterns")
        # As in JSON, an object that lists its properties gets no others unless it says so.
        if shape.properties and not shape.every("additionalProperties"):
            return None
        return member(None, self.lark.terminal(" & ".join(keys)), schemas)

    def _pass_over(self, keywords: str) -> None:
        if self.tool.strict:
            raise self.refusal(f"it has {keywords}")
