"""Requests in the shape of Claude Code's, and the rest of what the anthropic package's types allow."""

import contextlib
import re
import typing

import anthropic
import pytest
from anthropic.types import beta

from support.chats import HI, WEATHER_SCHEMA
from support.reciting import RecitingApi, call

SEARCH = {"name": "Find", "description": "Loads tools.", "input_schema": {"type": "object"}}
WEATHER = {"name": "weather", "description": "Forecasts.", "input_schema": WEATHER_SCHEMA}
DEFERRED = WEATHER | {"defer_loading": True}
REFERENCE = {"type": "tool_reference", "name": "weather"}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield RecitingApi(tmp_path_factory.mktemp("hermes"), "hermes", True, stack)


def ask(api, messages=HI, reply="Fine.", **fields):
    api.will_say(reply)
    return api.claude.beta.messages.create(model="m", messages=messages, max_tokens=200, extra_body=fields)


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def result(*blocks, **fields):
    return turn("user", {"type": "tool_result", "tool_use_id": "1", "content": list(blocks), **fields})


def test_claude_codes_prompts_only_grow_while_it_loads_a_tool(api):
    def next_turn(number, tools, reply):
        api.will_say(reply)
        header = text(f"x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=0000{number};")
        with api.claude.beta.messages.stream(
            model="m",
            max_tokens=32000,
            system=[header, text("Be of use.") | {"cache_control": {"type": "ephemeral"}}],
            messages=history,
            tools=tools,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            metadata={"user_id": "{}"},
        ) as stream:
            history.append(turn("assistant", *(content := stream.get_final_message().content)))
        prompts.append(api.prompt)
        return content[-1]

    history, prompts = [*HI, turn("system", text("The folder is empty."))], []
    placeholder = {"name": "Placeholder", "input_schema": {}, "defer_loading": True}
    next_turn(1, [SEARCH, placeholder], "<think>Which tool?</think>" + call("Find", query="rain"))
    history.append(result({"type": "tool_reference", "tool_name": "weather"}))
    use = next_turn(2, [SEARCH, DEFERRED, placeholder], call("weather", city="Oslo", days=1))
    history.append(result(text("Rain.")))
    assert next_turn(3, [SEARCH, DEFERRED, placeholder], "It rains.").text == "It rains."
    assert (use.name, use.input) == ("weather", {"city": "Oslo", "days": 1})
    assert prompts[1].startswith(prompts[0])
    assert prompts[2].startswith(prompts[1])
    assert re.search(r"<\|system\|>Be of use.*empty.*Which tool.*Forecasts.*Oslo.*Rain\.", prompts[2])
    assert not re.search("billing|Placeholder", prompts[2])


def test_a_billing_line_is_dropped_wherever_a_gateway_leaves_it(api):
    ask(api, system="Rules.\nx-anthropic-billing-header: cch=1;\nQuote x-anthropic-billing-header: to me.")
    assert api.prompt.startswith("<|system|>Rules.\nQuote x-anthropic-billing-header: to me.<")


def test_a_deferred_tool_is_listed_if_nothing_else_would_load_it(api):
    hosted_search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    for fields in (
        {"tools": [hosted_search, DEFERRED]},
        {"tools": [DEFERRED], "tool_choice": REFERENCE | {"type": "tool"}},
    ):
        assert ask(api, reply=call("weather"), **fields).content[0].name == "weather"
        assert "Forecasts." in api.prompt.partition("<|user|>")[0]
        assert "bm25" not in api.prompt


def test_system_turns_add_and_remove_tools(api):
    inline = {"type": "tool_definition", "definition": WEATHER | {"input_examples": [{"city": "Łódź"}]}}
    added = [*HI, turn("system", {"type": "tool_addition", "tool": inline})]
    assert ask(api, added, call("weather"), tools=[SEARCH]).stop_reason == "tool_use"
    assert re.search(r"<\|user\|>Hi.*Forecasts.*Example input.*Łódź", api.prompt)
    removed = [*added, turn("system", {"type": "tool_removal", "tool": REFERENCE})]
    with pytest.raises(anthropic.BadRequestError, match="there are no tools"):
        ask(api, removed, tool_choice={"type": "any"})


def test_a_tool_is_defined_once_however_often_it_is_referred_to(api):
    ask(api, [result(*[{"type": "tool_reference", "tool_name": "weather"}] * 3)], tools=[SEARCH, DEFERRED])
    assert api.prompt.count("Forecasts.") == 1


def test_a_system_turn_may_set_the_effort_or_be_cleared(api):
    brief = turn("system", text("Be brief."), clear_at="next_user_message")
    ask(api, [*HI, brief])
    assert "Be brief." in api.prompt
    ask(
        api, [*HI, brief, *HI, {"role": "system", "output_config": {"effort": "none"}}], output_config={"effort": "low"}
    )
    assert api.prompt == "<|user|>Hi<|end|>" * 2 + "<|assistant|><think></think>\n"


def test_documents_and_search_results_are_text(api):
    plain = {"type": "document", "title": "A", "context": "B", "source": {"type": "text", "data": "C"}}
    blocks = {"type": "document", "source": {"type": "content", "content": [text("D")]}}
    found = {"type": "search_result", "title": "E", "source": "F", "content": [text("G")]}
    ask(api, [turn("user", plain, blocks, found), result(plain, blocks, found, status="failed")])
    assert api.prompt == "<|user|>{0}<|end|><|tool|>1Error: {0}<|end|><|assistant|>".format("\n".join("ABCDEFG"))


def type_names(union):
    hints = [typing.get_type_hints(member).get("type") for member in typing.get_args(union) if isinstance(member, type)]
    return {name for hint in hints for name in re.findall(r"'(\w+)'", str(hint))}


def test_every_other_block_and_tool_is_refused_by_name(api):
    served = {"text", "thinking", "redacted_thinking", "tool_use", "tool_result", "custom"}
    blocks = type_names(beta.BetaContentBlockParam) - served
    tools = {name for name in type_names(beta.BetaToolUnionParam) - served if "tool_search" not in name}
    assert min(len(blocks), len(tools)) > 15
    asked = [(name, {"messages": [turn("user", {"type": name, "content": {"type": "error"}})]}) for name in blocks]
    asked += [(name, {"tools": [{"type": name}]}) for name in tools]
    asked += [(name, {name: {"type": "any"}}) for name in ("thread", "compaction", "container")]
    asked += [("citations", {"messages": [turn("user", {"type": "document", "citations": {"enabled": True}})]})]
    for name, fields in [*asked, ("running", {"messages": [result(status="running")]})]:
        with pytest.raises(anthropic.BadRequestError, match=f"{name}.* is not supported"):
            ask(api, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_words_and_numbers_that_agents_look_for(api, stream):
    messages = [{"role": "user", "content": "\1" * 5000}]
    tokens = api.claude.messages.count_tokens(model="m", messages=messages).input_tokens
    for path in ("/v1/messages", "/v1/chat/completions"):
        response = api.http.post(path, json={"messages": messages, "max_tokens": 9, "stream": stream})
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(
            f"prompt is too long: {tokens} tokens > 4096 maximum. This model's maximum context length is 4096 tokens"
        )
