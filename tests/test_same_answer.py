"""Text, tokens and logprobs are bit-identical, however a request is run.

This is through real processes, for each way of keeping state. `models/test_same_bits.py` covers every family.
"""

import functools
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton import LLM, SamplingParams
from support.checkpoints import KINDS, MIXES, REAL_MODEL
from support.engines import HANDOFF, answer, counter, is_idle, random_prompt, wait_until, workers

GREEDY = SamplingParams(max_tokens=20, temperature=0, logprobs=2, ignore_eos=True)
SEEDED = SamplingParams(max_tokens=20, temperature=0.9, top_p=0.95, top_k=50, seed=11, logprobs=2, ignore_eos=True)
LENGTHS = [1, 2, 15, 16, 17, 33, 70]


@pytest.fixture(scope="module", params=[REAL_MODEL, *KINDS])
def case(request, tiny):
    """A model, its prompts, and the answers that each prompt gets alone, cold and in one piece."""
    real = request.param == REAL_MODEL
    model = REAL_MODEL if real else tiny(request.param)
    # The longest crosses a split of the attention kernel while it decodes.
    prompts = [random_prompt(length) for length in LENGTHS + ([] if real else [250])]
    with LLM(model, enable_prefix_caching=False, max_num_batched_tokens=512, threads=2) as llm:
        alone = [answer(llm.generate(prompt, params)[0]) for params in (GREEDY, SEEDED) for prompt in prompts]
    assert alone[: len(prompts)] != alone[len(prompts) :]
    return functools.partial(LLM, model), prompts, alone


def together(llm, prompts):
    return [answer(completion) for params in (GREEDY, SEEDED) for completion in llm.generate(prompts, params)]


def test_batched_and_cached(case):
    start, prompts, alone = case
    with start(threads=1) as llm:
        assert together(llm, prompts) == alone
        assert llm.generate(prompts[6], GREEDY)[0].cached_tokens == 64
        assert is_idle(llm)


def test_a_step_budget_of_one(case):
    start, prompts, alone = case
    with start(max_num_batched_tokens=1) as llm:
        assert [answer(completion) for completion in llm.generate(prompts[:5], SEEDED)] == alone[len(prompts) :][:5]


def test_chunked(case):
    start, prompts, alone = case
    with start(max_num_batched_tokens=7, threads=3, block_size=8, state_slots=5) as llm:
        assert together(llm, prompts) == alone


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preempted_and_recomputed_in_chunks(case, prefix_caching):
    start, prompts, alone = case
    with start(kv_cache_tokens=64, max_num_batched_tokens=9, enable_prefix_caching=prefix_caching) as llm:

        def answers_alike_and_preempts():
            assert list(map(answer, llm.generate(prompts[:6], SEEDED))) == alone[len(prompts) :][:6]
            # Recurrent state does not grow, so a model with nothing else is never preempted.
            return counter(llm, "preemptions") > 0 or list(llm.status()["workers"][0]["pools"]) == ["state"]

        # On a busy machine, a small model may finish each prompt before the next one reaches it.
        wait_until(answers_alike_and_preempts)
        assert is_idle(llm)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_handed_off(case, transport):
    start, prompts, alone = case
    with start(**HANDOFF, transport=transport, prefill_args="--max-num-batched-tokens 24") as llm:
        assert together(llm, prompts) == alone
        assert counter(llm, "handoffs_in") >= len(prompts) - 1
        assert counter(llm, "prefill_tokens", "decode-0") == 2 * len(prompts)
        assert counter(llm, "handoffs_failed") == 0
        assert is_idle(llm)


@pytest.mark.parametrize(("name", "transport"), list(zip(MIXES, itertools.cycle(["shm", "tcp"]))))
def test_a_handoff_the_next_turn_and_a_workers_death(tiny, plants, name, transport):
    prompts = [random_prompt(length) for length in [*LENGTHS, 250]]
    with LLM(tiny(name), enable_prefix_caching=False) as llm:
        alone = together(llm, prompts)
        history = prompts[-1] + alone[len(prompts) - 1][1] + random_prompt(9)
        (next_turn,) = llm.generate(history, SEEDED)
    with plants.in_workers(), LLM(tiny(name), **HANDOFF, transport=transport) as llm, ThreadPoolExecutor(1) as pool:
        assert together(llm, prompts) == alone
        assert counter(llm, "prefill_tokens", "decode-0") == 2 * len(prompts)
        plants.turn_on(f"hold-step-from-{len(history) + 5}")
        disturbed = pool.submit(llm.generate, history, SEEDED)
        plants.reached("step")
        os.kill(workers(llm)["decode-0"]["pid"], signal.SIGKILL)
        plants.clear()
        assert answer(disturbed.result()[0]) == answer(next_turn)
        assert disturbed.result()[0].cached_tokens >= 224
        wait_until(lambda: workers(llm)["decode-0"]["restarts"] and is_idle(llm))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3"])
def test_speculation(tiny, name):
    # Not every random model falls into a loop. With three tokens to choose from, the drafts have something to find.
    prompts = [random_prompt(length) * 3 for length in (1, 5, 30)]
    settings = {"temperature": 0}, {"temperature": 0.15}, {"logit_bias": dict.fromkeys((5, 6, 7), 100)}

    def answers(llm):
        return [answer(reply) for one in settings for reply in llm.generate(prompts, SEEDED, max_tokens=300, **one)]

    with LLM(tiny(name)) as llm:
        plain = answers(llm)
        assert is_idle(llm)
    for layout in {}, HANDOFF:
        with LLM(tiny(name), speculative_tokens=6, kv_cache_tokens=400, **layout) as llm:
            assert answers(llm) == plain, layout
            assert is_idle(llm)
            assert 0 < counter(llm, "accepted_tokens") < counter(llm, "drafted_tokens"), layout


@pytest.mark.parametrize("name", ["gpt2", "granite"])
def test_int8(tiny, name):
    prompts = [random_prompt(length) for length in LENGTHS]
    with LLM(tiny(name), quantization="int8", threads=1, enable_prefix_caching=False) as llm:
        alone = [answer(llm.generate(prompt, params)[0]) for params in (GREEDY, SEEDED) for prompt in prompts]
    with LLM(tiny(name), quantization="int8", threads=2, max_num_batched_tokens=11, **HANDOFF) as llm:
        assert together(llm, prompts) == alone


def test_an_8_bit_cache_has_half_the_bytes_to_hand_off(tiny):
    prompts, settings = [random_prompt(length) for length in LENGTHS], {"kv_cache_dtype": "fp8", "block_size": 8}
    with LLM(tiny("gemma3"), **settings, enable_prefix_caching=False) as llm:
        alone = [answer(llm.generate(prompt, params)[0]) for params in (GREEDY, SEEDED) for prompt in prompts]
    moved_bytes = []
    for given in settings, settings | {"kv_cache_dtype": "auto"}:
        with LLM(tiny("gemma3"), **given, max_num_batched_tokens=11, **HANDOFF) as llm:
            assert (together(llm, prompts) == alone) == (given is settings)
            moved_bytes.append(counter(llm, "handoff_bytes"))
    assert 0.5 < moved_bytes[0] / moved_bytes[1] < 0.55
