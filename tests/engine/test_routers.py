"""Several routers that share their workers, and the replacement of every process under load."""

import contextlib
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import edit_tensors
from support.engines import Command, Server, counter, free_port, is_idle, random_prompt, wait_until, workers
from support.planting import RAISING_PROMPT

NAMES = ["decode", "prefill"]


def worker(model, name, role, *urls, flags=(), **settings):
    routers = (word for url in urls for word in ("--router", url))
    flags = "--name", name, "--role", role, "--threads", 1, "--max-local-prefill", 0, *flags
    return Command("worker", *routers, model, *flags, **settings)


def ask(router, seed=0, **fields):
    return router.complete(random_prompt(40, seed), max_tokens=20, logprobs=1, **fields)


def sees(router, names, routers):
    states = {name: (one["state"], one["routers"]) for name, one in workers(router).items()}
    return states == dict.fromkeys(names, ("ready", routers))


class Pair:
    """Two routers, with a worker of each role."""

    def __init__(self, stack, model, env):
        self._stack, self._model, self._ports = stack, model, [free_port(), free_port()]
        urls, flags = [f"http://127.0.0.1:{port}" for port in self._ports], ["--max-num-seqs", 2]
        for name in NAMES:
            stack.enter_context(worker(model, name, name, *urls, flags=flags, env=env))
        with ThreadPoolExecutor() as pool:
            self.routers = list(pool.map(self._router, self._ports))
        self.wait_until_whole()

    def restart(self, index):
        self.routers[index] = self._router(self._ports[index])
        self.wait_until_whole()

    def wait_until_whole(self):
        wait_until(lambda: all(sees(router, NAMES, 2) and is_idle(router) for router in self.routers), 60)

    def _router(self, port):
        return self._stack.enter_context(Server(self._model, "--port", port, "--max-waiting", 1, command="router"))


@pytest.fixture(scope="module")
def running(tiny, plants):
    with contextlib.ExitStack() as stack:
        yield Pair(stack, tiny("granite"), plants.env)


@pytest.fixture
def pair(running, plants):
    yield running
    plants.clear()
    running.wait_until_whole()


def test_both_give_one_answer_and_share_the_workers_caches(pair):
    first, second = pair.routers
    right = ask(first)
    reply = second.post(random_prompt(40), max_tokens=20, logprobs=1).json()
    assert (reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == (right, 32)


def test_a_role_and_a_drain_set_at_one_hold_at_the_other(pair):
    def duties(router):
        return [(one["role"], one["state"]) for one in workers(router).values()]

    first, second = pair.routers
    first.http.patch("/workers/prefill", json={"role": "both"}).raise_for_status()
    second.http.patch("/workers/decode", json={"draining": True}).raise_for_status()
    wait_until(lambda: duties(first) == duties(second) == [("decode", "drained"), ("both", "ready")])
    generated = counter(first, "generated_tokens", "prefill")
    ask(first, 1)
    assert counter(first, "generated_tokens", "prefill") == generated + 20
    second.http.patch("/workers/prefill", json={"role": "prefill"}).raise_for_status()
    first.http.patch("/workers/decode", json={"draining": False}).raise_for_status()
    wait_until(lambda: duties(first) == duties(second) == [("decode", "ready"), ("prefill", "ready")])


def test_the_queues_limit_counts_the_other_routers_requests(pair, plants):
    first, second = pair.routers
    plants.turn_on("hold-step-from-0")
    with contextlib.ExitStack() as streams:
        for count in range(1, 4):
            streams.enter_context(first.send([count], max_tokens=5, stream=True))
        plants.reached("step")
        wait_until(lambda: sum(workers(second)["decode"][name] for name in ("running", "waiting")) == 3)
        assert second.post([9], max_tokens=1).status_code == 429


def test_a_ticket_is_good_once_at_either(pair):
    first, second = pair.routers
    ticket = first.post(prompt := random_prompt(70), max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    exported = []
    # So that another worker than the ticket's gets the request.
    first.http.patch("/workers/decode", json={"draining": True}).raise_for_status()
    wait_until(lambda: workers(second)["decode"]["state"] == "drained")
    for router in first, second:
        before = counter(router, "handoffs_in", "prefill")
        router.complete(prompt, max_tokens=1, kv_transfer_params=ticket.json()["kv_transfer_params"])
        exported.append(counter(router, "handoffs_in", "prefill") - before)
        wait_until(lambda: counter(first, "handoffs_in") == counter(second, "handoffs_in"))
    first.http.patch("/workers/decode", json={"draining": False}).raise_for_status()
    assert exported == [1, 0]


def test_new_weights_at_one_wait_for_the_others_replies_and_then_hold_at_both(pair, plants, tiny, tmp_path):
    def update(router, path):
        router.http.post("/update_weights_from_disk", json={"model_path": str(path)}).raise_for_status()

    first, second = pair.routers
    edit_tensors(shutil.copytree(tiny("granite"), tmp_path / "new"), lambda own: {k: 0.9 * v for k, v in own.items()})
    old = ask(second)
    plants.turn_on("hold-step-from-45")
    with ThreadPoolExecutor() as pool:
        begun = pool.submit(ask, second)
        plants.reached("step")
        updating = pool.submit(update, first, tmp_path / "new")
        wait_until(lambda: first.status()["weights"]["path"])
        assert not updating.done() and not second.status()["weights"]["path"]
        plants.clear()
        assert (begun.result(), updating.result()) == (old, None)
    assert ask(second) == ask(first) != old
    update(second, tiny("granite"))
    assert ask(first) == old


def test_a_pause_at_one_waits_for_the_others_replies_and_a_resume_at_either_ends_it(pair, plants):
    first, second = pair.routers
    right = ask(second)
    plants.turn_on("hold-step-from-45")
    with ThreadPoolExecutor() as pool:
        begun = pool.submit(ask, second)
        plants.reached("step")
        pausing = pool.submit(first.http.post, "/pause?mode=wait")
        wait_until(lambda: second.status()["paused"])
        held = pool.submit(ask, second)
        wait_until(lambda: second.status()["requests"] == 2)
        assert not pausing.done()
        plants.clear()
        assert (pausing.result().status_code, begun.result(), held.done()) == (200, right, False)
        second.http.post("/resume").raise_for_status()
        assert held.result() == ask(first) == right


def test_a_request_that_fails_its_steps_harms_none_of_the_other_routers(pair, plants):
    first, second = pair.routers
    long = {"max_tokens": 200, "logprobs": 1}
    right, generated = first.complete(random_prompt(40), **long), counter(first, "generated_tokens")
    plants.turn_on("slow")
    plants.turn_on("poison")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(first.complete, random_prompt(40), **long)
        wait_until(lambda: counter(first, "generated_tokens") > generated)
        assert "even when run alone" in second.post(RAISING_PROMPT).text
        plants.clear()
        assert running.result() == right


def test_a_routers_death_frees_its_requests_and_disturbs_no_other(pair, plants):
    first, second = pair.routers
    right, pids = ask(second, 2), [one["pid"] for one in workers(second).values()]
    plants.turn_on("slow")
    with first.send(random_prompt(8), max_tokens=2000, stream=True) as lost, ThreadPoolExecutor() as pool:
        lost.recv(1)
        plants.turn_on("hold-step-from-45")
        other = pool.submit(ask, second, 2)
        plants.reached("step")
        assert workers(second)["decode"]["running"] == 2
        first.process.kill()
        wait_until(lambda: workers(second)["decode"]["running"] == 1)
        plants.clear()
        assert other.result() == right
    assert is_idle(second) and [one["pid"] for one in workers(second).values()] == pids
    pair.restart(0)


@pytest.mark.skipif(os.geteuid() or not shutil.which("unshare"), reason="a hosts file of its own needs root")
def test_every_process_is_replaced_under_load_behind_one_name(tiny, tmp_path):
    """As a headless Service lists the routers' pods, and a load balancer takes each out before it is stopped."""

    def list_routers(*numbers):
        with hosts.open("r+") as file:
            file.write("".join(f"127.0.0.{number} routers.test\n" for number in numbers).ljust(99))

    def start_router(number):
        flags = "--host", f"127.0.0.{number}", "--port", port
        return stack.enter_context(Server(model, *flags, command="router"))

    def start_worker(name):
        mount = f'mount --bind {hosts} /etc/hosts && exec "$@"'
        own = {"prefix": ["unshare", "--mount", "sh", "-c", mount, "sh"], "flags": ["--host", "127.0.0.1"]}
        return stack.enter_context(worker(model, name, name.partition("-")[0], f"routers.test:{port}", **own))

    def client(seed):
        while not stopping.is_set():
            with choosing:
                (router,) = serving
                response = router.http.send(request(router, seed), stream=True)
            response.read()
            assert [line.partition('"choices"')[2] for line in response.text.splitlines()] == right[seed]
            served.append(router)

    def request(router, seed):
        body = {"prompt": random_prompt(40, seed), "max_tokens": 60, "temperature": 0, "logprobs": 1, "stream": True}
        return router.http.build_request("POST", "/v1/completions", json=body | {"ignore_eos": True})

    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    model, port, hosts, served = tiny("granite"), free_port(), tmp_path / "hosts", []
    hosts.touch()
    list_routers(2)
    stopping, choosing = threading.Event(), threading.Lock()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        olds, serving = [start_worker(f"{role}-1") for role in NAMES], [start_router(2)]
        wait_until(lambda: sees(serving[0], ["decode-1", "prefill-1"], 1), 60)
        texts = [serving[0].http.send(request(serving[0], seed)).text for seed in range(2)]
        right = [[line.partition('"choices"')[2] for line in text.splitlines()] for text in texts]
        clients = [pool.submit(client, seed) for seed in range(2)]
        try:
            news = [start_worker(f"{role}-2") for role in NAMES]
            list_routers(2, 3)
            new_router = start_router(3)
            wait_until(lambda: sees(new_router, ["decode-1", "decode-2", "prefill-1", "prefill-2"], 2), 90)
            with choosing:
                old_router, serving[0] = serving[0], new_router
                list_routers(3)
            for old in old_router, *olds:
                old.process.terminate()
                assert old.process.wait(30) == 0
                count = len(served)
                wait_until(lambda count=count: len(served) > count + 2 or any(one.done() for one in clients))
        finally:
            stopping.set()
        assert [one.result() for one in clients] == [None, None] and set(served) == {old_router, new_router}
        wait_until(lambda: sees(new_router, ["decode-2", "prefill-2"], 1) and is_idle(new_router))
        assert all(new.process.poll() is None for new in news)
