"""Requests in the shapes of Codex's and the Agents SDK's."""

import contextlib
import json
import re

import llguidance
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from baton.api.responses.lark import as_regex
from baton.api.responses.tools import Toolbox, free_text
from support.calls import written
from support.chats import HI, WEATHER_SCHEMA
from support.reciting import RecitingApi, call
from support.walkers import Walker

EDITS = r"""
// One or more edits, between two lines.
start: "BEGIN" LF edit+ "END" LF?
edit: "new " path LF ("+" /.*/ LF -> line)+
    | "drop "i path LF
path: /[a-z.\/]+/
%import common.LF
"""
EDIT = 'BEGIN\nnew a/b.py\n+print("é\\n")\n+\nDROP c\nEND'
SHELL = {
    "type": "function",
    "name": "shell",
    "strict": False,
    "parameters": {"properties": {"line": {"type": "string"}}},
}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": EDITS}}
WEATHER = {"type": "function", "name": "weather", "description": "Forecasts.", "parameters": WEATHER_SCHEMA}
SKY = {"type": "namespace", "name": "sky", "description": "All about the sky.", "tools": [WEATHER]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
EVENT = TypeAdapter(ResponseStreamEvent)
HOSTED = [{"type": "web_search", "external_web_access": False}, {"type": "image_generation"}]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield RecitingApi(tmp_path_factory.mktemp("hermes"), "hermes", True, stack)


def ask(api, reply="Fine.", **fields):
    api.will_say(reply)
    return api.openai.responses.create(**{"model": "m", "input": "Hi", **fields})


def said(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


def test_codexs_prompts_only_grow_over_each_kind_of_tool(api):
    def next_turn(reply, output_type, **output):
        stream = ask(
            api,
            reply,
            input=history,
            tools=[SHELL, PATCH, SEARCH, *HOSTED],
            stream=True,
            store=False,
            reasoning={"summary": "auto"},
            include=["reasoning.encrypted_content"],
            prompt_cache_key="1",
            text={"verbosity": "low"},
            extra_body={"client_metadata": {"turn_id": str(len(history))}},
        )
        events[:] = [EVENT.validate_python(event.to_dict()) for event in stream]
        items = [event.item for event in events if event.type == "response.output_item.done"]
        assert items == events[-1].response.output
        assert api.prompt.startswith(prompts[-1])
        prompts.append(api.prompt)
        history.extend([*items, {"type": output_type, "call_id": items[-1].call_id, **output}])
        return items[-1]

    history = [said("developer", "Be of use."), said("developer", "A", "B"), said("user", "Here."), said("user", "Go")]
    prompts, events = [""], []
    found = SKY | {"tools": [WEATHER | {"defer_loading": True}]}
    search = next_turn("<think>Which?</think>" + call("tool_search", query="sky"), "tool_search_output", tools=[found])
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "sky"})
    weather = next_turn(call("sky__weather", city="Oslo", days=1), "function_call_output", output="Rain.")
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")
    patch = next_turn(call("patch", input=EDIT), "custom_tool_call_output", output="Patched.")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", EDIT)
    assert [event.delta for event in events if event.type.endswith(".delta")] == [EDIT]
    next_turn(call("shell", line="ls"), "function_call_output", output="")
    assert [tool.type for tool in events[-1].response.tools] == ["function", "custom", "tool_search"]
    shown = r'drop.*Be of use.*Which\?.*"query".*about the sky.*"sky__weather", "arg.*Rain\..*"input": "BEGIN.*Patched'
    assert re.search(shown, api.prompt, re.DOTALL)
    assert not re.search("web_search|image_generation", api.prompt)


def test_tools_in_a_namespace_can_be_chosen_and_need_no_search(api):
    tools = [SKY | {"tools": [WEATHER | {"defer_loading": True}]}, {"type": "tool_search"}, WEATHER]
    choice = {"type": "function", "namespace": "sky", "name": "weather"}
    offers = {"tools": tools}, {"input": [{"type": "additional_tools", "role": "developer", "tools": tools}, *HI]}
    for fields in offers:
        (item,) = ask(api, call("sky__weather"), tool_choice=choice, **fields).output
        assert (item.namespace, item.name, api.prompt.count("Forecasts.")) == ("sky", "weather", 2)


def test_text_after_a_call_stays_in_its_turn(api):
    first = ask(api, f"One.{call('shell')}Two.", tools=[SHELL])
    result = {"type": "function_call_output", "call_id": "1", "output": "Three."}
    ask(api, input=[*HI, *first.output, result])
    assert re.search(r"<\|assistant\|>One\.\nTwo\.<tool_call>[^<]*</tool_call><\|end\|><\|tool\|>", api.prompt)


def test_all_of_a_turns_reasoning_is_kept(api):
    whole = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "A"}]}
    summed_up = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "B"}]}
    ask(api, input=[*HI, whole, summed_up, said("assistant", "C"), *HI])
    assert "<think>A\nB</think>C" in api.prompt


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"tools": [{"type": "local_shell"}]}, "'local_shell' is not supported"),
        ({"tools": HOSTED, "tool_choice": {"type": "image_generation"}}, "'image_generation' is not supported"),
        ({"input": [{"type": "computer_call_output", "output": {}}]}, "'computer_call_output' is not supported"),
        ({"tools": [SKY, WEATHER | {"name": "sky__weather"}]}, "the same name, 'sky__weather'"),
        ({"tools": [SKY | {"tools": [SKY]}]}, "'namespace' is not supported"),
        ({"tools": [SKY | {"tools": 1}]}, "a namespace needs"),
        ({"tools": [SKY | {"tools": [{"name": str(n)} for n in range(1025)]}]}, "the limit of 1024"),
        ({"tools": [PATCH | {"format": {"type": "grammar", "syntax": "ebnf"}}]}, "lark or regex"),
    ],
)
def test_refusals(api, fields, problem):
    response = api.http.post("/v1/responses", json={"input": "Hi", "stream": True, **fields})
    assert (response.status_code, problem in response.json()["error"]["message"]) == (400, True)


def test_an_overflow_fails_a_stream_as_codex_expects(api):
    body = {"input": "\1" * 5000}
    assert api.http.post("/v1/responses", json=body).json()["error"]["code"] == "context_length_exceeded"
    response = api.http.post("/v1/responses", json=body | {"stream": True})
    events = list(map(json.loads, re.findall("data: (.*)", response.text)))
    assert [event["type"] for event in events] == ["response.created", "error", "response.failed"]
    failed = events[-1]["response"]
    assert (response.status_code, failed["status"], failed["error"]["code"]) == (
        200,
        "failed",
        "context_length_exceeded",
    )
    with pytest.raises(openai.APIError, match=r"^prompt is too long"):
        list(ask(api, stream=True, **body))


def test_truncation_drops_the_oldest_turns(api):
    history = [said(role, f"{role} {n} " + "\1" * 500) for n in range(6) for role in ("user", "assistant")][:-1]
    response = ask(api, input=history, instructions="Be of use.", truncation="auto", max_output_tokens=100_000)
    assert (response.output_text, response.truncation) == ("Fine.", "auto")
    assert re.match(r"<\|system\|>Be of use\.<\|end\|><\|user\|>user [1-4] .*user 5", api.prompt)


@pytest.mark.parametrize("style", ["hermes", "qwen"])
def test_a_free_form_tools_grammar_is_enforced(tmp_path, style):
    def allows(form, text):
        tools = Toolbox([PATCH | {"format": form}], []).for_chat()
        arguments = {"input": text}
        reply = (
            call("patch", **arguments) if style == "hermes" else written(walker, style, [("patch", arguments)], tools)
        )
        return walker.allows(reply, tools=tools)

    walker, date = Walker(tmp_path, style, True), {"type": "grammar", "syntax": "regex", "definition": r"\d\d-\d\d|now"}
    assert [allows(PATCH["format"], text) for text in (EDIT, EDIT.replace("+", "-"), f"So: {EDIT}")] == [1, 0, 0]
    assert [allows(date, text) for text in ("12-24", "now", "12-24 now")] == [1, 1, 0]


SUMS = """
start: term (("+" | "*") term)*
?term: INT | "(" NAME ")"
NAME: /[a-z]/i{1,3}
%import common.INT
%ignore " "
"""
ROW = r"""
start: ["-"] N "," [WORDS] "\"\n" # A comment.
%import common.NUMBER -> N
WORDS: WORD "." WS
%import common (WORD, WS)
"""


@pytest.mark.parametrize(("grammar", "text"), [(EDITS, EDIT), (SUMS, "12 +( aBc )*3"), (ROW, '-1.5e3,ab. "\n')])
def test_a_grammars_regex_agrees_with_llguidance(grammar, text):
    pattern = re.compile(as_regex(grammar), re.ASCII)
    tokenizer = llguidance.LLTokenizer("byte")
    # Each with a character left out or doubled. llguidance ignores nothing at either end.
    near = {
        one.strip(" ") for at in range(len(text)) for one in (text[:at] + text[at + 1 :], text[: at + 1] + text[at:])
    }
    start = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    taken = {
        one for one in near if (way := start.deep_copy()).consume_tokens(list(one.encode())) and way.is_accepting()
    }
    assert set() < taken == set(filter(pattern.fullmatch, near)) < near


def test_a_grammar_that_is_no_regex_is_only_shown(api):
    doubling = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"'
    for grammar in ('start: "(" start ")" |', doubling, "start: missing", "start: " + "(" * 5000, "", "%import"):
        assert as_regex(grammar) is None
    assert [as_regex(f"start: /{one}/") is None for one in ("a(?!b)", r"a\b", r"a\\b", r"\(?=")] == [1, 1, 0, 0]
    tool = PATCH | {"format": PATCH["format"] | {"definition": 'start: "(" start ")" |'}}
    assert ask(api, call("patch", input="(())"), tools=[tool]).output[0].input == "(())"
    assert 'start: \\"(\\" start' in api.prompt


@pytest.mark.parametrize("as_ascii", [False, True])
def test_free_text_survives_any_cut(as_ascii):
    text = 'a"\\u\n\1é🦜"}'
    arguments = json.dumps({"input": text}, ensure_ascii=as_ascii)
    assert {free_text(arguments[:cut]) for cut in range(len(arguments) + 1)} == {text[:n] for n in range(len(text) + 1)}
