"""Tools, with templates that do not show them."""

import functools
import json

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from baton.api.writer import Blocks
from baton.text.calls.prompted import PROMPTED
from baton.text.conversation import Conversation, Message
from baton.text.message import MessageParser
from baton.text.tokenizer import Tokenizer
from support.calls import USER, turn
from support.chats import CLOCK, TEMPLATES, TOOLS, WEATHER, WEATHER_SCHEMA, prompter_for
from support.checkpoints import write_tokenizer
from support.formats import FAMILIES

SHOW = "<{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
EACH, LISTING = "{% for m in messages %}", "{{ tools | tojson if tools }}"
CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"


def alternating(first):
    turn = f"['user', 'assistant'][(loop.index0 - {first}) % 2]"
    return f"{{% if loop.index0 >= {first} and m.role != {turn} %}}{{{{ raise_exception('order') }}}}{{% endif %}}"


LACKING = {
    "prints any role": EACH + SHOW,
    "strict": EACH + alternating("(messages[0].role == 'system') | int") + SHOW,
    "strict, with no system turn": EACH + alternating(0) + SHOW,
    "skips other roles": "{% for m in messages if m.role in ('user', 'assistant') %}" + SHOW,
    "no tools": EACH + CALLS + SHOW,
    "tools only after a system turn": "{{ tools | tojson if messages[0].role == 'system' and tools }}"
    + (EACH + CALLS + SHOW),
    "no calls": LISTING + EACH + SHOW,
    "no results": LISTING + "{% for m in messages if m.role != 'tool' %}" + CALLS + SHOW,
    "unknown calls": LISTING + EACH + "{% for c in m.tool_calls %}@{{ c.function.arguments }}{% endfor %}" + SHOW,
}
SYSTEM = Message("system", "Help.")
OSLO = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture(scope="module")
def ask(folder):
    """A prompt's text and layout."""
    prompter = functools.cache(lambda template: prompter_for(Tokenizer(folder, template)))

    def ask(template, messages, **chat):
        prompt = prompter(template).chat_prompt(Conversation(messages=messages, **chat))
        return prompter(template).tokenizer.decode(prompt.tokens), prompt.layout

    return ask


@pytest.mark.parametrize("head", [[], [SYSTEM]], ids=["no system", "system"])
@pytest.mark.parametrize("name", LACKING)
def test_tools_calls_and_results_are_all_in_the_prompt_once(ask, name, head):
    calls = turn(("weather", {"city": "Oslo", "days": 2}), ("clock", {}), text="Remark.")
    history = [*head, USER, *calls, Message("user", "Hurry."), *turn(("clock", '{"cut sh'))]
    first, second, third = (ask(LACKING[name], history[: len(head) + end], tools=TOOLS)[0] for end in (1, 5, 7))
    for text in ("<b>é</b>", json.dumps(WEATHER_SCHEMA["properties"], ensure_ascii=False), '["city", "days"]', "clock"):
        assert first.count(text) == 1
    assert ("Help." in first) == bool(head)
    assert second.startswith(f'{first}Remark.\n{OSLO}\n{{"name": "clock", "arguments": {{}}}}<user>')
    for text in ("weather returned:\nresult 0", "clock returned:\nresult 1", "Hurry."):
        assert second.count(text) == 1
    assert third.startswith(second)
    assert "cut sh" in third


@pytest.mark.parametrize("name", LACKING)
def test_a_chat_without_tools_is_as_transformers_renders_it(ask, folder, name):
    turns = [("system", "Help."), ("user", "Hi"), ("assistant", OSLO), ("user", "So?")]
    turns = turns[name in ("strict, with no system turn", "skips other roles") :]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        chat_template=LACKING[name],
        add_generation_prompt=True,
        tokenize=False,
    )
    messages = [Message(*one) for one in turns]
    assert ask(LACKING[name], messages)[0] == expected
    assert ask(LACKING[name], messages, tools=TOOLS, tool_choice="none")[0] == expected


def test_past_calls_are_shown_when_no_tools_are_offered(ask):
    history = [USER, *turn(("weather", {"city": "Oslo", "days": 2}))]
    text, _ = ask(LACKING["strict"], history)
    assert text.startswith(f"<user>Hi<assistant>{OSLO}<user>The tool weather returned:\nresult 0")
    assert ask(LACKING["no tools"], history)[0].endswith("</tool_call><assistant><tool>result 0<assistant>")


def test_a_template_that_shows_everything_is_left_to_do_so(ask):
    plain = LISTING + EACH + "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}" + SHOW
    known = [text for style, text in TEMPLATES.items() if style != "none"] + [one.template for one in FAMILIES.values()]
    for template in [plain, *known]:
        assert ask(template, [USER], tools=TOOLS)[1].calls is not PROMPTED, template
    needy = "{{ raise_exception('who?') if not who }}" + TEMPLATES["hermes"]
    assert ask(needy, [USER], tools=TOOLS, template_variables={"who": "me"})[1].calls is not PROMPTED


@pytest.mark.parametrize("template", [LACKING["strict"], TEMPLATES["hermes"]])
def test_a_deferred_tool_can_be_called_and_does_not_change_the_prompt(ask, template):
    deferred = CLOCK | {"defer_loading": True}
    text, layout = ask(template, [USER], tools=[WEATHER, deferred])
    assert (text, list(layout.tools)) == (ask(template, [USER], tools=[WEATHER])[0], ["weather", "clock"])
    assert "clock" in ask(template, [USER], tools=[deferred])[0]


def parse(layout, pieces):
    parser = MessageParser(layout)
    parts = [part for piece in pieces for part in parser.feed(piece, ended=False)] + parser.feed("", ended=True)
    return [block.name if block.kind == "call" else block.text for block in Blocks.of(parts)]


TICK = '{"name": "clock"}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f" {OSLO}\n{TICK}", ["weather", "clock"]),
        (f"Let me see.\n\n{OSLO}\nWait.", ["Let me see.", "weather", "Wait."]),
        (f"So:\n```json\n{OSLO}\n```\n```\n{TICK}\n```", ["So:", "weather", "clock"]),
        (f"<tool_call>[{OSLO}, {TICK}]</tool_call>", ["weather", "clock"]),
        (f"So <tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{TICK}\n</tool_call>", ["So", "weather", "clock"]),
        (f"[{TICK}]", ["clock"]),
        (f"A call looks like {OSLO}.", None),
        (f'{{"step":\n  {OSLO}}}', None),
        ('```json\n{"name": "Ada", "arguments": {}}\n```\n', None),
        ("[1] a\n[2] b\n```c\nint f()\n{\n}\n```", None),
    ],
)
def test_what_models_write(ask, text, expected):
    _, layout = ask(LACKING["strict"], [USER], tools=TOOLS)
    assert parse(layout, [text]) == parse(layout, text) == (expected or [text])


@given(pieces=st.lists(st.sampled_from(["<tool_call>", "</tool_call>", "```", "json", TICK, '"name"', *'{}[]",: \n`'])))
def test_any_text_parses_alike_in_any_pieces_and_none_is_lost_without_a_call(ask, pieces):
    text, (_, layout) = "".join(pieces), ask(LACKING["strict"], [USER], tools=TOOLS)
    blocks = parse(layout, [text])
    assert blocks == parse(layout, pieces) == parse(layout, text)
    assert "clock" in blocks or "".join(blocks) == text


@pytest.mark.parametrize("before", ["", "So:\n", "```json\n[", f"{OSLO}\n"])
def test_a_strict_tool_is_enforced_wherever_it_is_called(walker, before):
    walker, tools = walker("none"), [WEATHER | {"function": WEATHER["function"] | {"strict": True}}, CLOCK]
    *_, call = (one for one in walker.walk(0, before + '{ "name":"weather"', tools=tools) if one.kind == "call")
    jsonschema.validate(json.loads(call.text), WEATHER_SCHEMA)
    assert walker.allows(f'{before}{{"name": "Ada"}} and more', tools=tools)
    for call in (OSLO.replace("2", "0"), '{"name": "weather"}', '{"arguments": {}, "name": "weather"}'):
        assert not walker.allows(before + call, tools=tools)
