"""Real models that are too large for every run. They download 14 GB, and the largest needs 8 GB of memory."""

import functools
import gc
import os
from array import array

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from baton import LLM, SamplingParams
from baton.backends.graph import Elementwise, Route, Rows
from baton.bench.prompts import STORY
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.models.loader import load_model
from baton.runner.runner import build_batch
from support.checkpoints import assert_within, reference_logprobs
from support.engines import HANDOFF, answer, counter, is_idle
from support.executors import start_executor
from support.kernels import output_of
from support.scheduling import BEST_KERNELS

pytestmark = [
    pytest.mark.skipif(os.environ.get("BATON_TEST_LARGE") != "1", reason="BATON_TEST_LARGE is not 1"),
    pytest.mark.timeout(1800),
]
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(autouse=True)
def _one_model_at_a_time():
    gc.collect()


def story_logprobs(model, **options):
    with LLM(model, kv_cache_tokens=2048, **options) as llm:
        (scored,) = llm.generate(STORY, max_tokens=0, echo=True, logprobs=0)
    return scored.prompt_token_ids, np.array(scored.logprobs[1:])


def reference_in_fp32(name):
    """Widens one layer at a time, which halves the memory. The stored values are bf16, so nothing is lost."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        part.float()

    def widen(layer, *_):
        layer.float()

    def narrow(layer, *_):
        layer.bfloat16()

    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    return model


def chosen_experts(name, tokens):
    """By layer and token. The graph is made to end in a copy of every router's choices."""
    model = load_model(name)
    graph, routes = model.graph, [op.out for op in model.graph.body if isinstance(op, Route)]
    top_k = routes[0].width // 2
    out = Rows(len(graph.buffer_widths), 0, len(routes) * top_k)
    places = zip(out.split(*[top_k] * len(routes)), routes, strict=True)
    copies = [Elementwise(place, route.split(top_k)[0], None, None, "none", False, 1.0) for place, route in places]
    selected, widths = Rows(out.buffer + 1, 0, out.width), [*graph.buffer_widths, out.width, out.width]
    ends = {"hidden": out, "selected": selected, "head": [], "logits": selected}
    graph = replace(graph, body=graph.body + copies, buffer_widths=widths, **ends)
    sizes = {"sequences": 1, "length": len(tokens), "max_rows": len(tokens), "page_tokens": 16, "vocab_size": 1}
    executor = start_executor(BEST_KERNELS, graph, model.weights, threads=2, **sizes)
    placement = Placement({"full": PageTable(0, array("i", range(-(-len(tokens) // 16))))}, -1, 0)
    executor.forward(build_batch((Span("", 0, len(tokens), tokens, placement, len(tokens), Sampling()),)))
    return torch.tensor(output_of(executor, range(len(tokens)))).long().split(top_k, 1)


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_parity(name):
    tokens, scores = story_logprobs(name)
    errors = np.abs(scores - reference_logprobs(reference_in_fp32(name), tokens))
    print(f"{name}: mean {errors.mean():.4f}, worst {errors.max():.4f}")
    assert_within(errors, 0.01)


def test_parity_with_experts_and_that_other_choices_are_near_ties():
    (tokens, scores), reference = story_logprobs(EXPERTS), reference_in_fp32(EXPERTS)
    free = np.abs(scores - reference_logprobs(reference, tokens, round_pages=False))
    assert free.mean() < 0.01
    margins = []

    def follow(choices, _router, _inputs, own):
        logits = own[0]
        taken = logits.gather(1, choices)
        margins.append(logits.scatter(1, choices, -torch.inf).amax(1) - taken.amin(1))
        return logits, taken.softmax(1), choices

    for layer, choices in zip(reference.model.layers, chosen_experts(EXPERTS, tokens), strict=True):
        layer.block_sparse_moe.router.register_forward_hook(functools.partial(follow, choices))
    led = np.abs(scores - reference_logprobs(reference, tokens, round_pages=False))
    # By how much the reference prefers an expert that Baton left out.
    margin = torch.cat(margins)
    print(f"mean {free.mean():.4f}, worst {free.max():.4f}; on Baton's choices {led.mean():.4f} and {led.max():.4f}")
    print(f"{(margin > 0).sum()} of {len(margin)} choices differ, by at most {margin.max():.4f}")
    assert margin.max() < 0.01
    assert_within(led, 0.01)


def test_int8_keeps_the_perplexity_of_experts_within_a_percent():
    exact, narrow = (np.exp(-story_logprobs(EXPERTS, quantization=one)[1].mean()) for one in (None, "int8"))
    print(f"perplexity {exact:.3f}, and {narrow:.3f} in int8")
    assert 0 < abs(narrow / exact - 1) < 0.01


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_experts_answer_alike_through_a_handoff(quantization):
    prompts = [STORY[:length] for length in (30, 200, 1200)]
    params = SamplingParams(max_tokens=16, temperature=0.8, seed=3, logprobs=2, ignore_eos=True)
    options = {"quantization": quantization, "kv_cache_tokens": 2048}
    with LLM(EXPERTS, enable_prefix_caching=False, **options) as llm:
        alone = [answer(llm.generate(prompt, params)[0]) for prompt in prompts]
    with LLM(EXPERTS, **HANDOFF, max_num_batched_tokens=50, **options) as llm:
        assert list(map(answer, llm.generate(prompts, params))) == alone
        assert (counter(llm, "handoffs_in"), is_idle(llm)) == (3, True)
