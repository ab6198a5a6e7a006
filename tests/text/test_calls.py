"""Each family's calls and reasoning are read as its template writes them, however the text is cut."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.api.writer import Blocks
from baton.text.message import MessageParser
from support.calls import AWKWARD, NOTATIONS, SCHEMA, USER, tools_with, turn, written
from support.formats import FAMILIES


def parse(layout, pieces, cut_short=False):
    parser = MessageParser(layout)
    parts = [part for piece in pieces[:-1] for part in parser.feed(piece, ended=False)]
    parts += parser.feed("".join(pieces[-1:]), ended=True, cut_short=cut_short)
    return [(block.name if block.kind == "call" else block.kind, block.text) for block in Blocks.of(parts)]


def read(layout, text, cut_short=False):
    whole = parse(layout, [text], cut_short)
    assert parse(layout, [*text, ""], cut_short) == whole
    return whole


def calls_in(layout, text):
    return [(name, json.loads(text)) for name, text in read(layout, text) if name != "reasoning"]


@pytest.mark.parametrize("style", FAMILIES)
def test_what_a_template_writes_is_read_back(walker, style):
    walker, tools = walker(style), tools_with(SCHEMA)
    for arguments in AWKWARD:
        calls = [("f", arguments), ("clock", {})][: 1 if style == "harmony" else 2]
        text, layout = written(walker, style, calls, tools), walker.prompt(tools=tools).layout
        assert repr(calls_in(layout, text)) == repr(calls)
        assert (read(layout, text)[0] == ("reasoning", "Hm.")) == bool(FAMILIES[style].thought)


TEXT = st.lists(st.sampled_from([*"1 \n\"'\\,:=)]}<é", "null", "True", "</", "parameter>", "<|"]), max_size=5).map(
    "".join
)
KEYS = st.text("ab-1", min_size=1, max_size=2)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@settings(max_examples=200)
@given(style=st.sampled_from(NOTATIONS), arguments=st.dictionaries(KEYS, JSON, max_size=3))
def test_any_value_comes_back_with_its_type(walker, style, arguments):
    properties = {key: {"type": TYPE_NAMES.get(type(value), "null")} for key, value in arguments.items()}
    tools = tools_with({"properties": properties})
    text = written(walker(style), style, [("f", arguments)], tools)
    ((_, back),) = calls_in(walker(style).prompt(tools=tools).layout, text)
    assert json.dumps(back, sort_keys=True) == json.dumps(arguments, sort_keys=True)


@pytest.mark.parametrize("style", FAMILIES)
def test_a_reply_that_is_cut_anywhere_is_a_start_of_the_whole(walker, style):
    tools = tools_with(SCHEMA)
    text = written(walker(style), style, [("f", AWKWARD[2]), ("f", {"c": 12})], tools)
    layout = walker(style).prompt(tools=tools).layout
    whole = [arguments for name, arguments in parse(layout, [text]) if name == "f"]
    for end in range(len(text)):
        blocks = parse(layout, [text[:end]], cut_short=True)
        calls = [arguments for name, arguments in blocks if name == "f"]
        assert not calls or blocks[-1][0] == "f"
        assert all(full.startswith(cut) for cut, full in zip(calls, whole, strict=False)), end


@pytest.mark.parametrize("style", FAMILIES)
def test_damaged_replies_parse_alike_in_any_pieces(walker, style):
    tools, chance = tools_with(SCHEMA), random.Random(0)
    text = written(walker(style), style, [("f", AWKWARD[3]), ("clock", {})], tools)
    layout = walker(style).prompt(tools=tools).layout
    for _ in range(100):
        starts = [0, *(chance.randrange(len(text)) for _ in range(chance.randrange(4)))]
        damaged = "".join(text[start : start + chance.randrange(len(text))] for start in starts)
        cuts, cut_short = sorted(chance.choices(range(len(damaged) + 1), k=12)), chance.random() < 0.5
        pieces = [damaged[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        blocks = read(layout, damaged, cut_short)
        assert parse(layout, pieces, cut_short) == blocks
        if style in NOTATIONS and not cut_short and "[{" not in damaged:
            assert all(type(json.loads(text)) is dict for name, text in blocks if name not in ("content", "reasoning"))


@pytest.mark.parametrize("style", FAMILIES)
def test_a_long_string_is_passed_on_as_it_comes(walker, style):
    tools = tools_with({"properties": {"a": {"type": ["string", "null"]}}})
    text = written(walker(style), style, [("f", {"a": "no more than a start, and the rest"})], tools)
    parts = MessageParser(walker(style).prompt(tools=tools).layout).feed(text.partition(", and")[0], ended=False)
    assert Blocks.of(parts)[-1].text == '{"a": "no more than a start'


@pytest.mark.parametrize("style", FAMILIES)
def test_unusual_names(walker, style):
    tools, calls = tools_with({"properties": {"a b:c=": {"type": "integer"}}}, "f (x): {y}>"), [("f (x): {y}>", {})]
    text = written(walker(style), style, calls, tools)
    assert calls_in(walker(style).prompt(tools=tools).layout, text) == calls


def qwen(value, closer="\n</parameter>"):
    return f"</think><tool_call>\n<function=f>\n<parameter=x>\n{value}{closer}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, " 3.0 ", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "None", None),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "a</parameter> b", "a</parameter> b"),
        ({"type": ["integer", "string"]}, "1.5", "1.5"),
        ({"type": ["integer", "string"]}, "15", 15),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "15", "15"),
        ({"type": "string", "oneOf": [{"minLength": 1}, {"$ref": "#/properties/x"}]}, "15", "15"),
        ({"const": "15"}, "15", "15"),
        ({"type": "object"}, "{'a': (True, None, 'it\\'s')}", {"a": [True, None, "it's"]}),
        ({}, "[15]", [15]),
        ({}, "[15] or so", "[15] or so"),
        ({"allOf": [{"anyOf": [{}, {}]} for _ in range(40)]}, "15", 15),
    ],
)
def test_the_schema_decides_the_type(walker, schema, text, value):
    layout = walker("qwen").prompt(tools=tools_with({"properties": {"x": schema}})).layout
    assert repr(calls_in(layout, qwen(text))) == repr([("f", {"x": value})])


LFM, GEMMA = "<|tool_call_start|>[{}]<|tool_call_end|>".format, "<|tool_call>call:f{}<tool_call|>".format
CALL_HEADER = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        ("qwen", qwen("1", closer=""), [("f", '{"x": "1"}')]),
        (
            "qwen",
            "</think>So\n<function=f>\n</function>\n</tool_call>\nOK",
            [("content", "So"), ("f", "{}"), ("content", "OK")],
        ),
        ("qwen", "</think><tool_call><function=f><parameter=n>1</parameter>", [("f", '{"n": 1}')]),
        ("qwen", "</think>Write <tool_call> first.", [("content", "Write <tool_call> first.")]),
        ("qwen", "</think>A <function=f> tag.", [("content", "A <function=f> tag.")]),
        ("harmony", "<|channel|>final<|message|>So.<|return|>On", [("content", "So.\n\nOn")]),
        ("glm 4.7", "Write <tool_call> to call.", None),
        ("gemma", GEMMA('{x:1, n: <|"|>1<|"|>,<|"|>a:b<|"|>:"c"}'), [("f", '{"x": "1", "n": 1, "a:b": "c"}')]),
        ("gemma", GEMMA("{y:[{z:1"), [("f", '{"y": [{"z": 1}]}')]),
        ("gemma", "<|channel>thought\n<channel|>Yes.", [("content", "Yes.")]),
        (
            "lfm",
            LFM("f(x='it's', y=(1, None))") + "On it.",
            [("f", '{"x": "it\'s", "y": [1, null]}'), ("content", "On it.")],
        ),
        ("lfm", LFM(r'f(x="\x41\u00e9\ud83e\udd9c\d")'), [("f", r'{"x": "Aé\ud83e\udd9c\\d"}')]),
        ("lfm", LFM('{"name": "f", "arguments": {}}'), [("f", "{}")]),
        ("granite", '<tool_call>[{"arguments": {"n": 1}, "name": "f"}]', [("f", '{"n": 1}')]),
        ("harmony", "Bare text.", None),
        (
            "harmony",
            f'<|channel|>commentary<|message|>On it.<|end|><|start|>assistant{CALL_HEADER}{{"x": "<|end|>"}}<|call|>',
            [("content", "On it."), ("f", '{"x": "<|end|>"}')],
        ),
        ("harmony", "<|channel|>analysis to=python<|message|>1 + 1", [("reasoning", "1 + 1")]),
        (
            "harmony",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            [("content", "So.\n\nYes.")],
        ),
    ],
)
def test_what_models_also_write(walker, style, text, expected):
    tools = tools_with({"properties": {"x": {"type": "string"}, "n": {"type": "integer"}}})
    assert read(walker(style).prompt(tools=tools).layout, text) == (expected or [("content", text)])


@pytest.mark.parametrize("style", FAMILIES)
def test_a_prompt_shows_tools_calls_and_results_after_the_prompt_before_it(walker, style):
    tools = tools_with({"properties": {"wanted": {}}}, "first_tool")
    history = [
        USER,
        *turn(("first_tool", {"wanted": "value one"}), ("clock", '{"cut sh'), text="Remark.", thought="Hm."),
    ]
    first, second = (walker(style).prompt_text(messages, tools=tools) for messages in ([USER], history))
    assert "first_tool" in first
    assert second.startswith(first.rstrip())
    for text in ("value one", "cut sh", "Remark.", "result 0", "result 1", *["Hm."] * bool(FAMILIES[style].thought)):
        assert text in second


@pytest.mark.parametrize(
    ("style", "variables", "shown"),
    [
        ("deepseek v3.1", {"enable_thinking": True}, "<think>"),
        ("harmony", {"enable_thinking": False}, "low"),
        ("harmony", {"reasoning_effort": "xhigh"}, "^high"),
        ("mistral 4", {"enable_thinking": True, "reasoning_effort": "medium"}, "]high"),
        ("nemotron", {"enable_thinking": False}, "/no_think"),
    ],
)
def test_the_switch_for_reasoning_reaches_each_template(walker, style, variables, shown):
    assert shown in "^" + walker(style).prompt_text([USER], template_variables=variables)
    assert shown not in "^" + walker(style).prompt_text([USER])


def test_kimis_ids_have_the_name_and_count_on_through_a_conversation(walker):
    walker, history = walker("kimi"), [USER, *turn(("f", {}), ("clock", {})), *turn(("clock", {}))]
    text = walker.prompt_text(history, tools=tools_with({}))
    assert [text.count(f"functions.{call}") for call in ("f:0", "clock:1", "clock:2")] == [2, 2, 2]
    parser = MessageParser(walker.prompt(messages=history, tools=tools_with({})).layout)
    parts = parser.feed(written(walker, "kimi", [("f", {}), ("f", {})], tools_with({})), ended=True)
    assert [part.call_id for part in parts if part.kind == "call"] == ["functions.f:3", "functions.f:4"]


def test_gemma_is_given_a_turn_where_its_template_begins_none(walker):
    calls = walker("gemma").prompt().layout.calls
    assert calls.complete_prompt("<tool_response|>So.<turn|>\n") == "<tool_response|>So.<turn|>\n<|turn>model\n"
    assert calls.complete_prompt("<turn|>\n<|turn>model\n") == "<turn|>\n<|turn>model\n"
