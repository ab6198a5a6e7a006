"""`baton.LLM`, called as vLLM's is."""

import pytest

from baton import LLM, InvalidRequestError, SamplingParams, StartupError
from baton.deploy import progress
from support.engines import counter, random_prompt

PROMPTS = ["Hello, my name is", "The ferry left"]
SAMPLED = SamplingParams(temperature=0.8, top_p=0.95, ignore_eos=True, stop_token_ids=None)


def start(tiny, **options):
    return LLM(
        model=tiny("llama"), seed=0, trust_remote_code=True, tensor_parallel_size=1, max_model_len=200, **options
    )


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny, hf_overrides=None, distributed_executor_backend=None, enable_sleep_mode=False) as llm:
        yield llm


def test_the_quick_start(llm):
    outputs = llm.generate(PROMPTS, sampling_params=SAMPLED, use_tqdm=False)
    assert [(one.prompt, one.request_id, one.finished) for one in outputs] == [
        (PROMPTS[0], "0", True),
        (PROMPTS[1], "1", True),
    ]
    assert [(one.outputs[0].text, one.outputs[0].token_ids) for one in outputs] == [
        (one.text, one.token_ids) for one in outputs
    ]
    messages, tokenizer = [{"role": "user", "content": "Hi"}], llm.get_tokenizer()
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    tokenizer.chat_template = "its own copy"
    assert llm.chat([messages], sampling_params=SAMPLED, tools=None)[0].prompt == rendered


def test_each_prompt_may_have_its_own_form_and_params(llm):
    params = [SamplingParams(n=n, max_tokens=2 * n, seed=1, logprobs=2, ignore_eos=True) for n in (3, 1, 2)]
    prompts = [{"prompt": PROMPTS[0]}, {"prompt_token_ids": [5, 6]}, PROMPTS[1]]
    together = llm.generate(prompts, params)
    assert together == [llm.generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]
    assert [[len(choice.token_ids) for choice in one.outputs] for one in together] == [[6] * 3, [2], [4] * 2]
    first, second, _ = together[0].outputs
    assert (second.index, first.token_ids != second.token_ids) == (1, True)
    assert [score[token].logprob for token, score in zip(first.token_ids, first.logprobs, strict=True)] == together[
        0
    ].logprobs
    (scored,) = llm.generate(together[0].prompt_token_ids + second.token_ids, max_tokens=0, prompt_logprobs=2)
    assert (scored.prompt_logprobs[-6:], scored.token_ids) == (second.logprobs, [])
    assert second.cumulative_logprob == sum(next(iter(score.values())).logprob for score in second.logprobs)
    stopped = llm.generate(prompts[0], params[0], stop_token_ids=[first.token_ids[2]])[0].outputs[0]
    assert (stopped.stop_reason, first.stop_reason) == (first.token_ids[2], None)


@pytest.mark.parametrize(
    "bad",
    [random_prompt(201), random_prompt(195), "", [400_000], {"prompt": "a", "multi_modal_data": {"image": 1}}, None],
)
def test_a_bad_prompt_is_named_before_any_work(llm, bad):
    before = counter(llm, "prefill_tokens")
    with pytest.raises(InvalidRequestError, match="at index 4 of the prompts"):
        llm.generate([*PROMPTS * 2, bad, *PROMPTS])
    assert counter(llm, "prefill_tokens") == before


def test_mistakes_are_explained(llm, tiny):
    with pytest.raises(InvalidRequestError, match="sampling_params has 1 entries for 2 prompts"):
        llm.generate(PROMPTS, [SAMPLED])
    with pytest.raises(InvalidRequestError, match="start it with --enable-lora"):
        llm.load_lora_adapter("a", tiny("llama"))
    with pytest.raises(TypeError, match="did you mean max_num_seqs"):
        start(tiny, max_seqs=1)
    with pytest.raises(StartupError, match="pipeline_parallel_size cannot be 2"):
        start(tiny, pipeline_parallel_size=2)


def test_a_long_job_shows_its_progress(llm, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    for use_tqdm in (False, True):
        with caplog.at_level("INFO", "baton"):
            llm.generate(PROMPTS, use_tqdm=use_tqdm)
        assert any(" of 2 (" in line for line in caplog.messages) == use_tqdm


def test_a_seed_repeats_a_run_and_a_generation_config_can_be_overridden(tiny):
    runs = []
    for _ in range(2):
        with start(tiny, override_generation_config={"top_k": 1}) as llm:
            runs.append([one.token_ids for one in llm.generate(PROMPTS[:1] * 2, SAMPLED, top_k=0)])
            assert llm.generate(PROMPTS, SAMPLED) == llm.generate(PROMPTS, SAMPLED, temperature=0)
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
