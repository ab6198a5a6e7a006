"""Restates what schema libraries write, and llguidance lacks, in keywords that it has.

A restatement may allow fewer values than the schema does, and never more. What cannot be restated is left, so that
llguidance refuses it by name.
"""

import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_ENFORCED_FORMATS = "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"
_KEY_FORMATS = {
    "date": r"^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
# llguidance reads a number as a float, and then as a 64-bit integer that it must be able to negate.
_EXACT_INTEGERS, _LARGEST_INTEGER = 2**53, 2**63 - 1
_LARGEST_FLOAT = int(math.nextafter(2.0**63, 0))
# The look-arounds that zod's formats begin with, each with a start that needs none and a pattern to match as well.
_LOOK_AROUNDS = {
    r"^(?!\.)(?!.*\.\.)": ("^", r"^[^.\n]+(\.[^.\n]+)*$"),
    r"^(?=.{1,253}\.?$)": ("^", r"^.{1,253}$"),
    r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])": (
        "^",
        r"[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3]",
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)": (
        r"^P(?:(\d+W)|(\d+Y)?(\d+M)?(\d+D)?(T",
        "[YMWDHS]$",
    ),
}
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"


def restate(node: Schema, root: Schema) -> None:
    """Changes the node in place. Every part keeps its path, because a reference may point to it."""
    # JSON Schema makes a format that a validator does not know an annotation.
    if node.get("format") not in _ENFORCED_FORMATS:
        node.pop("format", None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("not") == {}:
        del node["not"]
        node["enum"] = []
    _restate_look_arounds(node)
    _restate_bounds(node)
    _restate_property_names(node, root)
    _restate_one_of(node, root)
    # It constrains nothing, but llguidance follows no cycle of references that has an unknown keyword beside it.
    node.pop("discriminator", None)


def is_misread(value: object) -> bool:
    """Whether llguidance would take this constant for a neighbour of it."""
    return type(value) is int and (abs(value) > _LARGEST_INTEGER or _as_read(value) != value)


def _as_read(value: int) -> int:
    return min(int(float(value)), _LARGEST_INTEGER)


def _also(node: Schema, schema: Schema) -> None:
    if isinstance(node.setdefault("allOf", []), list):
        node["allOf"].append(schema)


def _restate_look_arounds(node: Schema) -> None:
    for start, (plain_start, other_pattern) in _LOOK_AROUNDS.items():
        if isinstance(pattern := node.get("pattern"), str) and pattern.startswith(start):
            node["pattern"] = plain_start + pattern.removeprefix(start)
            _also(node, {"pattern": other_pattern})
    # A decimal is a number or a string of one, so the number will do.
    branches = [one for one in listed(node.get("anyOf")) if isinstance(one, dict)]
    if any(branch.get("type") == "number" for branch in branches):
        for branch in branches:
            if str(branch.get("pattern")).startswith(_PYDANTIC_DECIMAL):
                del branch["pattern"]
                branch["enum"] = []


def _restate_bounds(node: Schema) -> None:
    """Moves large bounds inwards, to where llguidance reads them exactly. Each side is worked out as an upper one."""
    sides = {1: ("maximum", "exclusiveMaximum"), -1: ("minimum", "exclusiveMinimum")}
    for sign, (inclusive, exclusive) in sides.items():
        given = {name: sign * node[name] for name in (inclusive, exclusive) if type(node.get(name)) in (int, float)}
        if not given or abs(min(given.values())) < _EXACT_INTEGERS:
            continue
        bound = min(int(node.pop(name)) * sign - (name == exclusive) for name in given)
        widest = _LARGEST_INTEGER if sign > 0 and node.get("type") == "integer" else _LARGEST_FLOAT
        bound = max(-(2**64), min(bound, widest))
        node[inclusive] = sign * (bound if _as_read(bound) <= bound else int(math.nextafter(bound, -math.inf)))
        # It cannot count from that far out without an end.
        if bound < 0 and not node.keys() & sides[-sign]:
            node[sides[-sign][0]] = -sign * _LARGEST_FLOAT


def _restate_property_names(node: Schema, root: Schema) -> None:
    names = _followed(node.get("propertyNames"), root)
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    keywords = names.keys() - _ANNOTATIONS - {"type", "format"}
    lengths = names.get("minLength", 0), names.get("maxLength", "")
    allowed: Schema
    if keywords in ({"enum"}, {"const"}):
        allowed = {"properties": {name: {} for name in _constants(names) if isinstance(name, str)}}
    elif keywords == {"pattern"} and isinstance(names["pattern"], str):
        allowed = {"patternProperties": {names["pattern"]: {}}}
    elif keywords and keywords <= {"minLength", "maxLength"}:
        allowed = {"patternProperties": {"^(?s:.){{{},{}}}$".format(*lengths): {}}}
    elif keywords:
        return
    else:
        pattern = _KEY_FORMATS.get(str(names.get("format")))
        allowed = {"patternProperties": {pattern: {}}} if pattern else {}
    del node["propertyNames"]
    if allowed:
        _also(node, allowed | {"additionalProperties": False})


def _restate_one_of(node: Schema, root: Schema) -> None:
    """It is an `anyOf` if no value can match two branches, because they differ in type or in a tag."""
    if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
        return
    branches = [list(_leaves(branch, root)) for branch in node["oneOf"]]
    objects = [leaf for leaves in branches for leaf in leaves if leaf.get("type", node.get("type")) == "object"]
    named = [mapping(node.get("discriminator")).get("propertyName")]
    for tag in [*named, *(mapping(objects[0].get("properties")) if objects else ())]:
        if isinstance(tag, str | None) and _are_told_apart(branches, tag, node.get("type"), root):
            node["anyOf"] = node.pop("oneOf")
            # A tag with a default is optional, and an object without it would match several.
            for leaf in objects:
                if tag is not None and tag not in listed(leaf.get("required")):
                    leaf["required"] = [*listed(leaf.get("required")), tag]
            return


def _are_told_apart(branches: list[list[Schema]], tag: str | None, shared_type: object, root: Schema) -> bool:
    taken: set[object] = set()
    for leaves in branches:
        marks: set[object] = set()
        for leaf in leaves:
            if not isinstance(kind := leaf.get("type", shared_type), str):
                return False
            if kind != "object" or tag is None:
                marks.add(kind.replace("integer", "number"))
                continue
            values = _constants(mapping(_followed(mapping(leaf.get("properties")).get(tag), root)))
            if not values or any(isinstance(value, dict | list) for value in values):
                return False
            marks.update((kind, value) for value in values)
        if marks & taken:
            return False
        taken |= marks
    return True


def _leaves(schema: Any, root: Schema) -> Iterator[Schema]:
    """Whatever matches the schema matches one of these."""
    pending, seen = [schema], set()
    while pending:
        target = mapping(_followed(pending.pop(), root))
        if not (branches := listed(target.get("oneOf") or target.get("anyOf"))):
            yield target
        elif id(target) not in seen:
            seen.add(id(target))
            pending += branches


def _followed(schema: Any, root: Schema) -> Any:
    """What a plain reference into the same document points to. Anything else comes back as it is."""
    reference = mapping(schema).get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#/") and schema.keys() - _ANNOTATIONS == {"$ref"}):
        return schema
    return schema if (target := pointed_at(reference, root)) is None else target


def pointed_at(reference: str, root: Schema) -> Any:
    """None unless the reference is a path in this document."""
    start, *path = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for name in path:
        members = {str(at): item for at, item in enumerate(target)} if isinstance(target, list) else mapping(target)
        target = members.get(name.replace("~1", "/").replace("~0", "~"))
    return target


def _constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def mapping(value: object) -> Schema:
    return value if isinstance(value, dict) else {}
