"""Workers are killed, frozen and stopped in every phase, and the client's stream does not change."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from baton import LLM, GenerationError
from support.chats import TEMPLATES
from support.engines import HANDOFF_FLAGS, Server, counter, is_idle, random_prompt, wait_until, workers
from support.planting import KILLING_PROMPT, RAISING_PROMPT, Plants

PROMPT = random_prompt(300)
PHASES = {
    "prefill": ("hold-export-from-128", "export"),
    "transfer": ("hold-copy", "copy"),
    "decode": ("hold-step-from-310", "step"),
}


def stream(server, prompt=PROMPT):
    settings = {"max_tokens": 30, "temperature": 0.9, "seed": 3, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    chunks = [
        chunk.choices[0]
        for chunk in server.openai.completions.create(model="m", prompt=prompt, stream=True, **settings)
    ]
    return "".join(chunk.text for chunk in chunks), [
        score for chunk in chunks for score in chunk.logprobs.token_logprobs
    ]


def all_ready(server):
    return all(worker["state"] == "ready" for worker in workers(server).values())


@pytest.fixture(scope="module")
def planted(tiny, tmp_path_factory):
    plants = Plants(tmp_path_factory.mktemp("plants"))
    flags = "--no-enable-prefix-caching", "--chat-template", TEMPLATES["always thinking"]
    with Server(tiny("granite"), *HANDOFF_FLAGS, *flags, env=plants.env) as server:
        yield server, plants, stream(server)


@pytest.mark.parametrize(
    ("victim", "phase", "how"),
    [
        *((victim, phase, signal.SIGKILL) for victim in ("prefill-0", "decode-0") for phase in PHASES),
        ("prefill-0", "prefill", signal.SIGSTOP),
        ("decode-0", "transfer", signal.SIGSTOP),
        ("decode-0", "decode", signal.SIGSTOP),
        ("prefill-0", "prefill", signal.SIGTERM),
        ("decode-0", "decode", signal.SIGTERM),
    ],
)
def test_the_stream_goes_on_unchanged(planted, victim, phase, how):
    (server, plants, undisturbed), (gate, place) = planted, PHASES[phase]
    plants.turn_on(gate)
    with ThreadPoolExecutor(1) as pool:
        disturbed = pool.submit(stream, server)
        plants.reached(place)
        before = workers(server)[victim]
        os.kill(before["pid"], how)
        plants.clear()
        assert disturbed.result() == undisturbed
    wait_until(lambda: server.http.get("/health") and workers(server)[victim]["restarts"] > before["restarts"])
    wait_until(lambda: all_ready(server) and is_idle(server))
    handoffs = counter(server, "handoffs_in")
    assert stream(server) == undisturbed
    assert counter(server, "handoffs_in") == handoffs + 1


def test_restrictions_and_truncation_go_on_unchanged(planted, tiny):
    """The worker dies in the middle of a forced `</think>`, or before the reasoning has ended."""
    server, plants, _ = planted
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True, "ignore_eos": True, "stop": "4<|end|>4"}
    digits = {"allowed_token_ids": [0, 17, 18, 19, 20], "bad_words": ["11", "23", "444"], **shown}
    shared = {"max_tokens": 60, "temperature": 3, "seed": 3, "truncate_prompt_tokens": 300}
    messages = [{"role": "user", "content": "7" * 3000}]
    asked = [
        shared | {"thinking_token_budget": 8, **digits},
        shared | {"thinking_token_budget": 20, "regex": "[ab]{9}"},
    ]

    def reply(fields):
        body = {"messages": messages, "logprobs": True, "guided_regex": fields.get("regex"), **fields}
        (choice,) = server.http.post("/v1/chat/completions", json=body).json()["choices"]
        message = choice["message"]
        return message["reasoning"], message["content"], [one["logprob"] for one in choice["logprobs"]["content"]]

    last = [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "7" * 270}]

    def response():
        body = {"input": messages + last, "truncation": "auto", "max_output_tokens": 30, "temperature": 3, "seed": 3}
        return server.http.post("/v1/responses", json=body).json()["output"][0]["content"][0]["text"]

    with LLM(tiny("granite"), chat_template=TEMPLATES["always thinking"], speculative_tokens=4) as alone:
        expected = [
            (one.reasoning, one.text, one.logprobs) for f in asked for one in alone.chat(messages, logprobs=0, **f)
        ]
        (shortened,) = alone.chat(last[1:], **shared | {"max_tokens": 30, "truncate_prompt_tokens": None})
    assert len(shortened.prompt_token_ids) < 310 < len(shortened.prompt_token_ids + shortened.token_ids)
    assert re.fullmatch(r"([1-4]|<\|end\|>){8}", expected[0][0])
    assert "<|end|>" in expected[0][1]
    assert re.fullmatch("[ab]{9}", expected[1][1])

    handoffs = counter(server, "handoffs_in")
    assert (list(map(reply, asked)), response()) == (expected, shortened.reasoning)
    assert counter(server, "handoffs_in") == handoffs + 3
    plants.turn_on("hold-step-from-310")
    with ThreadPoolExecutor(3) as pool:
        disturbed, truncated = pool.map(reply, asked), pool.submit(response)
        plants.reached("step")
        wait_until(lambda: server.status()["requests"] == 3)
        before = workers(server)["decode-0"]
        os.kill(before["pid"], signal.SIGKILL)
        plants.clear()
        assert (list(disturbed), truncated.result()) == (expected, shortened.reasoning)
    wait_until(lambda: workers(server)["decode-0"]["restarts"] > before["restarts"])
    wait_until(lambda: all_ready(server) and is_idle(server))


def test_a_grammar_penalties_and_a_half_matched_stop_resume_exactly(planted):
    server, plants, _ = planted
    fields = {"max_tokens": 60, "temperature": 1, "seed": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    fields |= {"guided_regex": "<[0-4]{9}[5-9]{9}[qxz]{9}>", "logprobs": 0}
    text = server.complete(PROMPT, **fields)["text"]
    # Digits are a token each, so the worker dies when the first half of the stop string has been held back.
    undisturbed = server.complete(PROMPT, stop=text[6:16], **fields)
    assert undisturbed["text"] == text[:6]
    plants.turn_on("hold-step-from-310")
    with ThreadPoolExecutor(2) as pool:
        disturbed = [pool.submit(server.complete, PROMPT, stop=stop, **fields) for stop in (text[6:16], None)]
        plants.reached("step")
        os.kill(workers(server)["decode-0"]["pid"], signal.SIGKILL)
        plants.clear()
        assert (disturbed[0].result(), disturbed[1].result()["text"]) == (undisturbed, text)
    wait_until(lambda: all_ready(server) and is_idle(server))


@pytest.mark.parametrize("poison", [KILLING_PROMPT, RAISING_PROMPT], ids=["kills", "raises"])
def test_a_poisonous_request_fails_alone(tiny, tmp_path, poison):
    plants, prompts = Plants(tmp_path), [random_prompt(20, seed) for seed in range(3)]
    with Server(tiny("llama"), env=plants.env) as server, ThreadPoolExecutor(4) as pool:
        undisturbed = [stream(server, prompt) for prompt in prompts]
        plants.turn_on("hold-step-from-25")
        mates = [pool.submit(stream, server, prompt) for prompt in prompts]
        wait_until(lambda: server.status()["requests"] == 3)
        plants.turn_on("poison")
        doomed = pool.submit(stream, server, poison)
        wait_until(lambda: server.status()["requests"] == 4)
        (tmp_path / "hold-step-from-25").unlink()
        assert [mate.result() for mate in mates] == undisturbed
        assert "even when run alone" in str(doomed.exception())
        wait_until(lambda: all_ready(server) and is_idle(server))
        assert workers(server)["both-0"]["restarts"] == (3 if poison is KILLING_PROMPT else 0)


def test_broken_numbers_fail_only_their_request(copy_of):
    folder = copy_of("llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][399] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, kv_cache_tokens=16) as llm:
        (before,) = llm.generate([1, 2], max_tokens=3, temperature=0, logprobs=0)
        with pytest.raises(GenerationError, match="not finite"):
            llm.generate([399] * 10)
        assert llm.generate([1, 2], max_tokens=3, temperature=0, logprobs=0) == [before]


def test_a_lease_is_renewed_while_the_receiver_lives_and_expires_when_it_does_not(tiny, tmp_path):
    plants = Plants(tmp_path)
    flags = [*HANDOFF_FLAGS, "--lease-seconds", 1, "--no-enable-prefix-caching"]
    with Server(tiny("llama"), *flags, env=plants.env) as server, ThreadPoolExecutor(1) as pool:
        undisturbed, decoder = stream(server), workers(server)["decode-0"]["pid"]
        plants.turn_on("hold-copy")
        disturbed = pool.submit(stream, server)
        plants.reached("copy")
        with pytest.raises(TimeoutError):
            disturbed.result(timeout=2.5)
        assert counter(server, "leases_expired") == 0
        os.kill(decoder, signal.SIGSTOP)
        wait_until(lambda: counter(server, "leases_expired"))
        assert workers(server)["prefill-0"]["pools"]["full"]["used"] == 0
        plants.clear()
        os.kill(decoder, signal.SIGCONT)
        assert disturbed.result() == undisturbed
        assert [counter(server, name, "decode-0") for name in ("handoffs_in", "prefill_tokens")] == [1, 1 + len(PROMPT)]


def test_a_restarted_prefill_worker_takes_up_the_queue(tiny, tmp_path):
    plants, prompts = Plants(tmp_path), [random_prompt(60, seed) for seed in range(5)]
    with (
        Server(tiny("llama"), *HANDOFF_FLAGS, "--max-num-seqs", 1, env=plants.env) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        plants.turn_on("hold-export-from-0")
        plants.turn_on("hold-step-from-0")
        response = pool.submit(server.post, prompts)
        plants.reached("export")
        os.kill(workers(server)["prefill-0"]["pid"], signal.SIGKILL)
        wait_until(lambda: workers(server)["prefill-0"]["restarts"] and all_ready(server))
        plants.clear()
        assert response.result().status_code == 200
        assert counter(server, "handoffs_in") == 4
