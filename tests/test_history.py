"""Histories that the APIs allow and strict chat templates do not."""

import pytest

from baton import InvalidRequestError
from baton.text.tokenizer import Tokenizer
from support.checkpoints import write_tokenizer

SHOW = "{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}({{ c.id }}){% endfor %}|{% endfor %}"
ALTERNATING = (
    "{% for m in messages %}{% set before = loop.previtem.role if not loop.first %}"
    "{% if before == m.role != 'tool' or (before == 'tool' and m.role == 'user') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + SHOW
)
ONE_CALL = "{% for m in messages %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}" + SHOW


def history(*turns):
    messages = [{"role": role, "content": text} for role, text in (turn.split(":") for turn in turns)]
    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = message["content"]
        elif message["content"] == "calls":
            message["tool_calls"] = [{"id": "1"}, {"id": "2"}]
    return messages


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder)


@pytest.mark.parametrize(
    ("template", "turns", "rendered"),
    [
        (ALTERNATING, ["system:a", "developer:b", "user:c", "user:d"], "system:a\n\nb|user:c\n\nd|"),
        (ALTERNATING, ["assistant:calls", "tool:1", "tool:2", "user:a"], "assistant:calls(1)(2)|tool:1|tool:2\n\na|"),
        (ONE_CALL, ["assistant:calls", "tool:1", "tool:2"], "assistant:calls(1)|tool:1|assistant:(2)|tool:2|"),
        (ONE_CALL, ["assistant:calls", "user:a"], "assistant:calls(1)|assistant:(2)|user:a|"),
        (ONE_CALL, ["user:a", "user:b"], "user:a|user:b|"),
    ],
)
def test_they_are_rewritten_only_if_refused(tokenizer, template, turns, rendered):
    assert tokenizer.render(template, history(*turns), {}) == rendered


def test_the_first_refusal_is_the_one_reported(tokenizer):
    with pytest.raises(InvalidRequestError, match="these messages: 2"):
        tokenizer.render("{{ raise_exception(messages | length) }}", history("user:a", "user:b"), {})
