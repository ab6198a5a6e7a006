"""Logprobs against transformers in fp32."""

import functools
import shutil

import numpy as np
import pytest
import transformers

from baton import LLM, InvalidRequestError
from baton.bench.prompts import STORY
from baton.models.hub import find_model
from baton.models.loader import load_model
from support.checkpoints import CONFIGS, REAL_MODEL, WINDOW, assert_within, edit_json, reference_logprobs
from support.engines import random_prompt
from support.executors import score
from support.scheduling import BEST_KERNELS

# The promise is 0.01. The small models are held to less, because a wrong scale can hide below that.
PROMISED, TIGHT = 0.01, 0.002


def errors(model, tokens, reference=None):
    with LLM(model) as llm:
        (scored,) = llm.generate(tokens, max_tokens=0, echo=True, logprobs=0)
    return np.abs(np.array(scored.logprobs[1:]) - reference_logprobs(reference or model, tokens))


def story_tokens(model):
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(STORY)[:400]
    assert len(tokens) == 400
    return tokens


@pytest.mark.parametrize("model", [REAL_MODEL, "distilbert/distilgpt2"])
def test_real_weights(model):
    assert_within(errors(model, story_tokens(model)), PROMISED)


def test_real_weights_under_a_window(tmp_path):
    folder = shutil.copytree(find_model(REAL_MODEL, print), tmp_path / "windowed")
    edit_json(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=128)
    assert_within(errors(folder, story_tokens(REAL_MODEL)), PROMISED)


@functools.cache
def expected_scores(folder):
    return reference_logprobs(folder, random_prompt(300))


@pytest.mark.parametrize("kernels", [BEST_KERNELS, "torch"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_family(tiny, name, kernels):
    scores = score(kernels, load_model(str(tiny(name))), random_prompt(300))
    assert_within(np.abs(scores - expected_scores(tiny(name))), TIGHT)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_with_integer_pages(tiny, name):
    model, tokens = load_model(str(tiny(name))), random_prompt(300)
    exact, *rounded = (score(BEST_KERNELS, model, tokens, one) for one in ("float32", "int16", "int8"))
    assert np.abs(rounded[0] - exact).mean() < TIGHT
    assert np.abs(rounded[1] - exact).mean() < 0.08


def test_longrope_keeps_one_set_of_factors_for_the_served_context(tiny):
    folder, long = tiny("phi3-longrope"), random_prompt(600)
    with LLM(folder) as llm, pytest.raises(InvalidRequestError, match="512"):
        llm.generate(long)
    with LLM(folder, max_model_len=513 + 100) as llm:
        whole, start = llm.generate([long, long[:100]], max_tokens=0, echo=True, logprobs=0)
    assert_within(np.abs(np.array(whole.logprobs[1:]) - reference_logprobs(folder, long)), TIGHT)
    assert start.logprobs == whole.logprobs[:100]
    assert load_model(str(folder), served_tokens=512).max_length == 512
    assert load_model(str(folder), served_tokens=513).max_length == 2048


def test_the_check_sees_a_window_that_is_off_by_one(tiny, copy_of):
    folder = copy_of("mistral")
    edit_json(folder / "config.json", sliding_window=WINDOW + 1)
    assert errors(folder, random_prompt(300), tiny("mistral")).mean() > PROMISED


def test_int8_keeps_perplexity_within_a_percent():
    def perplexity(**options):
        with LLM(REAL_MODEL, **options) as llm:
            return np.exp(-np.mean(llm.generate(STORY, max_tokens=0, echo=True, logprobs=0)[0].logprobs[1:]))

    assert 0 < abs(perplexity(quantization="int8") / perplexity() - 1) < 0.01
