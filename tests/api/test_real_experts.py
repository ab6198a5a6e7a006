"""A published model with experts calls tools for the `openai` client, through a handoff. It downloads 2.5 GB."""

import os

import huggingface_hub
import pytest

from support.chats import calls_of
from support.engines import Server

pytestmark = [
    pytest.mark.skipif(os.environ.get("BATON_TEST_LARGE") != "1", reason="needs BATON_TEST_LARGE=1"),
    pytest.mark.timeout(900),
]
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "Get the current weather in a city", city="string"),
    tool("add", "Add two numbers", a="integer", b="integer"),
]


@pytest.fixture(scope="module")
def ask():
    # Before the server, which the tests give less time to start than a download may take.
    huggingface_hub.snapshot_download(MODEL)
    with Server(MODEL, "--prefill", 1, "--decode", 1, "--max-model-len", 4096) as server:

        def ask(question, *later, streamed=False, tools=TOOLS, **fields):
            messages = [{"role": "user", "content": question}, *later]
            fields |= {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 80}
            if not streamed:
                return server.openai.chat.completions.create(tools=tools, **fields)
            with server.openai.chat.completions.stream(extra_body={"tools": tools}, **fields) as stream:
                return stream.get_final_completion()

        yield ask


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("tool_choice", ["auto", "required", {"type": "function", "function": {"name": "add"}}])
def test_it_calls_a_tool(ask, tool_choice, streamed):
    (choice,) = ask("Add 1234 and 4321.", tool_choice=tool_choice, streamed=streamed).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("add", {"a": 1234, "b": 4321})], "tool_calls")
    assert not choice.message.content


def test_it_calls_strict_tools_in_parallel_and_only_if_it_needs_them(ask):
    tools = [one | {"function": one["function"] | {"strict": True}} for one in TOOLS]
    message = ask("What's the weather in Oslo and in Rome?", tools=tools).choices[0].message
    assert calls_of(message) == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"})]
    assert ask("Hello, who are you?", tools=tools).choices[0].finish_reason == "stop"


def test_it_answers_from_the_result_with_its_prompt_cached(ask):
    first = ask(question := "What is the weather in Paris?")
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"celsius": 17, "sky": "rain"}'}
    second = ask(question, message.model_dump(), result)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32
