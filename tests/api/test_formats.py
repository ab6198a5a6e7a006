"""Each family's reasoning and calls through all three APIs, with the official clients, from an engine that recites."""

import contextlib
import json

import pytest

from support.calls import written
from support.chats import HI, TOOLS, calls_of
from support.formats import FAMILIES
from support.reciting import RecitingApi

CALL = ("weather", {"city": "Łódź", "days": 2})
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": tool["name"], "input_schema": tool.get("parameters")} for tool in FLAT_TOOLS]


class Clients(RecitingApi):
    def __init__(self, folder, style, as_tokens, stack):
        super().__init__(folder, style, as_tokens, stack)
        self.family = FAMILIES[style]

    def chats(self, messages=HI, **fields):
        """Whole, and streamed."""
        completions = self.openai.chat.completions
        yield completions.create(model="m", messages=messages, tools=TOOLS, **fields).choices[0]
        with completions.stream(model="m", messages=messages, extra_body={"tools": TOOLS}, **fields) as stream:
            yield list(stream) and stream.current_completion_snapshot.choices[0]

    def responses(self, items=HI):
        yield self.openai.responses.create(model="m", input=items, tools=FLAT_TOOLS)
        with self.openai.responses.stream(model="m", input=items, tools=FLAT_TOOLS) as stream:
            yield stream.get_final_response()

    def messages(self, messages=HI):
        fields = {"model": "m", "messages": messages, "tools": ANTHROPIC_TOOLS, "max_tokens": 500}
        yield self.claude.messages.create(**fields)
        with self.claude.messages.stream(**fields) as stream:
            yield stream.get_final_message()


@pytest.fixture
def connect(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda style, as_tokens: Clients(tmp_path, style, as_tokens, stack)


@pytest.mark.parametrize(
    ("style", "as_tokens"),
    [*((style, True) for style in FAMILIES), ("qwen", False), ("gemma", False), ("harmony", False)],
)
def test_a_call_and_the_turn_after_it(connect, style, as_tokens):
    api = connect(style, as_tokens)
    thoughts = ["Hm."] if api.family.thought else []
    api.engine.text = written(api.walker, style, [CALL], TOOLS) + api.family.end
    for choice in api.chats():
        message = choice.message
        assert (calls_of(message), message.content or "", choice.finish_reason) == ([CALL], "", "tool_calls")
        assert getattr(message, "reasoning_content", "") == "".join(thoughts)
    for response in api.responses():
        *reasoning, call = response.output
        assert ([item.content[0].text for item in reasoning], call.name, json.loads(call.arguments)) == (
            thoughts,
            *CALL,
        )
    for reply in api.messages():
        *thinking, use = reply.content
        assert ([block.thinking for block in thinking], use.name, use.input) == (thoughts, *CALL)
        assert (reply.stop_reason, reply.stop_sequence) == ("tool_use", None)
    for choice in api.chats(max_tokens=len(api.walker.tokenizer.encode(api.engine.text.partition("dź")[0]))):
        assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == ('{"city": "Łó', "length")

    api.engine.text = f"{api.family.thought}{api.family.answer_opener}Fine.<|stop|>"
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sun"}
    assert [choice.message.content for choice in api.chats([*HI, message.model_dump(), result])] == ["Fine."] * 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    assert [one.output_text for one in api.responses([*HI, *response.output, result])] == ["Fine."] * 2
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "sun"}]}
    history = [*HI, {"role": "assistant", "content": reply.content}, result]
    assert [one.content[-1].text for one in api.messages(history)] == ["Fine."] * 2


def in_each_place(part):
    """Of a request where content may stand."""
    user = [{"role": "user", "content": [{"type": "text", "text": "See"}, part]}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [part]}
    yield from ((path, {"messages": user}) for path in ("/v1/chat/completions", "/tokenize", "/v1/messages"))
    yield "/v1/chat/completions", {"messages": [{"role": "tool", "content": [part]}]}
    yield "/v1/responses", {"input": user}
    yield "/v1/responses", {"input": [{"type": "function_call_output", "call_id": "1", "output": [part]}]}
    yield "/v1/messages", {"messages": [{"role": "user", "content": [result]}]}
    yield "/v1/messages/count_tokens", {"messages": HI, "system": [part]}


def test_pictures_sound_and_film_are_refused_by_name(connect):
    http = connect("gemma", True).http
    kinds = "image_url", "input_image", "image", "input_audio", "audio_url", "video_url", "video", "file", "document"
    asked = [(*place, kind) for kind in kinds for place in in_each_place({"type": kind, kind: {"url": "data:,"}})]
    asked += [("/v1/chat/completions", {"messages": [{**HI[0], key: ["AA=="]}]}, key) for key in ("images", "audio")]
    for path, body, kind in asked:
        response = http.post(path, json={"max_tokens": 1, **body})
        assert response.status_code == 400
        assert kind in (problem := response.json()["error"]["message"])
        assert problem.endswith("is not supported")


def test_a_stop_string_is_not_looked_for_inside_a_marker(connect):
    api = connect("harmony", True)
    api.engine.text = f"{api.family.thought}{api.family.answer_opener}The end."
    assert [choice.message.content for choice in api.chats(stop=["|", "end"])] == ["The "] * 2
