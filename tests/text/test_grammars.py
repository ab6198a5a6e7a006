"""Random walks through each grammar end, and give what was asked for."""

import functools
import json
import re

import jsonschema
import psutil
import pytest

from baton import InvalidRequestError
from baton.text.conversation import Message
from support.chats import CLOCK, TEMPLATES, TOOLS, WEATHER, WEATHER_SCHEMA

STRICT = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}


def check_calls(blocks):
    calls = [block for block in blocks if block.kind == "call"]
    for call in calls:
        jsonschema.validate(json.loads(call.text), {"weather": WEATHER_SCHEMA, "clock": {"const": {}}}[call.name])
    return [call.name for call in calls]


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("style", TEMPLATES)
def test_forced_calls_are_valid_in_every_format(walker, style, as_tokens):
    opening = {"hermes": "<think>a <b></think>", "always thinking": "a</think>"}.get(style, "")
    walk = functools.partial(walker(style, as_tokens).walk, opening=opening, tools=TOOLS, tool_choice="required")
    free = [walk(seed) for seed in range(20)]
    assert {block.kind for blocks in free for block in blocks} == {"call", *(["reasoning"] if opening else [])}
    assert {name for blocks in free for name in check_calls(blocks)} == {"weather", "clock"}
    assert (max(len(check_calls(blocks)) for blocks in free) > 1) == (style not in ("llama 3", "none"))
    for seed in range(5):
        assert check_calls(walk(seed, allowed_tools=["weather"], parallel_calls=False)) == ["weather"]


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize(
    ("style", "opener"), [("hermes", "So <tool_call>"), ("mistral", "[TOOL_CALLS]"), ("llama 3", '{"name": "clock"')]
)
def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call(walker, style, opener, as_tokens):
    for seed in range(5):
        assert check_calls(walker(style, as_tokens).walk(seed, opener, tools=[STRICT, CLOCK]))
        assert walker(style, as_tokens).walk(seed, "Just text", tools=[STRICT])[0].text.startswith("Just text")


def test_a_strict_tool_leaves_other_json_free(walker):
    for opening in ('{"name": "Ada"', '{"age": 3'):
        assert walker("llama 3").walk(0, opening, tools=[STRICT])[0].text.startswith(opening)


@pytest.mark.parametrize("style", ["mistral", "llama 3", "none"])
def test_an_answer_in_a_schema_or_a_call(walker, style):
    replies = [walker(style).walk(seed, params={"json_schema": WEATHER_SCHEMA}, tools=TOOLS) for seed in range(30)]
    assert {blocks[0].kind for blocks in replies} == {"content", "call"}
    for blocks in replies:
        assert check_calls(blocks) or not jsonschema.validate(json.loads(blocks[0].text), WEATHER_SCHEMA)


def tool_with(parameters, **fields):
    return {"tools": [{"function": {"name": "f", "parameters": parameters, **fields}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": r"^(?=a)\bb"},
        {"type": "integer", "minimum": 10**30},
        {"type": "any", "enum": None},
        {"$ref": "#/nowhere"},
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(walker, odd):
    parameters = {"properties": {"a": {"const": 1}, "b": odd}, "required": ["a", "b"]}
    reply, matcher = walker("none").start({}, tool_with(parameters))
    assert matcher.masks(walker("none").tokenizer.encode('{"name": "f", "arguments": {"a": 1, "b": '), [])
    assert ("const" in reply.request.sampling.shaping.grammar) == ("$ref" not in odd)
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        walker("none").start({}, tool_with(parameters, strict=True))


def test_a_tool_that_lists_no_properties_takes_any(walker):
    (call,) = walker("none").walk(0, '{"name": "f", "arguments": {"x": 1}', **tool_with({"type": "object"}))
    assert call.text == '{"x": 1}'


def test_a_reply_that_the_prompt_has_begun(walker):
    def begun(text):
        return {"messages": [Message("user", "Hi"), Message("assistant", text)], "ending": "open"}

    walk, params = walker("hermes").walk, {"json_schema": {"const": 7}}
    assert [block.text for block in walk(0, "on</think>", params, **begun("<think>So"))] == ["on", "7"]
    assert [block.text for block in walk(0, "", params, **begun("<think>So</think>"))] == ["7"]
    with pytest.raises(InvalidRequestError, match="has begun"):
        walk(0, "", params, **begun('{"a'))


@pytest.mark.parametrize(
    "schema",
    [
        WEATHER_SCHEMA,
        {**WEATHER_SCHEMA, "x-guidance": {"whitespace_flexible": True}},
        {"$defs": {"w": WEATHER_SCHEMA}, "type": "array", "items": {"$ref": "#/$defs/w"}, "maxItems": 2},
        {"allOf": [WEATHER_SCHEMA, {"properties": {"city": {}, "days": {"const": 2}}, "additionalProperties": False}]},
        {"type": "object", "properties": {"enum": {"type": "boolean", "default": {"enum": []}}}},
        {"type": "string", "pattern": "^[a-c]{2}/é$"},
    ],
)
def test_schemas(walker, schema):
    for seed in range(10):
        (block,) = walker("none").walk(seed, params={"json_schema": schema})
        jsonschema.validate(json.loads(block.text), schema)
        assert not re.search(r"\s\s|\n", block.text)


@pytest.mark.parametrize("regex", [r"\d{3}-[a-f]+", r"^(yes|no)$", 'a/b\\/"\n\\.', "(?i)é{2}"])
def test_regexes(walker, regex):
    assert all(re.fullmatch(regex, walker("none").walk(seed, params={"regex": regex})[0].text) for seed in range(10))


def test_choices(walker):
    choice = ["a", "ab", 'say "é"\n', "🦜\\", "", "\0\x7f", "x<think>y"]
    replies = [walker("none").walk(seed, params={"choice": choice}) for seed in range(150)]
    assert {"".join(block.text for block in blocks) for blocks in replies} == set(choice)


def chain(links, nesting):
    def link(index):
        return functools.reduce(lambda inner, _: {"items": inner}, range(nesting), {"$ref": f"#/$defs/d{index + 1}"})

    return {"$ref": "#/$defs/d0", "$defs": {**{f"d{index}": link(index) for index in range(links)}, f"d{links}": {}}}


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"json_schema": {"type": "string", "pattern": "(["}}, "unclosed character class"),
        ({"json_schema": {"properties": {"a": {"enum": []}}}}, "empty enum"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"description": "x" * 2**20}}, "limit is 1048576"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(2049)), True)}}, "limit is 2048"),
        ({"regex": "(?i)" + r"\p{L}" * 50_000}, "passed the limit of 5 s of CPU time and 512 MiB"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "otherwise use anyOf$"),
        ({"json_schema": {"propertyNames": {"pattern": "a", "maxLength": 3}}}, "propertyNames"),
        ({"json_schema": {"enum": [2**53 + 1]}}, "too large to be matched exactly"),
        ({"json_schema": chain(3000, 0)}, "limit is 1000"),
        ({"json_schema": chain(1, 64)}, "nested too deeply"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"regex": r"[^\s\S]"}, "cannot be enforced"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"choice": []}, "one or more"),
        ({"regex": "a", "choice": ["a"]}, "only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(walker, params, named):
    with pytest.raises(InvalidRequestError, match=named):
        walker("none").start(params, {})


def test_many_optional_properties(walker):
    schema = {"type": "object", "properties": {f"p{index}": {"type": "null"} for index in range(900)}}
    assert json.loads(walker("none").walk(0, '{"p450": null}', {"json_schema": schema})[0].text) == {"p450": None}


def test_the_deepest_schema_within_the_limits_overflows_no_stack(walker):
    with pytest.raises(InvalidRequestError, match="too large"):
        walker("none").start({"json_schema": chain(998, 58)}, {})
    assert walker("none").start({"json_schema": chain(998, 5)}, {})[1].masks([], [])


def test_queued_requests_hold_no_copy_of_their_grammar(walker):
    reply, _ = walker("none").start({"choice": [f"{index} {'x' * 90}" for index in range(10_000)]}, {})
    compiler, grammar = walker("none").prompter.compiler, reply.request.sampling.shaping.grammar
    before_bytes = psutil.Process().memory_info().rss
    matchers = [compiler.start(grammar, 1, [1]).result() for _ in range(500)]
    assert psutil.Process().memory_info().rss - before_bytes < 50 << 20
    assert matchers[0].masks([1], []) == matchers[-1].masks([1], [])
