"""What is kept of a prompt that is cut, and of a chat that drops its oldest turns."""

import dataclasses
import re

import pytest
import tokenizers

from baton import InvalidRequestError, SamplingParams
from baton.text.conversation import Conversation, FunctionCall, Message, PastCall
from baton.text.tokenizer import Tokenizer
from baton.text.truncation import newest_turns, prompt_for
from support.chats import prompter_for
from support.checkpoints import write_tokenizer

TEXT = "Once upon a time there was a mill. "


def cut(prompter, source, most, **fields):
    return prompt_for(prompter, source, SamplingParams(truncate_prompt_tokens=most, **fields))


def test_either_end_of_text_tokens_and_chats(walker):
    prompter, chat = walker("qwen").prompter, Conversation(messages=[Message("user", TEXT * 3)])
    for source in (TEXT * 3, list(range(1, 60)), chat):
        whole = cut(prompter, source, None)
        assert cut(prompter, source, 9).tokens == whole.tokens[-9:]
        assert cut(prompter, source, 9, truncation_side="right").tokens == whole.tokens[:9]
        assert cut(prompter, source, 4096) == cut(prompter, source, -1) == whole
    assert cut(prompter, TEXT, 3).text is None
    sides = [cut(prompter, chat, 9, truncation_side=side).layout.start.in_reasoning for side in ("left", "right")]
    assert sides == [True, False]
    for most in (0, -2, 4097):
        with pytest.raises(InvalidRequestError, match="truncate_prompt_tokens"):
            cut(prompter, TEXT, most)


def test_the_bos_stays(tmp_path):
    write_tokenizer(tmp_path)
    backend = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", 0)])
    backend.save(path)
    prompter = prompter_for(Tokenizer(tmp_path))
    assert cut(prompter, TEXT, 4).tokens == [0, *prompter.prompt(TEXT).tokens[-3:]]
    assert cut(prompter, TEXT, 1).tokens == [0]


@pytest.fixture
def encoded_characters(monkeypatch):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, *rest: sizes.append(len(text)) or encode(self, text, *rest)
    )
    return sizes


def test_the_work_on_a_huge_text_goes_by_what_is_kept(walker, encoded_characters):
    prompter = walker("qwen").prompter
    tokens = cut(prompter, TEXT * 500_000, -1, max_tokens=96).tokens
    assert sum(encoded_characters) < 100_000
    assert tokens == prompter.tokenizer.encode(TEXT * 1000)[-4000:]


def agent_history(rounds):
    """Every seventh round begins with a question. Each has two calls at once, and a remark between their results."""
    messages = [Message("system", "Rules.")]
    for number in range(rounds):
        calls = [PastCall(FunctionCall("f", {"call": name}), name) for name in (f"{number}a", f"{number}b")]
        first, second = (
            Message("tool", f"result {call.id}." + " the" * (number % 3 * 20), tool_call_id=call.id) for call in calls
        )
        messages += [Message("user", f"question {number}.")] * (number % 7 == 0)
        messages += [Message("assistant", tool_calls=calls), first, Message("assistant", "Half way."), second]
    return Conversation(messages=messages)


def test_the_oldest_turns_go_and_calls_stay_with_their_results(walker):
    prompter, first_calls = walker("hermes").prompter, []
    for rounds in range(17, 31):
        chat = agent_history(rounds)
        tokens = newest_turns(prompter, chat, 500).tokens
        if len(whole := prompter.tokenize(chat, False)) <= 3596:
            assert tokens == whole
            continue
        text = prompter.tokenizer.decode(tokens)
        calls, first = re.findall(r'"call": "(\w+)"', text), int(re.search(r'"call": "(\d+)', text)[1])
        assert calls == re.findall(r"result (\w+)", text) == [f"{n}{s}" for n in range(first, rounds) for s in "ab"]
        assert text.startswith(f"<|system|>Rules.<|end|><|user|>question {first // 7 * 7}.")
        assert 2500 < len(tokens) <= 3596
        first_calls.append(first)
    # While the cut stays where it is, so does the cached prefix.
    assert 1 < len(set(first_calls)) <= len(first_calls) / 2


def test_the_work_on_a_long_history_goes_by_its_length(walker, monkeypatch):
    prompter, counts, render = walker("hermes").prompter, [], Tokenizer.render
    monkeypatch.setattr(
        Tokenizer, "render", lambda *given, **more: counts.append(len(given[2])) or render(*given, **more)
    )
    chat = agent_history(900)
    assert "result 899b" in prompter.tokenizer.decode(newest_turns(prompter, chat, 500).tokens)
    assert sum(counts) < 4 * len(chat.messages)


def test_the_last_turn_is_never_cut(walker):
    prompter = dataclasses.replace(walker("hermes").prompter, context_tokens=100)
    old = [Message("user", "Hi"), Message("assistant", "Hello")]
    snug = newest_turns(prompter, Conversation(messages=[*old, Message("user", "7" * 60)]), 50)
    assert prompter.tokenizer.decode(snug.tokens) == f"<|user|>{'7' * 60}<|end|><|assistant|>"
    with pytest.raises(InvalidRequestError) as caught:
        newest_turns(prompter, Conversation(messages=[*old, Message("user", "7" * 200)]), 50)
    assert caught.value.code == "context_length_exceeded"
