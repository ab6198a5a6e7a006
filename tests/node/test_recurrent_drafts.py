"""Speculation on models with recurrent state, which cannot take a wrong draft back, through real workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton import LLM, SamplingParams
from support.engines import HANDOFF, answer, counter, is_idle, wait_until, workers

# With so few tokens to pick from, the text repeats itself: drafts are made, and some are right.
PARAMS = SamplingParams(max_tokens=150, temperature=1, seed=5, logprobs=2, logit_bias={7: 30, 8: 29, 9: 27})
PROMPTS = [[7, 8, 7] * repeats for repeats in (1, 6, 11, 16)]


def answers(llm, prompts):
    return [answer(completion) for completion in llm.generate(prompts, PARAMS)]


@pytest.fixture(scope="module", params=["mamba2", "granite"])
def case(request, tiny, plants):
    """An engine that speculates, with too few pages for all prompts at once, and the answers of one that does not."""
    with LLM(tiny(request.param), enable_prefix_caching=False) as llm:
        plain = answers(llm, PROMPTS)
    with plants.in_workers(), LLM(tiny(request.param), speculative_tokens=6, kv_cache_tokens=256, **HANDOFF) as llm:
        yield llm, plain


def test_handed_off_and_preempted(case):
    llm, plain = case

    def answers_alike_and_preempts():
        assert answers(llm, PROMPTS) == plain
        # Only pages can run short as a sequence grows.
        return counter(llm, "preemptions") or "full" not in workers(llm)["decode-0"]["pools"]

    wait_until(answers_alike_and_preempts)
    assert 0 < counter(llm, "accepted_tokens") < counter(llm, "drafted_tokens")
    assert counter(llm, "handoffs_in") and is_idle(llm)


def test_its_worker_dies_in_mid_answer(case, plants):
    llm, plain = case
    plants.turn_on("hold-step-from-100")
    with ThreadPoolExecutor(1) as pool:
        disturbed = pool.submit(answers, llm, PROMPTS[:1])
        plants.reached("step")
        os.kill(workers(llm)["decode-0"]["pid"], signal.SIGKILL)
        plants.clear()
        assert disturbed.result() == plain[:1]
    wait_until(lambda: workers(llm)["decode-0"]["restarts"] and is_idle(llm))
