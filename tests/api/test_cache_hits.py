"""An agent's conversation stays cached: from its requests, through the template, to the pools of simulated workers."""

import contextlib
import dataclasses
import functools

import pytest

from baton.text.tokenizer import Tokenizer
from support.chats import prompter_for
from support.conversations import CALLS, CLIENTS, Replay, converse
from support.reciting import RecitingApi

_OBJECT = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}{{ "}" }}'
# It moves all system text to the start, and drops reasoning once the user has spoken again.
FORGETFUL = (
    "{{ tools | tojson }}{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}"
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in turns %}<|{{ m.role }}|>"
    "{% set is_current = not turns[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "{% if m.reasoning_content and is_current %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    f"{{% for c in m.tool_calls %}}<tool_call>{_OBJECT}</tool_call>{{% endfor %}}<|end|>{{% endfor %}}<|assistant|>"
)
TEMPLATES = {
    "forgetful": FORGETFUL,
    "with a switch": FORGETFUL.replace("and is_current", "and (is_current or preserve_thinking)"),
    "no tools": "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>",
}
ONE, HANDOFF = ["both"], ["prefill", "decode"]
ATTENTION, HYBRID = {"full": 1024}, {"full": 1024, "state": 4}


def spelt(template, thought, call, answer):
    if template == "no tools":
        return f"{call}{answer}<|end|>"
    return f"<think>{thought}</think>{call and f'<tool_call>{call}</tool_call>'}{answer}<|end|>"


@pytest.fixture(scope="module")
def turns_of(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        api = RecitingApi(folder := tmp_path_factory.mktemp("chat"), "hermes", True, stack)

        @functools.cache
        def turns_of(client, template, calls=tuple(CALLS)):
            prompter = prompter_for(Tokenizer(folder, TEMPLATES[template]))
            api.engine.prompter = dataclasses.replace(prompter, context_tokens=16_384, cache_tokens=16_384)
            return converse(CLIENTS[client](api.http), api.engine, functools.partial(spelt, template), calls)

        yield turns_of


@pytest.mark.parametrize("template", ["with a switch", "no tools"])
@pytest.mark.parametrize("client", CLIENTS)
def test_each_prompt_begins_with_the_one_before_and_its_reply(turns_of, client, template):
    whole = []
    for request, reply in turns_of(client, template):
        assert request.tokens[: len(whole)] == whole
        whole = request.tokens + reply


@pytest.mark.parametrize(
    ("roles", "pools"), [(ONE, HYBRID), (HANDOFF, ATTENTION), (HANDOFF, HYBRID)], ids=["hybrid", "handoff", "both"]
)
@pytest.mark.parametrize("client", CLIENTS)
def test_nine_tenths_of_what_was_seen_are_hits(turns_of, client, roles, pools):
    # A short prompt has too little that stays when a template rewrites every tool loop.
    template = "forgetful" if client in ("claude code", "codex") else "with a switch"
    replay = Replay(roles, pools)
    assert replay.hit_rate(turns_of(client, template)) >= 0.9
    assert (replay.seats["w0"].worker.status().counters.generated_tokens == 0) == (roles == HANDOFF)


@pytest.mark.parametrize("roles", [ONE, HANDOFF], ids=["one worker", "handoff"])
@pytest.mark.parametrize("pools", [HYBRID, {"full": 1024, "window": 48}], ids=["recurrent", "window"])
def test_a_long_tool_loop_does_not_push_out_the_state_at_its_start(turns_of, roles, pools):
    turns = turns_of("chat", "forgetful", (*[True] * 7, False, False))
    assert Replay(roles, pools).hits(turns)[-1] >= len(turns[0].request.tokens) - 32
