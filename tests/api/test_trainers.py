"""Token ids and logprobs, in the shapes that trainers read."""

import json

import pytest

from support.engines import HANDOFF_FLAGS, Server, random_prompt

PROMPT = random_prompt(40)
ROLLOUT = {"max_tokens": 25, "temperature": 1.0, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny("granite"), *HANDOFF_FLAGS, "--max-num-batched-tokens", 13) as server:
        yield server


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def chunks(server, path, **body):
    lines = server.http.post(path, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.fixture(scope="module")
def rollout(server):
    return server.complete(PROMPT, **ROLLOUT, logprobs=20, return_token_ids=True, return_tokens_as_token_ids=True)


def test_scoring_a_rollout_gives_exactly_the_logprobs_of_sampling(server, rollout):
    assert rollout["prompt_token_ids"] == PROMPT
    assert rollout["logprobs"]["tokens"] == [f"token_id:{token}" for token in rollout["token_ids"]]
    whole = PROMPT + rollout["token_ids"]
    scored = server.complete(whole, max_tokens=0, prompt_logprobs=0)
    first, *scores = scored["prompt_logprobs"]
    assert (first, scored["text"], scored["logprobs"]) == (None, "", None)
    assert [list(score) for score in scores] == [[str(token)] for token in whole[1:]]
    own = [next(iter(score.values())) for score in scores[len(PROMPT) - 1 :]]
    assert [score["logprob"] for score in own] == rollout["logprobs"]["token_logprobs"]
    # A token that is not among the twenty likeliest is listed after them.
    places = [
        list(top).index(name) + 1
        for name, top in zip(rollout["logprobs"]["tokens"], rollout["logprobs"]["top_logprobs"], strict=True)
    ]
    assert [min(score["rank"], 21) for score in own] == places
    assert min(places) < 21 < max(score["rank"] for score in own)


def test_the_prompt_and_the_reply_each_list_as_many_as_were_asked_for(server):
    choice = server.complete(PROMPT, max_tokens=3, logprobs=1, prompt_logprobs=3, return_token_ids=True)
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1] * len(choice["token_ids"])
    for token, score in zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True):
        assert next(iter(score)) == str(token)
        assert {one["rank"] for one in score.values()} == {1, 2, 3, score[str(token)]["rank"]}
    assert server.post(PROMPT, prompt_logprobs=1, stream=True).json()["error"]["param"] == "prompt_logprobs"
    assert "token_ids" not in server.complete(PROMPT)


def test_a_chat_gives_the_prompts_fields_once(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], **ROLLOUT, "n": 2, "return_token_ids": True}
    whole = post(server, "/v1/chat/completions", **body, prompt_logprobs=1)
    assert whole["prompt_token_ids"] == post(server, "/tokenize", messages=body["messages"])["tokens"]
    assert len(whole["prompt_logprobs"]) == len(whole["prompt_token_ids"])
    first, *others = streamed = chunks(server, "/v1/chat/completions", **body)
    assert (first["prompt_token_ids"], any("prompt_token_ids" in one for one in others)) == (
        whole["prompt_token_ids"],
        False,
    )
    for choice in whole["choices"]:
        own = [one["choices"][0] for one in streamed if one["choices"][0]["index"] == choice["index"]]
        assert [token for one in own for token in one["token_ids"]] == choice["token_ids"]


def test_vllms_token_route(server, rollout):
    body = {"model": "m", "token_ids": PROMPT, "sampling_params": ROLLOUT | {"logprobs": 1}, "cache_salt": "v1"}
    reply = post(server, "/inference/v1/generate", **body)
    (choice,) = reply["choices"]
    assert (choice["token_ids"], choice["finish_reason"], bool(reply["request_id"])) == (
        rollout["token_ids"],
        "length",
        True,
    )
    assert [one["logprob"] for one in choice["logprobs"]["content"]] == rollout["logprobs"]["token_logprobs"]
    streamed = chunks(server, "/inference/v1/generate", **body)
    assert [token for one in streamed for token in one["choices"][0]["token_ids"]] == rollout["token_ids"]
    scoring = {"token_ids": PROMPT + choice["token_ids"], "sampling_params": {"max_tokens": 1, "prompt_logprobs": 1}}
    scores = post(server, "/inference/v1/generate", **scoring)["prompt_logprobs"][len(PROMPT) :]
    assert [next(iter(score.values()))["logprob"] for score in scores] == rollout["logprobs"]["token_logprobs"]
    for wrong in {"temperature": "hot"}, {"use_beam_search": True}:
        error = server.http.post("/inference/v1/generate", json=body | {"sampling_params": wrong}).json()["error"]
        assert min(wrong) in error["message"]


def test_trls_token_route(server, rollout):
    extra = {"seed": ROLLOUT["seed"], "ignore_eos": True}
    body = {"prompts": [PROMPT, [5]], "images": None, "n": 2, "top_k": -1, "max_tokens": 25, "generation_kwargs": extra}
    reply = post(server, "/generate/", **body)
    assert (reply["prompt_ids"], len(reply["completion_ids"])) == ([PROMPT, [5]], 4)
    assert reply["completion_ids"][0] == rollout["token_ids"] != reply["completion_ids"][1]
    assert reply["logprobs"][0] == [[one] for one in rollout["logprobs"]["token_logprobs"]]
    assert reply["logprob_token_ids"][0] == [[token] for token in rollout["token_ids"]]
    assert post(server, "/generate/", **body, logprobs=None)["logprobs"] is None
    assert all(
        one == sorted(one, reverse=True) for one in post(server, "/generate/", **body, logprobs=3)["logprobs"][0]
    )
