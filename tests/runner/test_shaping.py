"""Penalties, biases, bans and grammars steer the pick, and do so the same way however a request is run."""

import collections
import json

import jsonschema
import pytest
import torch
import transformers

from baton import LLM, InvalidRequestError, SamplingParams
from support.chats import WEATHER_SCHEMA
from support.checkpoints import edit_json
from support.engines import HANDOFF, answer, counter, is_idle, random_prompt

PROMPT = random_prompt(12) * 2
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
FORECAST = {"type": "array", "items": WEATHER_SCHEMA, "minItems": 3, "maxItems": 3}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama")) as llm:
        yield llm


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.3, "presence_penalty": 1},
        {"logit_bias": {5: 3, 9: 2.5, PROMPT[0]: -100}, "frequency_penalty": 0.4},
    ],
)
def test_against_a_plain_loop_over_transformers(llm, tiny, fields):
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")), list(PROMPT)
    repetition = transformers.RepetitionPenaltyLogitsProcessor(fields.get("repetition_penalty", 1.0))
    own_logprobs = []
    for _ in range(GREEDY.max_tokens):
        raw = model(torch.tensor([tokens])).logits[:, -1].detach()
        logits = repetition(torch.tensor([tokens]), raw)[0]
        for token, times in collections.Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= fields.get("presence_penalty", 0) + times * fields.get("frequency_penalty", 0)
        for token, bias in fields.get("logit_bias", {}).items():
            logits[token] += bias
        tokens.append(int(logits.argmax()))
        own_logprobs.append(float(raw[0].log_softmax(-1)[tokens[-1]]))
    (shaped,) = llm.generate(PROMPT, GREEDY, logprobs=0, **fields)
    assert shaped.token_ids == tokens[len(PROMPT) :] != llm.generate(PROMPT, GREEDY)[0].token_ids
    assert shaped.logprobs == pytest.approx(own_logprobs, abs=0.02)


def test_min_tokens_holds_off_every_kind_of_stop(llm):
    eager = {"temperature": 0, "max_tokens": 20, "logit_bias": {0: 100, 7: 80, 66: 60}, "stop_token_ids": [7]}
    assert llm.generate(PROMPT, **eager)[0].token_ids == [0]
    (held,) = llm.generate(PROMPT, **eager, min_tokens=4)
    assert (held.token_ids, held.finish_reason) == ([66, 66, 66, 66, 0], "stop")
    assert llm.generate(PROMPT, **eager, min_tokens=4, stop=held.text[0])[0].text == held.text
    # A finished grammar allows nothing else.
    assert llm.generate(PROMPT, choice=["no"], min_tokens=9, ignore_eos=True)[0].text == "no"


def test_allowed_tokens_and_bad_words_against_transformers(llm, tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    allowed = [token for text in ("1", "2", "3", " ") for token in tokenizer.encode(text)]
    words = ["11", "22", "33", "121", "131", "232", "23 "]
    expected = model.generate(
        torch.tensor([PROMPT]),
        do_sample=False,
        max_new_tokens=40,
        bad_words_ids=list(map(tokenizer.encode, words)),
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )[0, len(PROMPT) :].tolist()
    (free,) = llm.generate(PROMPT, GREEDY, allowed_token_ids=allowed)
    assert llm.generate(PROMPT, GREEDY, allowed_token_ids=allowed, bad_words=words)[0].token_ids == expected
    assert free.token_ids != expected
    assert set(free.token_ids) <= set(allowed)

    # A word is also banned after a space, but only the reply counts towards it.
    the, one = (tokenizer.encode(text)[0] for text in (" the", "1"))
    assert the not in llm.generate(PROMPT, GREEDY, logit_bias={the: 100}, bad_words=["the"])[0].token_ids
    assert llm.generate("1", GREEDY, logit_bias={one: 100}, bad_words=["11"])[0].token_ids[0] == one
    assert llm.generate(PROMPT, choice=["12", "45"], allowed_token_ids=allowed)[0].text == "12"


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"allowed_token_ids": []}, "one or more token ids"),
        ({"allowed_token_ids": [400]}, "400 in allowed_token_ids is not a token id"),
        ({"bad_words": "word"}, "list of strings"),
        ({"bad_words": [""]}, "list of strings"),
        ({"bad_words": ["7" * 65]}, "65 tokens; the limit is 64"),
        ({"bad_words": ["7"] * 1025}, "the limit is 1024"),
        ({"bad_words": ["77"], "choice": ["177"]}, "leave no token that the response format"),
        ({"thinking_token_budget": -2}, "thinking_token_budget must be from -1"),
        ({"truncation_side": "top"}, "truncation_side"),
    ],
)
def test_restrictions_that_cannot_be_met(llm, fields, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        llm.generate(PROMPT, **fields)


def test_what_the_text_shows_of_stops_and_special_tokens(llm):
    def text(**fields):
        return llm.generate(PROMPT, temperature=0, max_tokens=6, **fields)[0].text

    digits, ended = {"regex": "1234", "include_stop_str_in_output": True}, {"logit_bias": {0: 100}}
    assert [text(**digits, stop="23"), text(**digits), text(regex="1234", stop="23")] == ["123", "1234", "1"]
    assert text(**digits, stop_token_ids=llm.generate("3", echo=True)[0].prompt_token_ids) == "123"
    assert text(**digits, skip_special_tokens=False) == "1234<|end|>"
    assert [text(**ended, skip_special_tokens=False), text(**ended, ignore_eos=True)] == ["", ""]
    assert text(**ended, ignore_eos=True, skip_special_tokens=False) == "<|end|>" * 6
    assert text(**ended, ignore_eos=True, skip_special_tokens=False, stop="d|><") == "<|en"


def test_defaults_come_from_the_generation_config(llm, copy_of):
    folder, chosen = copy_of("llama"), {"repetition_penalty": 1.7, "min_p": 0.3, "temperature": 0.8}
    edit_json(folder / "generation_config.json", **chosen, max_new_tokens=30, eos_token_id=[0, 66])
    fields = {"seed": 1, "ignore_eos": True}
    with LLM(folder) as configured:
        (by_default,) = configured.generate(PROMPT, max_tokens=None, **fields)
        assert by_default.token_ids == llm.generate(PROMPT, max_tokens=30, **fields, **chosen)[0].token_ids
        (overridden,) = configured.generate(PROMPT, **fields, repetition_penalty=1, min_p=0, temperature=1)
        assert overridden.token_ids == llm.generate(PROMPT, **fields)[0].token_ids != by_default.token_ids[:16]
        (ended,) = configured.generate(PROMPT, choice=["no"], logit_bias={66: 50})
        assert (ended.text, ended.token_ids[-1], ended.finish_reason) == ("no", 66, "stop")


@pytest.mark.parametrize(
    ("options", "evidence"),
    [
        ({"speculative_tokens": 5}, "accepted_tokens"),
        ({"kv_cache_tokens": 192, "max_num_batched_tokens": 7}, "preemptions"),
        (HANDOFF, "handoffs_in"),
    ],
)
def test_the_same_answer(llm, tiny, options, evidence):
    prompts = [random_prompt(length) * 2 for length in (9, 20, 21)]
    settings = [
        {"json_schema": FORECAST, "temperature": 0.5, "repetition_penalty": 1.1},
        {"regex": "(abc|abd){30}", "temperature": 1},
        {"frequency_penalty": -0.05, "presence_penalty": -1, "min_p": 0.2, "temperature": 0.5, "min_tokens": 90},
        {"repetition_penalty": 0.7, "temperature": 0, "echo": True, "min_tokens": 50},
        {"allowed_token_ids": [17, 18, 19, 20], "bad_words": ["11", "1212", "344"], "truncate_prompt_tokens": 39},
    ]
    with LLM(tiny("llama"), **options) as other:
        for fields in settings:
            params = SamplingParams(max_tokens=140, seed=5, logprobs=1, **fields)
            expected = [llm.generate(prompt, params)[0] for prompt in prompts]
            assert list(map(answer, other.generate(prompts, params))) == list(map(answer, expected))
            if "json_schema" in fields:
                jsonschema.validate(json.loads(expected[0].text), FORECAST)
        # A draft leads to a dead end here, and that matters only if the model follows it.
        trap = {"regex": "1(2|3)4", "bad_words": ["24"], "temperature": 0}
        assert other.generate("7777124 7777", **trap, logit_bias={19: 100})[0].text == "134"
        with pytest.raises(InvalidRequestError, match="leave no token"):
            other.generate("7777124 7777", **trap, logit_bias={18: 100})
        assert counter(other, evidence) > 0
        assert is_idle(other)


def test_a_salt_keeps_prefixes_apart_on_both_workers(tiny):
    with LLM(tiny("granite"), **HANDOFF) as llm:
        prompt, salts = random_prompt(70), [None, "a", "b", "a", None, "b" * 1000]
        replies = [llm.generate(prompt, GREEDY, max_tokens=2, cache_salt=salt)[0] for salt in salts]
        assert [reply.cached_tokens for reply in replies] == [0, 0, 0, 64, 64, 0]
        assert len({reply.text for reply in replies}) == 1
