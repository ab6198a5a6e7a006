"""Windows and recurrent state through real workers."""

import contextlib
import functools
import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton import LLM, SamplingParams
from support.checkpoints import KINDS, WINDOW
from support.engines import HANDOFF, answer, counter, is_idle, random_prompt, wait_until, workers
from support.executors import served_unit_bytes

PAGE = 16
PARAMS = SamplingParams(max_tokens=40, temperature=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def lone_answers(tiny):
    with contextlib.ExitStack() as engines:
        engine = functools.cache(lambda name: engines.enter_context(LLM(tiny(name), enable_prefix_caching=False)))
        yield lambda name, prompts: [answer(completion) for completion in engine(name).generate(prompts, PARAMS)]


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
def test_an_import_moves_only_live_pages_that_it_lacks_and_stays_within_the_window(tiny, lone_answers, name):
    page_bytes = served_unit_bytes(tiny(name), PAGE)
    cases = [(length, hit) for length in (300, 305, 312) for hit in (0, 64, 208, 272, length)]
    prompts = [random_prompt(length, hit) for length, hit in cases]
    with LLM(tiny(name), **HANDOFF) as llm:
        for (length, hit), prompt, alone in zip(cases, prompts, lone_answers(name, prompts), strict=True):
            cached = {"full": set(), "window": set()}
            if hit:
                llm.generate(prompt[:hit], max_tokens=1)
                cached = {"full": set(range(hit // PAGE)), "window": set(range((hit - WINDOW) // PAGE, hit // PAGE))}
            before = counter(llm, "handoff_bytes")
            assert answer(llm.generate(prompt, PARAMS)[0]) == alone
            pages = math.ceil((length - 1) / PAGE)
            live = {"full": set(range(pages)), "window": set(range((length - WINDOW) // PAGE, pages))}
            lacking = sum(len(live[kind] - cached[kind]) * size for kind, size in page_bytes.items())
            assert counter(llm, "handoff_bytes") - before == lacking, (length, hit)
        assert workers(llm)["decode-0"]["pools"]["window"]["peak"] <= math.ceil(WINDOW / PAGE) + 2


@pytest.mark.parametrize("layout", [{}, HANDOFF])
def test_prompts_far_longer_than_the_window_pool(tiny, lone_answers, layout):
    prompts = [random_prompt(1500, seed) for seed in range(3)]
    with LLM(tiny("mistral"), kv_cache_tokens=4 * PAGE, **layout) as llm:
        assert [answer(completion) for completion in llm.generate(prompts, PARAMS)] == lone_answers("mistral", prompts)
        assert counter(llm, "handoffs_in") == (3 if layout else 0)
        assert is_idle(llm)


@pytest.mark.parametrize("name", ["mamba2", "granite"])
@pytest.mark.parametrize("limit", [{"state_slots": 1}, {"state_slots": 3}, {"max_num_seqs": 2}])
def test_many_more_clients_than_slots_with_a_stalled_decode_worker(tiny, lone_answers, name, limit):
    prompts = [random_prompt(20 + 3 * index) for index in range(24)]
    with LLM(tiny(name), **HANDOFF, **limit) as llm, ThreadPoolExecutor(1) as pool:
        pid = workers(llm)["decode-0"]["pid"]
        completions = pool.submit(llm.generate, prompts, PARAMS)
        wait_until(lambda: counter(llm, "handoffs_in"))
        os.kill(pid, signal.SIGSTOP)
        alone = lone_answers(name, prompts)
        # For the prefill worker to get as far ahead as it may.
        time.sleep(0.5)
        os.kill(pid, signal.SIGCONT)
        assert [answer(completion) for completion in completions.result()] == alone
        assert is_idle(llm)


@pytest.mark.parametrize("name", KINDS)
def test_recycled_memory_carries_nothing_over(tiny, lone_answers, name):
    prompts = [random_prompt(length) for length in (1, 2, 17, 50)]
    options = {"kv_cache_tokens": 400, "state_slots": 4, "max_num_batched_tokens": 1, "enable_prefix_caching": False}
    with LLM(tiny(name), **HANDOFF, **options) as llm:
        for worker in workers(llm).values():
            pools = [fd for fd in Path(f"/proc/{worker['pid']}/fd").iterdir() if "memfd:baton-" in os.readlink(fd)]
            pools = [fd for fd in pools if "weights" not in os.readlink(fd)]
            assert pools
            for fd in pools:
                with fd.open("r+b") as memory:
                    memory.write(b"\xff" * fd.stat().st_size)
        assert [answer(completion) for completion in llm.generate(prompts, PARAMS)] == lone_answers(name, prompts)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("layout", [{}, HANDOFF, {"prefill": 1, "decode": 1}])
def test_system_prompts_and_conversations_hit(tiny, lone_answers, name, layout):
    system = random_prompt(100)
    with LLM(tiny(name), **layout) as llm:
        turns = [llm.generate(system + random_prompt(30, seed), PARAMS)[0] for seed in range(3)]
        assert turns[2].cached_tokens == 96
        history = turns[0].prompt_token_ids + turns[0].token_ids + random_prompt(9)
        (turn,) = llm.generate(history, PARAMS)
    # The prefill worker saw the last prompt, but not its answer.
    assert turn.cached_tokens == (128 if layout == HANDOFF else 160)
    assert [answer(turn)] == lone_answers(name, [history])


def test_a_conversation_goes_on_where_its_history_lies_but_a_shared_prefix_is_handed_off(tiny):
    with LLM(tiny("granite"), prefill=1, decode=1) as llm:
        (first,) = llm.generate(random_prompt(20), PARAMS, max_tokens=600)
        history = first.prompt_token_ids + first.token_ids
        assert llm.generate(history + random_prompt(50), PARAMS)[0].cached_tokens == 608
        assert counter(llm, "prefill_tokens", "prefill-0") == counter(llm, "handoffs_failed") == 0
        llm.generate(history + random_prompt(50, 1), PARAMS)
        assert counter(llm, "handoffs_in") == 1
