"""Readies a user's JSON schema for llguidance."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from baton.core.errors import InvalidRequestError
from baton.text.keywords import is_misread, restate

MAX_GRAMMAR_CHARACTERS = 1 << 20
# The time to compile them grows faster than their number.
MAX_OPTIONAL_PROPERTIES = 2048
# llguidance follows references by recursion, so their number bounds its stack.
MAX_REFERENCES = 1000
_MAPS_OF_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_SCHEMAS = "items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf"
_COMBINING = {"anyOf", "oneOf", "$ref"}
_TYPES = "array", "boolean", "integer", "null", "number", "object", "string"
_VALUE_KEYWORDS = (
    *("pattern", "patternProperties", "format", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


class UnenforceableError(InvalidRequestError):
    """A grammar cannot be had for a schema as it stands, though one may for a looser one."""


def check_grammar_size(characters: int, param: str) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        size = f"{characters} characters; the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise InvalidRequestError(f"the schemas or patterns in {param} come to {size}", param)


def checked_schema(schema: Mapping[str, Any], param: str) -> dict[str, Any]:
    """As plain JSON, if it is within the limits."""
    try:
        text = json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the schema in {param} is not JSON: {error}", param) from error
    check_grammar_size(len(text), param)
    root: dict[str, Any] = json.loads(text)
    if (optional := max(map(_optional_properties, _subschemas(root)))) > MAX_OPTIONAL_PROPERTIES:
        size = f"{optional} optional properties; the limit is {MAX_OPTIONAL_PROPERTIES}"
        raise InvalidRequestError(f"an object in {param} has {size}", param)
    return root


def schema_rule(schema: dict[str, Any], param: str, *, best_effort: bool = False) -> str:
    """The body of a Lark rule. With `best_effort`, keywords that cannot be enforced are passed over, not refused."""
    return json_rule(restated(schema, param, best_effort=best_effort), best_effort=best_effort)


def restated(schema: dict[str, Any], param: str, *, best_effort: bool) -> dict[str, Any]:
    root: dict[str, Any] = json.loads(json.dumps(schema))
    if len(references := set(_references(root))) > MAX_REFERENCES:
        raise InvalidRequestError(f"a schema refers to {len(references)} others; the limit is {MAX_REFERENCES}", param)
    nodes = list(_subschemas(root))
    # llguidance would quietly leave out an optional property that nothing satisfies.
    if not best_effort and any(node.get("enum") == [] for node in nodes):
        raise InvalidRequestError(f"the schema in {param} has an empty enum, which nothing satisfies", param)
    if not any(
        "allOf" in node or (node.keys() & _COMBINING and node.keys() & {"properties", "required"}) for node in nodes
    ):
        for node in filter(_lists_all_properties, nodes):
            node.setdefault("additionalProperties", False)
    for node in nodes:
        _refuse_misread_constants(node, param, best_effort)
        restate(node, root)
    return root


def json_rule(schema: dict[str, Any], *, best_effort: bool = False) -> str:
    # At most one space, after a comma or colon: given free rein, small models write whitespace until they are cut off.
    spacing = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    options = {**spacing, "lenient": best_effort, "coerce_one_of": best_effort}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def structure_only(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keywords that restrict a single value, and without those that are malformed."""
    root: dict[str, Any] = json.loads(json.dumps(dict(schema)))
    for node in list(_subschemas(root)):
        types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
        malformed = [name for name in ("enum", "required") if not isinstance(node.get(name), list)]
        for name in (*_VALUE_KEYWORDS, *malformed, *([] if all(one in _TYPES for one in types) else ["type"])):
            node.pop(name, None)
    return root


def _optional_properties(node: dict[str, Any]) -> int:
    properties, required = node.get("properties"), node.get("required")
    names = properties.keys() if isinstance(properties, dict) else set()
    return len(names - set(map(str, required if isinstance(required, list) else ())))


def _refuse_misread_constants(node: dict[str, Any], param: str, best_effort: bool) -> None:
    for keyword, values in (("const", [node.get("const")]), ("enum", node.get("enum"))):
        if isinstance(values, list) and any(map(is_misread, values)):
            if not best_effort:
                problem = f"an integer in {keyword} is too large to be matched exactly; make it a string"
                raise InvalidRequestError(f"{param} cannot be enforced: {problem}", param)
            del node[keyword]


def _lists_all_properties(node: dict[str, Any]) -> bool:
    """Such an object gets no others. That is still valid, and models invent keys without end if they may."""
    properties, required = node.get("properties"), node.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)) or "minProperties" in node:
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _SCHEMAS or (key in _MAPS_OF_SCHEMAS and isinstance(value, dict)):
                yield from _subschemas(value if key in _SCHEMAS else list(value.values()))


def _references(value: Any) -> Iterator[str]:
    """Anywhere at all, because a reference may point into any part of the document."""
    if isinstance(value, dict) and isinstance(reference := value.get("$ref"), str):
        yield reference
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(item)
