"""A conversation's next turn hits the cache, though its history lacks the answer's reasoning and the prompt's end."""

import pytest

from support.engines import Server, counter, is_idle

PAGE = 16
# As in Qwen3.5's template, only the newest turn opens a block for reasoning.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:<think>\n{% endif %}"
)
# One turn's answers are more than these pools hold.
POOLS = {"granite": ["--state-slots", 8], "mistral": ["--kv-cache-tokens", 24 * PAGE]}
ANSWER_TOKENS = 27 * PAGE


@pytest.fixture(scope="module", params=POOLS)
def server(request, tiny):
    flags = "--chat-template", TEMPLATE, "--prefill", 2, "--decode", 1, "--max-local-prefill", 128
    with Server(tiny(request.param), *flags, *POOLS[request.param]) as server:
        yield server


def chat(server, messages, n, max_tokens):
    settings = {"n": n, "max_tokens": max_tokens, "seed": 1, "extra_body": {"ignore_eos": True}}
    return server.openai.chat.completions.create(model="m", messages=messages, **settings).usage


@pytest.mark.parametrize(("least_tokens", "handoffs"), [(50, 0), (200, 2 * PAGE)], ids=["alone", "handed off"])
@pytest.mark.parametrize("n", [1, 3])
def test_at_every_length(server, least_tokens, handoffs, n):
    before, lengths = counter(server, "handoffs_in"), set()
    for extra in range(PAGE):
        history = [{"role": "user", "content": f"{n}{extra:x}{least_tokens}" + "#" * (least_tokens + extra)}]
        first = chat(server, history, n, ANSWER_TOKENS // n)
        history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "$" * least_tokens}]
        second = chat(server, history, n, 1)
        assert first.prompt_tokens - 12 - PAGE < second.prompt_tokens_details.cached_tokens < first.prompt_tokens
        lengths.add(first.prompt_tokens % PAGE)
    assert len(lengths) == PAGE
    assert counter(server, "handoffs_in") - before == handoffs
    assert is_idle(server)
