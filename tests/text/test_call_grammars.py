"""Random walks through each family's grammar are read as calls that fit their schemas."""

import json

import jsonschema
import pytest

from baton import InvalidRequestError
from baton.text.conversation import Message
from support.calls import AWKWARD, NOTATIONS, SCHEMA, tools_with, written
from support.chats import CLOCK, WEATHER_SCHEMA
from support.formats import FAMILIES

# What ends a name or a value, and what a string could be mistaken for.
HINTS = [
    *"\"']}),:=>5",
    "\n</parameter>",
    "</parameter>",
    "</function>",
    "</arg_value>",
    '<|"|>',
    "500",
    "null",
    " true",
]
PROPERTIES = {
    "text": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 3},
    "coded": {"type": "string", "pattern": r"^\d{2}$|^x$"},
    "somewhere": {"type": "string", "pattern": "50"},
    "either": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 9}, {"const": False}]},
    "maybe": {"type": ["string", "null"], "minLength": 6},
    "listed": {"enum": ["1", "it's", "", 2, None, [1, "a"], {"k": "v"}]},
    "pair": {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, {"$ref": "#/$defs/tree"}],
        "minItems": 1,
        "maxItems": 3,
    },
    "some": {"type": "array", "items": {"type": "string", "maxLength": 1}, "minItems": 2, "maxItems": 3},
    "both": {"allOf": [{"$ref": "#/$defs/tree"}, {"properties": {"size": {"maximum": 1}}, "required": ["size"]}]},
    "tagged": {"oneOf": [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in "ab"]},
    "map": {"type": "object", "propertyNames": {"pattern": "^k[0-9]$"}, "additionalProperties": {"type": "null"}},
    "any": {},
    "narrowed": {"enum": ["a", None], "pattern": "b"},
    "a:b c=": {"type": "boolean"},
}
FORMATS = ["date", "ipv4", "ipv6", "uuid"]
TREE = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 0}, "left": {"$ref": "#/$defs/tree"}},
}
EVERY_KIND = {"$defs": {"tree": TREE}, "type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)[2:]}


def with_markers(styles):
    """As tokens, and for one style of each build as plain text too."""
    plain = "qwen", "glm 4.7", "gemma", "lfm", "harmony", "kimi", "granite"
    return [(style, as_tokens) for style in styles for as_tokens in (True, False) if as_tokens or style in plain]


def tool(parameters, strict=True):
    return {"function": {"name": "f", "parameters": parameters, "strict": strict}}


def checked(blocks, schema):
    calls = [block for block in blocks if block.kind == "call"]
    for call in calls:
        validator = jsonschema.Draft202012Validator({"f": schema, "clock": {"const": {}}}[call.name])
        validator.evolve(format_checker=jsonschema.FormatChecker()).validate(json.loads(call.text))
    return calls


def walks(walker, style, count, **fields):
    hints = [*HINTS, "</think>", "[/THINK]", "<channel|>", "<|end|>", "<|channel|>final"]
    return [walker.walk(seed, FAMILIES[style].thought, hints=hints, **fields) for seed in range(count)]


@pytest.mark.parametrize(("style", "as_tokens"), with_markers(FAMILIES))
def test_what_a_template_writes_is_allowed_if_it_fits(walker, style, as_tokens):
    walker, tools = walker(style, as_tokens), tools_with(SCHEMA)
    for arguments in [*AWKWARD, wrong := {"c": 100}]:
        text = written(walker, style, [("f", arguments), ("clock", {})], tools)
        for choice in ("auto", "required"):
            assert walker.allows(text, tools=tools, tool_choice=choice) == (arguments is not wrong)


@pytest.mark.parametrize(("style", "as_tokens"), with_markers(FAMILIES))
def test_required_and_named_calls(walker, style, as_tokens):
    walker, fields = walker(style, as_tokens), {"tools": [tool(WEATHER_SCHEMA), CLOCK], "tool_choice": "required"}
    free = walks(walker, style, 10, **fields)
    assert "content" not in {block.kind for blocks in free for block in blocks}
    assert {call.name for blocks in free for call in checked(blocks, WEATHER_SCHEMA)} == {"f", "clock"}
    for blocks in walks(walker, style, 2, **fields, allowed_tools=["f"], parallel_calls=False):
        assert [call.name for call in checked(blocks, WEATHER_SCHEMA)] == ["f"]


@pytest.mark.parametrize(("style", "as_tokens"), with_markers(NOTATIONS))
def test_every_kind_of_schema_holds_in_every_notation(walker, style, as_tokens):
    fields = {"tools": [tool(EVERY_KIND)], "tool_choice": "required", "parallel_calls": False}
    calls = [
        call for blocks in walks(walker(style, as_tokens), style, 12, **fields) for call in checked(blocks, EVERY_KIND)
    ]
    values = [json.loads(call.text) for call in calls]
    assert len(values) == 12
    assert {name for value in values for name in value} == set(PROPERTIES)


@pytest.mark.parametrize(("style", "as_tokens"), with_markers(NOTATIONS))
def test_each_branch_of_a_union_can_be_written(walker, style, as_tokens):
    branches = {"either": ["fal", 5, False], "maybe": [None, "nullable"], "listed": PROPERTIES["listed"]["enum"]}
    walker, tools = walker(style, as_tokens), [tool({"properties": {name: PROPERTIES[name] for name in branches}})]
    for name, values in branches.items():
        for value in values:
            assert walker.allows(written(walker, style, [("f", {name: value})], tools), tools=tools), value


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}},
        {"anyOf": [{"properties": {"a": kind}, "required": ["a"]} for kind in ({"type": "string"}, {"enum": [1]})]},
        {"$ref": "#/$defs/tree", "required": ["size"], "$defs": {"tree": TREE}},
        {"properties": {name: {"type": "string", "format": name} for name in FORMATS}, "required": FORMATS},
    ],
)
@pytest.mark.parametrize("style", ["qwen", "gemma", "lfm"])
def test_other_shapes_of_arguments(walker, style, schema):
    replies = walks(walker(style), style, 8, tools=[tool(schema)], tool_choice="required", parallel_calls=False)
    assert {call.text for blocks in replies for call in checked(blocks, schema)} - {"{}"}


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize(("style", "opener"), [("qwen", "</think>So <function="), ("granite", "<tool_call>")])
def test_a_strict_tool_is_enforced_after_a_stray_opener(walker, style, opener, as_tokens):
    for seed in range(3):
        assert checked(walker(style, as_tokens).walk(seed, opener, tools=[tool(WEATHER_SCHEMA)]), WEATHER_SCHEMA)


@pytest.mark.parametrize(("style", "as_tokens"), with_markers(name for name in FAMILIES if FAMILIES[name].thought))
def test_reasoning_then_an_answer_in_a_schema_or_a_call(walker, style, as_tokens):
    walker, fields = walker(style, as_tokens), {"params": {"json_schema": {"const": [7]}}, "tools": [CLOCK]}
    assert {(blocks[-1].kind, blocks[-1].text) for blocks in walks(walker, style, 25, **fields)} == {
        ("content", "[7]"),
        ("call", "{}"),
    }
    opening = FAMILIES[style].thought + FAMILIES[style].answer_opener
    assert walker.allows(opening + "Any text.", tools=[tool(WEATHER_SCHEMA)])


def test_harmony_goes_on_with_a_reply_that_the_prompt_has_begun(walker):
    begun = {"messages": [Message("user", "Hi"), Message("assistant", "It is")], "ending": "open"}
    assert [block.text for block in walker("harmony").walk(0, "", {"choice": [" to=be"]}, **begun)] == [" to=be"]


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "object", "maxProperties": 1}, "maxProperties"),
        ({"patternProperties": {"^a": {}, "^b": {}}}, "patternProperties"),
        ({"type": "string", "minLength": "1"}, "minLength"),
        ({"$ref": "#/nowhere"}, "nowhere"),
    ],
)
@pytest.mark.parametrize("style", ["qwen", "gemma"])
def test_only_a_strict_tool_is_refused_for_its_schema(walker, style, odd, named):
    parameters = {"properties": {"a": odd}, "required": ["a"]}
    (blocks,) = walks(walker(style), style, 1, tools=[tool(parameters, strict=False)], tool_choice="required")
    assert checked(blocks, {"type": "object"})
    with pytest.raises(InvalidRequestError, match=f"cannot be enforced.*{named}"):
        walker(style).start({}, {"tools": [tool(parameters)]})
