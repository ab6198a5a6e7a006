"""A model that would reason for ever is stopped at the budget, in every format, and then answers."""

import json
import random

import jsonschema
import numpy as np
import pytest

from baton import SamplingParams
from baton.api.writer import Blocks
from baton.core.request import Token
from baton.text.conversation import Message
from baton.text.restrictions import start_constraint
from support.chats import TOOLS, WEATHER_SCHEMA
from support.formats import FAMILIES

# One for each set of markers, and each way to begin.
STYLES = "qwen", "glm 4.5", "gemma", "harmony", "mistral 4"
ANSWER = '{"city":"Oslo","days":2}'


def allowed_by(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


class Rambler:
    """Writes what it wants to while the masks let it. Once they do not, it goes on to its next wish."""

    def __init__(self, walker, budget, params=None, prompt=None, **chat):
        self.walker, self.encode = walker, walker.tokenizer.encode
        params = SamplingParams(max_tokens=400, thinking_token_budget=budget, **params or {})
        (self.reply,) = walker.prompter.replies([prompt or walker.prompt(**chat)], params)
        self.tokens, self.masks, self.constraint = list(self.reply.request.tokens), [], self.resumed()

    @property
    def output(self):
        return self.tokens[len(self.reply.request.tokens) :]

    def resumed(self):
        return start_constraint(self.walker.prompter.compiler, self.reply.request).result()

    def write(self, text):
        """Returns how many of its tokens were allowed."""
        wanted = self.encode(text)
        return next((count for count, token in enumerate(wanted) if not self.take([token])), len(wanted))

    def take(self, wanted):
        (mask,) = self.constraint.masks(self.tokens, [])
        if token := [one for one in wanted if mask is None or one in allowed_by(mask)][:1]:
            self.tokens += token
            self.masks.append(mask)
        return bool(token)

    def give_in(self, until):
        while until not in self.walker.tokenizer.decode(self.output):
            (token,) = allowed_by(self.constraint.masks(self.tokens, [])[0])
            self.take([token])

    def blocks(self):
        parts = self.reply.take(list(map(Token, [*self.output, 0])), ended=True).parts
        return [(block.kind, block.text) for block in Blocks.of(parts)]


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_reasoning_ends_at_the_budget(walker, style, as_tokens):
    family, chance = FAMILIES[style], random.Random(style)
    opener, _, closer = family.thought.partition("Hm.")
    ending = closer.strip() + family.answer_opener.removesuffix("<|message|>")
    cases = [(0, {}), (7, {}), (7, {"bad_words": [closer.strip()]})]
    if as_tokens or style == "gemma":
        cases.append((7, {"json_schema": WEATHER_SCHEMA}))
    for budget, params in cases:
        model = Rambler(walker(style, as_tokens), budget, params)
        assert model.write(opener.strip()) == len(model.encode(opener.strip()))
        assert model.write("7" * 50) == budget
        model.give_in(until=ending)
        rest = "<|message|>" * bool(family.answer_opener) + ANSWER
        assert model.write(rest) == len(model.encode(rest))
        assert model.blocks() == [("reasoning", "7" * budget)] * bool(budget) + [("content", ANSWER)]

        # From any point, and with any drafts, a new worker has the same masks.
        start = len(model.reply.request.tokens)
        for count in chance.sample(range(len(model.output)), 4):
            constraint, history = model.resumed(), model.tokens[: start + count]
            constraint.masks(history, model.encode("</think>7"))
            assert constraint.masks(history, model.output[count:-1]) == model.masks[count:]


def test_reasoning_that_ends_in_time_and_markers_in_the_content_are_left_alone(walker):
    for style, text in (
        ("kimi", "<think>777</think>" + "<think>" + "7" * 20),
        ("kimi", "Write <think>" + "7" * 20),
        ("harmony", "<|channel|>final<|message|><|channel|>analysis<|message|>" + "7" * 20),
        ("harmony", '<|channel|>analysis to=functions.weather<|message|>{"days": ' + "7" * 20),
    ):
        model = Rambler(walker(style), 5, tools=TOOLS)
        assert model.write(text) == len(model.encode(text))
    for style, chat in (("hermes", {"template_variables": {"enable_thinking": False}}), ("llama 3", {})):
        prompt = walker(style).prompt(**chat)
        (reply,) = walker(style).prompter.replies([prompt], SamplingParams(thinking_token_budget=1))
        assert reply.request.sampling.shaping is None


def test_spaces_and_unseen_tokens_do_not_hide_the_reasoning(walker):
    model = Rambler(walker("kimi"), 3)
    model.write("\n" * 300 + "<|tool_call_end|><think>")
    assert model.write("7" * 9) == 3


def test_all_of_harmonys_messages_share_the_budget_and_a_call_may_follow(walker):
    model = Rambler(walker("harmony"), 8, tools=TOOLS, tool_choice="required")
    model.write("<|channel|>analysis<|message|>777<|end|><|start|>assistant<|channel|>analysis<|message|>")
    assert model.write("7" * 9) == 4
    model.give_in(until="commentary")
    model.write(f" to=functions.weather<|message|>{ANSWER}")
    (*_, (kind, arguments)) = model.blocks()
    assert kind == "call"
    jsonschema.validate(json.loads(arguments), WEATHER_SCHEMA)


def test_under_a_grammar_a_character_is_finished_first(walker):
    encode = walker("qwen").tokenizer.encode
    model = Rambler(walker("qwen"), 2, {"choice": ["yes"], "allowed_token_ids": encode("🙂")[:2] + encode("yes")})
    assert model.write("🙂🙂") == 4
    model.give_in(until="</think>")
    model.write("yes")
    assert model.blocks() == [("reasoning", "🙂"), ("content", "yes")]


def test_reasoning_that_the_prompt_has_begun(walker):
    for style, opening in (("kimi", "<think>So"), ("harmony", "<|start|>assistant<|channel|>analysis<|message|>So")):
        model = Rambler(walker(style), 3, prompt=walker(style).prompter.prompt(f"Hi{opening}"))
        assert model.write("7" * 9) == 3
    begun = [Message("user", "Hi"), Message("assistant", "<think>So")]
    assert Rambler(walker("kimi"), 3, messages=begun, ending="open").write("7" * 9) == 3
    assert Rambler(walker("always thinking"), 3).write("77</think>" + "7" * 9) == 12
