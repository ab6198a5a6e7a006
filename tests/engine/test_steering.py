"""Pauses, new weights and adapters, with real processes."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton import LLM, InvalidRequestError, LoRARequest, SamplingParams
from support.adapters import write_adapter
from support.checkpoints import edit_tensors
from support.engines import (
    HANDOFF,
    HANDOFF_FLAGS,
    Command,
    Server,
    answer,
    counter,
    is_idle,
    random_prompt,
    wait_until,
    workers,
)

PROMPT = random_prompt(70)
PARAMS = SamplingParams(max_tokens=30, temperature=0, logprobs=0, ignore_eos=True)
FIELDS = {"max_tokens": 30, "logprobs": 0}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """A hybrid model before and after training, and two adapters."""
    root = tmp_path_factory.mktemp("trained")
    edit_tensors(shutil.copytree(tiny("granite"), root / "new"), lambda own: {k: 0.9 * v for k, v in own.items()})
    for seed, name in enumerate("ab"):
        write_adapter(
            tiny("granite"), root / name, seed, r=4 + 16 * seed, target_modules=["in_proj", "q_proj", "o_proj"]
        )
    return {"old": str(tiny("granite")), **{name: str(root / name) for name in ("new", "a", "b")}}


@pytest.fixture(scope="module")
def right(folders):
    """The logprobs of PROMPT's reply on a lone worker that has only ever had these weights, by them and the adapter."""
    found = {}
    for weights in ("old", "new"):
        with LLM(folders[weights], enable_lora=True, enable_prefix_caching=False) as llm:
            for name in ("m", "a", "b"):
                adapter = None if name == "m" else LoRARequest(name, 1, folders[name])
                found[weights, name] = llm.generate(PROMPT, PARAMS, lora_request=adapter)[0].logprobs
    assert len({tuple(logprobs) for logprobs in found.values()}) == 6
    return found


@pytest.fixture(scope="module")
def running(folders, plants):
    flags = "--enable-lora", "--lora-modules", f"a={folders['a']}", "--admin-key", "admin"
    with Server(folders["old"], *HANDOFF_FLAGS, *flags, env=plants.env) as server:
        yield server


@pytest.fixture
def server(running, folders, plants):
    yield running
    plants.clear()
    change(running, "/resume")
    change(running, "/update_weights_from_disk", model_path=folders["old"])
    change(running, "/load_lora_adapter", lora_name="a", lora_path=folders["a"])
    change(running, "/reset_prefix_cache")
    wait_until(lambda: is_idle(running))


def change(server, path, status=200, **body):
    response = server.http.post(path, json=body, headers={"Authorization": "Bearer admin"})
    assert response.status_code == status, response.text
    return response.text


def ask(server, model="m"):
    return server.complete(PROMPT, model=model, **FIELDS)["logprobs"]["token_logprobs"]


def cached_tokens(server, model="m"):
    return server.post(PROMPT, model=model).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def begin_held(pool, server, plants, work):
    """It stands at its tenth token."""
    plants.turn_on(f"hold-step-from-{len(PROMPT) + 9}")
    begun = pool.submit(work, server)
    plants.reached("step")
    return begun


def weight_copies(server):
    pids = [server.process.pid, *(worker["pid"] for worker in workers(server).values())]
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return len({line.split()[4] for line in lines if "memfd:baton-weights" in line})


def test_an_update_reaches_every_worker_and_no_reply_mixes(server, folders, plants, right):
    with ThreadPoolExecutor() as pool:
        begun = begin_held(pool, server, plants, ask)
        update = pool.submit(change, server, "/update_weights_from_disk", model_path=folders["new"])
        wait_until(lambda: weight_copies(server) == 2)
        assert not update.done()
        plants.clear()
    assert (begun.result(), "success" in update.result()) == (right["old", "m"], True)
    assert (server.status()["weights"]["path"], cached_tokens(server)) == (folders["new"], 0)
    handoffs = counter(server, "handoffs_in")
    assert [ask(server, name) for name in "ma"] == [right["new", name] for name in "ma"]
    assert (counter(server, "handoffs_in") - handoffs, counter(server, "handoffs_failed")) == (2, 0)
    wait_until(lambda: weight_copies(server) == 1)


def test_a_worker_that_restarts_has_the_new_weights_and_adapters(server, folders, plants, right, tmp_path):
    change(server, "/update_weights", weight_dir=str(shutil.copytree(folders["new"], tmp_path / "step")))
    change(server, "/load_lora_adapter", lora_name="a", lora_path=folders["b"])
    shutil.rmtree(tmp_path / "step")
    with ThreadPoolExecutor() as pool:
        begun = begin_held(pool, server, plants, lambda server: ask(server, "a"))
        for worker in workers(server).values():
            os.kill(worker["pid"], signal.SIGKILL)
        plants.clear()
    assert begun.result() == right["new", "b"]
    wait_until(lambda: {worker["state"] for worker in workers(server).values()} == {"ready"})


def test_a_bad_checkpoint_is_refused_and_the_old_weights_go_on(server, folders, right, tiny, tmp_path):
    cut, diverged = (shutil.copytree(folders["new"], tmp_path / name) for name in ("cut", "diverged"))
    os.truncate(cut / "model.safetensors", 20_000)
    edit_tensors(diverged, lambda own: own | {"model.norm.weight": own["model.norm.weight"] / 0})
    ask(server)
    for path, words in [
        (cut, "damaged or incomplete"),
        (diverged, "model.norm.weight holds a NaN"),
        (tiny("llama"), "other layers"),
        (folders["a"], "holds an adapter"),
        ("no/such", "there is no folder"),
        ("", "a path is"),
    ]:
        assert words in change(server, "/update_weights_from_disk", 400, model_path=str(path))
    assert (cached_tokens(server), ask(server)) == (64, right["old", "m"])
    wait_until(lambda: weight_copies(server) == 1)


def test_a_pause_aborts_what_runs_and_holds_what_comes(server, plants, right):
    with ThreadPoolExecutor() as pool:
        begun = begin_held(pool, server, plants, lambda server: server.complete(PROMPT, **FIELDS))
        change(server, "/pause")
        choice, later = begun.result(), pool.submit(ask, server)
        assert (choice["finish_reason"], choice["logprobs"]["token_logprobs"]) == ("abort", right["old", "m"][:10])
        plants.clear()
        wait_until(lambda: server.status()["requests"] == 1 and is_idle(server))
        assert (server.http.get("/is_paused").json(), later.done()) == ({"is_paused": True}, False)
        assert server.http.get("/health").status_code == 200
        change(server, "/resume")
    assert later.result() == right["old", "m"]


def test_a_route_that_cannot_tell_of_an_abort_fails(server, plants):
    body = {"prompts": [PROMPT], "generation_kwargs": {"ignore_eos": True}}
    with ThreadPoolExecutor() as pool:
        begun = begin_held(pool, server, plants, lambda server: server.http.post("/generate/", json=body))
        change(server, "/pause")
    assert begun.result().status_code == 503


def test_a_pause_can_wait_for_what_runs(server, plants, right):
    with ThreadPoolExecutor() as pool:
        begun = begin_held(pool, server, plants, ask)
        pause = pool.submit(change, server, "/pause?mode=wait")
        wait_until(lambda: server.status()["paused"])
        assert not pause.done()
        plants.clear()
        assert (begun.result(), "paused" in pause.result()) == (right["old", "m"], True)
    assert "mode" in change(server, "/pause?mode=soon", 400)


def test_a_kept_reply_ends_on_its_own_weights_and_a_held_one_gets_the_new(server, folders, plants, right):
    with ThreadPoolExecutor() as pool:
        begun = begin_held(pool, server, plants, ask)
        change(server, "/pause?mode=keep&clear_cache=false")
        later = pool.submit(ask, server)
        plants.clear()
        wait_until(lambda: server.status()["requests"] == 2 and is_idle(server))
        change(server, "/update_weights_from_disk", model_path=folders["new"])
        assert (begun.result(), later.done()) == (right["old", "m"], False)
        change(server, "/resume")
    assert later.result() == right["new", "m"]


def test_a_reset_empties_every_cache(server):
    assert [cached_tokens(server), cached_tokens(server)] == [0, 64]
    change(server, "/reset_prefix_cache")
    assert not any(pool["cached"] for worker in workers(server).values() for pool in worker["pools"].values())
    assert cached_tokens(server) == 0


def test_adapters_come_and_go_and_share_no_prefix(server, folders, right):
    assert server.post(PROMPT, model="b").status_code == 404
    change(server, "/v1/load_lora_adapter", lora_name="b", lora_path=folders["b"])
    assert [(one.id, getattr(one, "parent", None)) for one in server.openai.models.list()] == [
        ("m", None),
        ("a", "m"),
        ("b", "m"),
    ]
    assert [cached_tokens(server, name) for name in "mabmab"] == [0, 0, 0, 64, 64, 64]
    assert [ask(server, name) for name in "mab"] == [right["old", name] for name in "mab"]
    assert "loaded already" in change(server, "/v1/load_lora_adapter", 400, lora_name="b", lora_path=folders["a"])
    assert "name of the model" in change(server, "/v1/load_lora_adapter", 400, lora_name="m", lora_path=folders["a"])
    assert "adapter_config" in change(server, "/load_lora_adapter", 400, lora_name="b", lora_path=folders["new"])
    assert ask(server, "b") == right["old", "b"]
    change(server, "/v1/load_lora_adapter", lora_name="b", lora_path=folders["a"], load_inplace=True)
    assert ask(server, "b") == right["old", "a"]
    change(server, "/v1/unload_lora_adapter", lora_name="b")
    change(server, "/v1/unload_lora_adapter", 404, lora_name="b")
    assert server.post(PROMPT, model="b").status_code == 404


def test_replacing_an_adapter_waits_only_for_its_own_replies(server, folders, plants, right):
    with ThreadPoolExecutor() as pool:
        begun = begin_held(pool, server, plants, ask)
        change(server, "/load_lora_adapter", lora_name="a", lora_path=folders["b"])
        plants.clear()
    assert (begun.result(), ask(server, "a")) == (right["old", "m"], right["old", "b"])


@pytest.mark.parametrize(
    "path", ["/pause", "/resume", "/reset_prefix_cache", "/update_weights_from_disk", "/v1/load_lora_adapter"]
)
def test_only_the_admin_may_steer_and_no_web_page(running, path):
    headers = {"Authorization": "Bearer admin", "Origin": "https://a.example"}
    assert [running.http.post(path, headers=some).status_code for some in ({}, headers)] == [401, 403]


def test_adapters_share_a_batch_and_the_same_calls_work_from_python(folders, right):
    prompts, names = [random_prompt(5 + 9 * index) for index in range(9)], [None, "a", "b"] * 3
    with LLM(folders["old"], enable_lora=True, max_num_batched_tokens=23, speculative_tokens=2, **HANDOFF) as llm:
        for name in "ab":
            llm.load_lora_adapter(name, folders[name])
        together = llm.generate(prompts, PARAMS, lora_request=names)
        assert llm.reset_prefix_cache()
        alone = [
            llm.generate(prompt, PARAMS, lora_request=name)[0] for prompt, name in zip(prompts, names, strict=True)
        ]
        assert list(map(answer, together)) == list(map(answer, alone))
        llm.pause()
        llm.update_weights_from_disk(Path(folders["new"]))
        llm.resume()
        assert llm.generate(PROMPT, PARAMS, lora_request="b")[0].logprobs == right["new", "b"]
        llm.unload_lora_adapter("b")
        with pytest.raises(InvalidRequestError, match="no adapter 'b'"):
            llm.generate(PROMPT, lora_request="b")
        with pytest.raises(InvalidRequestError, match="nothing was changed"):
            llm.update_weights_from_disk(folders["a"])


def test_a_call_brings_its_adapter_anew_when_the_id_changes(folders, right, tmp_path, monkeypatch):
    monkeypatch.setattr("baton.serve.llm.MAX_ADAPTERS", 2)
    with LLM(folders["old"], enable_lora=True) as llm:
        for step, name in enumerate("ab"):
            shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True)
            (reply,) = llm.generate(PROMPT, PARAMS, lora_request=LoRARequest("policy", step, tmp_path))
            assert reply.logprobs == right["old", name]
        for name in "xyx":
            llm.generate(PROMPT, lora_request=LoRARequest(name, 1, folders["a"]))
        assert list(llm.status()["adapters"]) == ["x", "y"]


def test_workers_on_other_hosts_catch_up_and_tell_the_next_router(folders, right, tmp_path):
    def worker(role):
        flags = "--role", role, "--name", role, "--threads", 1, "--max-local-prefill", 0, "--enable-lora"
        return Command("worker", folders["old"], "--router", router.url, *flags)

    def states():
        return [one["state"] for one in workers(router).values()]

    step = shutil.copytree(folders["new"], tmp_path / "step")
    with Server(folders["old"], command="router") as router, worker("decode"):
        wait_until(lambda: states() == ["ready"], 60)
        change(router, "/update_weights_from_disk", model_path=str(step))
        change(router, "/v1/load_lora_adapter", lora_name="a", lora_path=folders["a"])
        router.process.terminate()
        router.process.wait()
        with Server(folders["old"], "--port", router.port, command="router") as router:
            wait_until(lambda: states() == ["ready"], 60)
            edit_tensors(step, lambda own: {name: -one for name, one in own.items()})
            with worker("prefill"):
                wait_until(lambda: states() == ["ready", "stale"], 60)
                assert (ask(router, "a"), counter(router, "handoffs_in")) == (right["new", "a"], 0)
                shutil.copytree(folders["new"], step, dirs_exist_ok=True)
                change(router, "/reset_prefix_cache")
                assert (states(), ask(router, "a")) == (["ready", "ready"], right["new", "a"])
                assert counter(router, "handoffs_in") == 1
