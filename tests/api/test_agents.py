"""Reasoning and tool calls through all three APIs, with the official clients, on one worker and through a handoff."""

import json

import anthropic
import openai
import pytest
import transformers
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from baton import LLM
from support.chats import CLOCK, HI, TOOLS, WEATHER, WEATHER_SCHEMA, calls_of, write_reciter
from support.engines import HANDOFF_FLAGS, Server

SCRIPT = [
    *("<think>", "\nThey want", " weather.\n", "</think>", "\n\nLet me", " look.\n", "<tool_call>"),
    *('\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Łó', 'dź", "days": 2}}\n', "</tool_call>"),
    *("\n<tool_", 'call>{"name": "clock"}</tool', "_call>"),
]
CALLS = [("weather", {"city": "Łódź", "days": 2}), ("clock", {})]
THOUGHT, TEXT = "They want weather.", "Let me look."
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "<b>é</b>", "input_schema": WEATHER_SCHEMA}, {"name": "clock"}]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), "hermes", SCRIPT)


@pytest.fixture(scope="module", params=[[], HANDOFF_FLAGS], ids=["one worker", "handoff"])
def server(request, reciter, plants):
    with Server(reciter, *request.param, "--sse-keep-alive-interval", 0.05, env=plants.env) as server:
        yield server


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=str(server.http.base_url), api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def next_turn_tokens(reciter):
    """What transformers makes of the conversation once both calls have been answered."""

    def tokens(ids):
        calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
        reply = {"role": "assistant", "content": TEXT, "reasoning_content": THOUGHT, "tool_calls": calls}
        results = [{"role": "tool", "tool_call_id": call_id, "content": "fine"} for call_id in ids]
        messages = [{"role": "system", "content": "Help."}, *HI, reply, *results]
        tokenizer = transformers.AutoTokenizer.from_pretrained(reciter)
        return tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, return_dict=False)

    return tokens


def chat(server, messages=HI, **fields):
    return server.openai.chat.completions.create(model="m", messages=messages, **{"tools": TOOLS, **fields})


def test_chat(server, next_turn_tokens):
    reply = chat(server)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == (THOUGHT, THOUGHT, TEXT)
    assert (calls_of(message), reply.choices[0].finish_reason) == (CALLS, "tool_calls")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
    ids = [call.id for call in message.tool_calls]
    assert len(set(ids)) == 2
    results = [{"role": "tool", "tool_call_id": call_id, "content": "fine"} for call_id in ids]
    history = [{"role": "developer", "content": "Help."}, *HI, message.model_dump(), *results]
    expected = next_turn_tokens(ids)
    assert server.http.post("/tokenize", json={"messages": history, "tools": TOOLS}).json()["tokens"] == expected
    assert chat(server, history).usage.prompt_tokens == len(expected)


def test_chat_fragments_join_to_the_plain_reply(server):
    plain = chat(server).choices[0].message
    with server.openai.chat.completions.stream(
        model="m", messages=HI, tools=[], extra_body={"tools": TOOLS}, n=2
    ) as stream:
        fragments = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        choices = stream.get_final_completion().choices
    assert len(fragments) >= 2 * 4
    assert [choice.finish_reason for choice in choices] == ["tool_calls"] * 2
    for message in (choice.message for choice in choices):
        assert (message.reasoning_content, message.content) == (THOUGHT, TEXT)
        assert [call.function.arguments for call in message.tool_calls] == [
            c.function.arguments for c in plain.tool_calls
        ]


def test_tool_choice(server):
    assert chat(server, tool_choice="none").choices[0].message.content == "".join(SCRIPT[4:]).lstrip()
    assert calls_of(chat(server, parallel_tool_calls=False).choices[0].message) == CALLS[:1]
    for choice in (CLOCK, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}):
        message = chat(server, tool_choice=choice, parallel_tool_calls=False).choices[0].message
        assert (message.reasoning, message.content, calls_of(message)) == (THOUGHT, None, CALLS[1:])
    cut = chat(server, max_tokens=10).choices[0]
    assert (cut.message.tool_calls[0].function.arguments, cut.finish_reason) == ('{"city": "Łó', "length")


@pytest.mark.parametrize("switch", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_thinking_can_be_switched_off(server, switch):
    message = chat(server, tools=None, extra_body={**switch, "guided_choice": ["yes"]}).choices[0].message
    assert (message.content, message.model_extra) == ("yes", {})


def test_responses(server, next_turn_tokens):
    create, fields = server.openai.responses.create, {"model": "m", "instructions": "Help.", "tools": FLAT_TOOLS}
    plain = create(input="Hi", **fields)
    Response.model_validate(plain.to_dict())
    with server.openai.responses.stream(input=HI, **fields) as stream:
        list(stream)
        streamed = stream.get_final_response()
    for response in (plain, streamed):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", THOUGHT, TEXT)
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    validate = TypeAdapter(ResponseStreamEvent).validate_python
    events = [validate(event.to_dict()) for event in create(input="Hi", stream=True, **fields)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta") == "".join(
        c.arguments for c in calls
    )

    ids = [call.call_id for call in calls]
    results = [{"type": "function_call_output", "call_id": call_id, "output": "fine"} for call_id in ids]
    assert create(input=[*HI, *streamed.output, *results], **fields).usage.input_tokens == len(next_turn_tokens(ids))
    named = create(input="Hi", tool_choice={"type": "function", "name": "clock"}, **fields)
    assert (named.output[-1].name, named.tool_choice.to_dict()) == ("clock", {"type": "function", "name": "clock"})
    cut = create(input="Hi", max_output_tokens=5, **fields)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "Let me")
    shaped = create(
        model="m", input="Hi", text={"format": {"type": "json_schema", "name": "n", "schema": {"const": 7}}}
    )
    assert shaped.output_text == "7"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "computer"}]}, "computer"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
    ],
)
def test_responses_refuses_by_name(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=f"{named}.* is not supported"):
        server.openai.responses.create(model="m", **{"input": "Hi", **fields})


def test_messages(claude, next_turn_tokens):
    fields = {"model": "m", "system": [{"type": "text", "text": "Help."}], "tools": ANTHROPIC_TOOLS}
    plain = claude.messages.create(messages=HI, max_tokens=8000, **fields)
    anthropic.types.Message.model_validate(plain.to_dict())
    with claude.messages.stream(messages=HI, max_tokens=100, **fields) as stream:
        assert "".join(stream.text_stream) == TEXT
        streamed = stream.get_final_message()
    count = claude.messages.count_tokens(messages=HI, **fields).input_tokens
    for message in (plain, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, [(call.name, call.input) for call in calls]) == (THOUGHT, TEXT, CALLS)
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(SCRIPT) + 1)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens > 0

    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": [{"type": "text", "text": "fine"}]} for c in calls
    ]
    history = [*HI, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": results}]
    expected = next_turn_tokens([call.id for call in calls])
    assert claude.messages.count_tokens(messages=history, **fields).input_tokens == len(expected)
    named = claude.messages.create(messages=HI, max_tokens=200, tool_choice={"type": "tool", "name": "clock"}, **fields)
    assert [block.type for block in named.content] == ["thinking", "tool_use"]
    assert named.content[1].name == "clock"


def test_how_messages_end(claude):
    def ask(messages=HI, **fields):
        message = claude.messages.create(model="m", messages=messages, **{"max_tokens": 100, **fields})
        return message.content[-1].text, message.stop_reason, message.stop_sequence

    assert ask(stop_sequences=["never", "e lo"]) == ("Let m", "stop_sequence", "e lo")
    assert ask(max_tokens=5) == ("Let me", "max_tokens", None)
    assert ask(output_config={"format": {"type": "json_schema", "schema": {"const": 7}}}) == ("7", "end_turn", None)
    assert ask([*HI, {"role": "assistant", "content": "\n\nLet me"}], max_tokens=1)[0] == " look.\n"


def test_a_budget_cuts_thinking_short(claude):
    message = claude.messages.create(
        model="m", messages=HI, max_tokens=9, thinking={"type": "enabled", "budget_tokens": 1}
    )
    assert message.content[0].thinking == "They want"


def test_no_tokens_asks_for_the_prompt_to_be_cached(claude):
    fields = {"model": "m", "messages": HI, "system": "Keep this in mind. " * 9}
    warming = claude.messages.create(max_tokens=0, **fields)
    with claude.messages.stream(max_tokens=0, **fields) as stream:
        again = stream.get_final_message()
    for message in (warming, again):
        assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert again.usage.cache_read_input_tokens > warming.usage.cache_read_input_tokens + 30


@pytest.mark.parametrize(
    ("path", "sign_of_life", "end"),
    [
        ("/v1/completions", ": keep-alive", "data: [DONE]"),
        ("/v1/chat/completions", ": keep-alive", "data: [DONE]"),
        ("/v1/messages", "event: ping", "event: message_stop"),
        ("/v1/responses", "event: response.in_progress", "event: response.completed"),
    ],
)
def test_a_stream_that_waits_is_kept_alive(server, plants, path, sign_of_life, end):
    body = {"messages": HI, "input": "Hi", "max_tokens": 99, "stream": True}
    body |= {"prompt": "Hi"} if path == "/v1/completions" else {}
    plants.turn_on("hold-step-from-0")
    with server.http.stream("POST", path, json=body) as response:
        lines, seen = response.iter_lines(), []
        try:
            while seen.count(sign_of_life) < 2:
                seen.append(next(lines))
        finally:
            plants.clear()
        assert end in list(lines)


def test_messages_errors_have_anthropics_shape(claude):
    with pytest.raises(anthropic.BadRequestError, match="'image' is not supported") as caught:
        claude.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": [{"type": "image"}]}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.count_tokens(model="other", messages=HI)


@pytest.mark.parametrize(
    ("style", "script"),
    [
        ("llama 3", ["<|python_tag|>", '{"name": "weather", ', '"parameters": {"days": 2}}']),
        ("mistral", ["[TOOL_CALLS]", ' [{"name": "weather", ', '"arguments": {"days": 2}}]']),
    ],
)
def test_other_formats_from_python(tmp_path, style, script):
    with LLM(write_reciter(tmp_path, style, script)) as llm:
        (reply,) = llm.chat(HI, tools=[WEATHER])
        (call,) = reply.tool_calls
        assert (reply.text, call["function"]) == ("", {"name": "weather", "arguments": '{"days": 2}'})
        assert (len(call["id"]) == 9) == (style == "mistral")
        result = {"role": "tool", "tool_call_id": call["id"], "content": "fine"}
        (again,) = llm.chat([*HI, {"role": "assistant", "tool_calls": [call]}, result], tools=[WEATHER])
        assert len(again.prompt_token_ids) > len(reply.prompt_token_ids) + 20
