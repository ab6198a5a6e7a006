"""Reasoning, content and calls, in every format and however the text is cut into pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.api.writer import Blocks
from baton.text.calls.known import call_format
from baton.text.calls.shared.types import ArgumentTypes
from baton.text.message import Layout, MessageParser
from baton.text.reasoning import start_after
from support.chats import TEMPLATES

A, B = '{"name": "a", "arguments": {"x": "}\\"]"}}', '{"name": "b", "arguments": {}}'
CALL_A, CALL_B = ("a", '{"x": "}\\"]"}'), ("b", "{}")


def parse(style, pieces, tools=("a", "b"), parallel=True):
    template = TEMPLATES[style]
    start = start_after(template, "<think>\n" if style == "always thinking" else "")
    parser = MessageParser(Layout(start, call_format(template), dict.fromkeys(tools, ArgumentTypes({})), parallel))
    parts = [part for piece in pieces for part in parser.feed(piece, ended=False)] + parser.feed("", ended=True)
    return [(block.name if block.kind == "call" else block.kind, block.text) for block in Blocks.of(parts)]


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        ("hermes", " plain <tool text \n", None),
        ("hermes", f"Hm.\n<tool_call>\n{A}\n</tool_call>\n<tool_call>{B}", [("content", "Hm."), CALL_A, CALL_B]),
        ("hermes", f"<tool_call>{A}</tool_call> {{done}}", [CALL_A, ("content", "{done}")]),
        ("hermes", '<tool_call>{"arguments": {"x": [1]}, "name": "a"}</tool_call>', [("a", '{"x": [1]}')]),
        ("hermes", '<tool_call>{"name": "b"}</tool_call>', [CALL_B]),
        ("hermes", '<tool_call>{"name": "b", "arguments": null}</tool_call>', [CALL_B]),
        ("hermes", '<tool_call>{"name": "a", "arguments": "{\\"x\\": 1}"}</tool_call>', [("a", '{"x": 1}')]),
        ("hermes", '<tool_call>{"name": "b", "arguments": {}\n</tool_call>', [CALL_B]),
        ("hermes", '<tool_call>{"name": "a", "arguments": {"x": "cut', [("a", '{"x": "cut')]),
        ("hermes", f"<tool_call>{B}}}\n</tool_call>", [CALL_B]),
        ("hermes", '<tool_call>{"name": "a", "arguments": {"x": [1</tool_call>', [("a", '{"x": [1')]),
        ("hermes", "Write <tool_call> to call.", None),
        ("hermes", '<tool_call>{"name": "\\ud800"}', None),
        ("hermes", '<tool_call>{"na', None),
        ("hermes", "<think>\nHm.\n</think>\n\nYes.", [("reasoning", "Hm."), ("content", "Yes.")]),
        ("hermes", f"<think>\n\n</think>\n\n<tool_call>{B}</tool_call>", [CALL_B]),
        ("hermes", "<think>on and </thi", [("reasoning", "on and </thi")]),
        ("hermes", "No <think>here</think>", None),
        ("always thinking", "Hm.</think>Yes.", [("reasoning", "Hm."), ("content", "Yes.")]),
        ("granite 3", f"<|tool_call|>[{A}, {B}]", [CALL_A, CALL_B]),
        ("mistral", f"So[TOOL_CALLS] [{A}, {B}]", [("content", "So"), CALL_A, CALL_B]),
        ("mistral 3", f"[TOOL_CALLS]a[ARGS]{CALL_A[1]}[TOOL_CALLS]b[CALL_ID]123[ARGS]", [CALL_A, CALL_B]),
        ("llama 3", f'{A}; {{"type": "function", "name": "b", "parameters": {{}}}}', [CALL_A, CALL_B]),
        ("llama 3", '{"name": "Ada", "parameters": {}}', None),
        ("llama 3", '{"age": 3, "name": "a"}', None),
        ("llama 3", f" See {A}", None),
    ],
)
def test_replies(style, text, expected):
    assert parse(style, [text]) == parse(style, text) == (expected or [("content", text)])


def test_markers_mean_nothing_without_tools():
    assert parse("hermes", [f"<tool_call>{A}"], tools=()) == [("content", f"<tool_call>{A}")]


def test_one_call_at_most_if_so_asked():
    assert parse("mistral", [f"[TOOL_CALLS][{A}, {B}]"], parallel=False) == [CALL_A]


FRAGMENTS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", A, B, '"name"', '"a"']


@given(style=st.sampled_from(list(TEMPLATES)), pieces=st.lists(st.sampled_from([*FRAGMENTS, *'{}[]",:;\\ \nx<'])))
def test_any_text_parses_the_same_in_any_pieces(style, pieces):
    text = "".join(pieces)
    assert parse(style, [text]) == parse(style, pieces) == parse(style, text)


TEXT = st.text('ab"\\{}[]</é', max_size=6)
JSON = st.recursive(st.none() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6)


@given(arguments=st.dictionaries(TEXT, JSON, max_size=3), indent=st.sampled_from([None, 1]))
def test_arguments_come_through_untouched(arguments, indent):
    written = json.dumps(arguments, indent=indent)
    assert parse("hermes", f'<tool_call>{{"name": "a", "arguments": {written}}}</tool_call>') == [("a", written)]
