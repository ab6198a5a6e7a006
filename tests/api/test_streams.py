"""The quick ways of a stream change nothing that a client sees."""

import asyncio
import contextlib
import json
import re

import pytest

from baton.api.app import create_app
from baton.api.guard import Keys
from baton.api.openai.replies import ChatWriter, CompletionWriter
from baton.core.request import Token, Update
from support.chats import HI, TOOLS
from support.reciting import RecitingApi, call


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield RecitingApi(tmp_path_factory.mktemp("hermes"), "hermes", True, stack)


@pytest.mark.parametrize(
    "usage", [{}, {"include_usage": True}, {"include_usage": True, "continuous_usage_stats": True}]
)
@pytest.mark.parametrize(
    ("path", "writer", "fields"),
    [
        ("/v1/completions", CompletionWriter, {"prompt": "Hi"}),
        ("/v1/chat/completions", ChatWriter, {"messages": HI, "tools": TOOLS}),
    ],
)
def test_a_chunk_of_text_alone_has_the_bytes_of_any_other(api, monkeypatch, path, writer, fields, usage):
    def stream():
        body = {"stream": True, "max_tokens": 200, "stream_options": usage, **fields}
        return re.sub(rb'"(id|created)":[^,]+', b"", api.http.post(path, json=body).raise_for_status().content)

    api.will_say(f'<think>Hm, "Łódź".</think>It is\u2028<b>cold. {call("weather", city="Łódź")}')
    quick = stream()
    monkeypatch.setattr(writer, "_only_text", lambda *_: None)
    assert quick == stream()


def test_ready_events_share_a_write_and_wait_for_nothing_but_a_slow_reader(api, monkeypatch):
    async def main():
        received, written, reading, updates = asyncio.Queue(), [], asyncio.Event(), asyncio.Future()

        async def send(message):
            written.append(message.get("body", b"").count(b"data: "))
            await reading.wait()

        async def after(tokens):
            for token in tokens:
                (await updates)(Update("only", [Token(token)], 0))
            written.clear()
            for _ in range(20):
                await asyncio.sleep(0)
            return written

        monkeypatch.setattr(api.engine, "submit", lambda _, on_update, *__: updates.set_result(on_update) or ["only"])
        received.put_nowait({"type": "http.request", "body": json.dumps({"prompt": "Hi", "stream": True}).encode()})
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
        serving = asyncio.create_task(create_app(api.engine, ["m"], Keys())(scope, received.get, send))
        reading.set()
        await updates
        await after([])
        assert await after([letter] * 3) == [3]
        reading.clear()
        (first,) = await after([letter] * 1000)
        assert first < 100
        reading.set()
        assert first + sum(await after([])) == 1000
        received.put_nowait({"type": "http.disconnect"})
        await serving

    (letter,) = api.walker.tokenizer.encode("a", False)
    monkeypatch.setattr(api.engine, "closed", asyncio.Event())
    asyncio.run(main())
