"""One client's costly request holds up no other, and its work ends when it is no longer wanted."""

import asyncio
import contextlib
import re
import select
from pathlib import Path

import psutil
import pytest
from starlette.requests import Request

from baton import InvalidRequestError, SamplingParams
from baton.api import preparation
from baton.api.bodies import Call
from baton.core.errors import OverloadedError
from baton.text.sandbox import MAX_CPU_S
from baton.text.tokenizer import Tokenizer
from support.chats import HI, prompter_for
from support.engines import Server, has_ended, is_idle, wait_until

TEMPLATE = (
    "{% for _ in range(rounds or 1) %}{% for _ in range(rounds or 1) %}"
    "{{ messages[0].content if not rounds else messages[0].role[:0] }}{% endfor %}{% endfor %}"
)
# Each pair of patterns is checked for overlap, which takes minutes.
SLOW_SCHEMA = {"patternProperties": {f"^a{index}b.*$": {"type": "integer"} for index in range(5000)}}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny("llama"), "--chat-template", TEMPLATE) as server:
        yield server


def compilers(server):
    """The processes that compile a grammar are the server's only grandchildren."""
    front = psutil.Process(server.process.pid)
    return set(front.children(recursive=True)) - set(front.children())


def are_unanswered(clients):
    return not select.select(clients, [], [], 0)[0]


def test_slow_schemas_hold_up_nobody_and_end_with_their_clients(server):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.send("a", guided_json=SLOW_SCHEMA)) for _ in range(12)]
        wait_until(lambda: compilers(server))
        assert server.complete("a", max_tokens=1)["finish_reason"] == "length"
        assert server.complete("a", guided_choice=["yes"])["text"] == "yes"
        assert are_unanswered(clients)
    spent_s = [0]

    def all_have_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            spent_s.extend(sum(process.cpu_times()[:2]) for process in compilers(server))
        return not compilers(server)

    wait_until(all_have_ended)
    assert max(spent_s) < MAX_CPU_S - 1


def test_a_slow_schema_is_refused_at_the_limit(server):
    assert "passed the limit of 5 s" in server.post("a", guided_json=SLOW_SCHEMA).json()["error"]["message"]


def test_grammars_compile_again_after_their_process_was_killed(server):
    assert server.complete("a", guided_choice=["one"])["text"] == "one"
    (parent,) = (one for one in psutil.Process(server.process.pid).children() if "baton.text.sandbox" in one.cmdline())
    parent.kill()
    wait_until(lambda: has_ended(parent))
    assert server.complete("a", guided_choice=["two"])["text"] == "two"


def test_a_slow_template_ends_with_its_client(server):
    front = psutil.Process(server.process.pid)
    before = {thread.id for thread in front.threads()}
    body = {"messages": HI, "chat_template_kwargs": {"rounds": 99_999}}
    with server.send("", path=b"/v1/chat/completions", **body):
        (busy,) = wait_until(lambda: [one for one in front.threads() if one.id not in before and one.user_time > 0.1])
    wait_until(lambda: busy.id not in [thread.id for thread in front.threads()])


def test_the_prompts_of_a_call_share_its_large_fields(server):
    pids = server.process.pid, server.status()["workers"][0]["pid"]
    fields = {"guided_choice": [f"{index} {'x' * 90}" for index in range(10_000)], "max_tokens": 1}

    def peak_bytes():
        return sum(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10 for pid in pids)

    server.complete("a", **fields)
    before_bytes = peak_bytes()
    choices = server.post(["a"] * 500, **fields).json()["choices"]
    assert len(choices) == 500 and all(choice["text"].strip().isdigit() for choice in choices)
    assert peak_bytes() - before_bytes < 200 << 20
    assert is_idle(server)


def test_a_stop_waits_for_a_schema_until_the_second_signal(server):
    """The last test of this server."""
    with server.send("a", guided_json=SLOW_SCHEMA) as client:
        wait_until(lambda: compilers(server))
        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.begin_stop()
        assert not select.select([client], [], [], 0.3)[0]
        server.process.terminate()
        assert client.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(20) == 0
    wait_until(lambda: all(map(has_ended, processes)))


def test_the_tokens_of_a_call_have_a_limit(tiny):
    prompter = prompter_for(Tokenizer(tiny("llama")))
    assert len(Call([[1] * 4096] * 8, SamplingParams(n=128)).prompts_by(prompter)) == 8
    with pytest.raises(InvalidRequestError, match="limit of 4194304 tokens"):
        Call([[1] * 4096] * 9, SamplingParams(n=128)).prompts_by(prompter)


def test_waiting_requests_have_a_deadline_and_their_bodies_a_limit(monkeypatch):
    monkeypatch.setattr(preparation, "DEADLINE_S", 0.2)
    monkeypatch.setattr(preparation, "MAX_HELD_BYTES", 150_000)

    async def attend(desk, size_bytes, work):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b" " * size_bytes})
        try:
            return await desk.attend(Request({"type": "http", "headers": []}, messages.get), work)
        except OverloadedError as error:
            return str(error)

    async def run():
        desk, at_once = preparation.Preparation(asyncio.Event()), lambda _: asyncio.sleep(0, "ready")
        stuck = attend(desk, 149_000, lambda _: asyncio.Event().wait())
        together = await asyncio.gather(stuck, attend(desk, 149_000, at_once), attend(desk, 2000, at_once))
        return *together, await attend(desk, 149_000, at_once)

    stuck, large, small, later = asyncio.run(run())
    assert ("limit of 0.2 s" in stuck, "limit of 150000 bytes" in large, small, later) == (True, True, "ready", "ready")
