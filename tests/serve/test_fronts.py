"""`--api-server-count`, through real processes."""

import contextlib
import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.checkpoints import edit_tensors
from support.engines import (
    HANDOFF_FLAGS,
    Command,
    Server,
    counter,
    has_ended,
    is_idle,
    random_prompt,
    wait_until,
    workers,
)
from support.planting import Plants

ADMIN_KEY = "not-for-the-process-list"


class Pinned(Server):
    """One connection, and so one front."""

    def __init__(self, server):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        limits = httpx.Limits(keepalive_expiry=None)
        self.http = httpx.Client(base_url=server.url, headers=headers, timeout=60, limits=limits, trust_env=False)
        response = self.http.get("/status")
        self._address = response.extensions["network_stream"].get_extra_info("client_addr")
        fronts = [psutil.Process(one["pid"]) for one in response.json()["fronts"] if one["state"] == "ready"]
        (self.process,) = (one for one in fronts if self.is_connected_to(one))

    def is_connected_to(self, front):
        return self._address in [link.raddr for link in front.net_connections()]

    def ask(self, seed=0, **fields):
        return self.complete(random_prompt(40, seed), max_tokens=20, logprobs=1, **fields)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([one.name, *sorted(set(one.labels.values()) - {"m"})]): one.value for one in samples}

    @contextlib.contextmanager
    def streaming(self):
        body = {"prompt": random_prompt(8), "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            next(lines := response.iter_lines())
            yield lines


def states(server):
    return [(one["state"], one["restarts"]) for one in server.status()["fronts"]]


def one_at_each(server, names=("prefill-0", "decode-0")):
    def is_whole():
        members = {name: (one["state"], one["routers"]) for name, one in workers(server).items()}
        return members == dict.fromkeys(names, ("ready", 2)) and {state for state, _ in states(server)} == {"ready"}

    def attempt():
        pair = Pinned(server), Pinned(server)
        return pair[0].process != pair[1].process and pair

    wait_until(is_whole, 60)
    return wait_until(attempt)


@pytest.fixture(scope="module")
def server(tiny, plants, tmp_path_factory):
    """Its model's folder is gone once it has started, as a trainer's may be."""
    model = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("fronts") / "model")
    flags = "-asc", 2, "--seed", 1, "--threads", 1, "--max-num-seqs", 2, "--admin-key", ADMIN_KEY
    with Server(model, *flags, *HANDOFF_FLAGS, "--prefill-args", "--kv-cache-tokens 512", env=plants.env) as server:
        shutil.rmtree(model)
        # A connection for each call, which no front's death can break.
        server.http.headers["Connection"] = "close"
        yield server


@pytest.fixture
def fronts(server, plants):
    yield one_at_each(server)
    plants.clear()
    wait_until(lambda: is_idle(server) and not server.status()["requests"])


def test_they_take_turns_and_give_one_answer_but_draw_their_own_seeds(server, fronts):
    first, second = fronts
    assert [Pinned(server).process for _ in range(4)] == [first.process, second.process] * 2
    assert first.ask(temperature=1) != second.ask(temperature=1)
    assert first.ask() == second.ask()
    assert server.log.count("serving m") == 1 and "WARNING" not in server.log
    assert not any(ADMIN_KEY in " ".join(one.process.cmdline()) for one in fronts)


def test_each_describes_the_whole_server(fronts, server, plants):
    first, second = fronts
    before, generated = first.metrics(), counter(first, "generated_tokens")
    for count, (asked, other) in enumerate([fronts, fronts[::-1]], 1):
        asked.ask(count)
        assert counter(other, "generated_tokens") == generated + 20 * count
    wait_until(lambda: is_idle(first))
    after = first.metrics()
    assert after == second.metrics()
    grown = {name: after[name] - before[name] for name in before}
    assert (grown["vllm:generation_tokens_total"], grown["vllm:e2e_request_latency_seconds_count"]) == (40, 2)
    assert (grown["baton:handoffs_in_total decode-0"], after["baton:worker_ready decode decode-0"]) == (2, 1)
    for front in fronts:
        activity = front.http.get("/activity").json()
        assert sum(one["output_tokens"] for one in activity["seconds"]) == after["vllm:generation_tokens_total"]
        assert len(activity["requests"]) == after["vllm:e2e_request_latency_seconds_count"]
    plants.turn_on("slow")
    with contextlib.ExitStack() as stack:
        for seed in range(6):
            stack.enter_context(server.send(random_prompt(8, seed), max_tokens=2000))
        wait_until(lambda: all(workers(front)["decode-0"]["waiting"] == 4 for front in fronts))
        for front in fronts:
            status, metrics = front.status(), front.metrics()
            assert (status["requests"], [one["requests"] for one in status["fronts"]]) == (6, [3, 3])
            assert (metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]) == (2, 4)
            assert front.http.get("/get_load").json() == {"load": 6}


def test_a_change_at_one_holds_at_the_other(fronts, tiny, tmp_path):
    first, second = fronts
    edit_tensors(shutil.copytree(tiny("llama"), tmp_path / "new"), lambda own: {k: 0.9 * v for k, v in own.items()})
    old = second.ask()
    first.http.post("/update_weights_from_disk", json={"model_path": str(tmp_path / "new")}).raise_for_status()
    assert second.ask() == first.ask() != old
    second.http.post("/pause").raise_for_status()
    assert first.status()["paused"]
    first.http.post("/resume").raise_for_status()
    for draining, state in (True, "drained"), (False, "ready"):
        first.http.patch("/workers/prefill-0", json={"draining": draining}).raise_for_status()
        wait_until(lambda state=state: workers(second)["prefill-0"]["state"] == state)


def test_a_workers_restart_shows_at_both(fronts):
    right, models = fronts[0].ask(), fronts[0].http.get("/v1/models").json()
    os.kill(workers(fronts[0])["decode-0"]["pid"], signal.SIGKILL)
    wait_until(lambda: workers(fronts[1])["decode-0"]["state"] == "starting")
    # The prefill worker's small pool does not become the limit meanwhile.
    assert fronts[1].http.get("/v1/models").json() == models and models["data"][0]["max_model_len"] > 512
    for front in fronts:
        wait_until(lambda front=front: workers(front)["decode-0"]["state"] == "ready")
        assert (front.ask(), workers(front)["decode-0"]["restarts"]) == (right, 1)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_front_that_fails_is_replaced_and_loses_only_its_own_streams(server, fronts, plants, fault):
    first, second = fronts
    right, restarts = second.ask(), sum(count for _, count in states(server))
    models = second.http.get("/v1/models").json()
    plants.turn_on("slow")
    with first.streaming() as lost, ThreadPoolExecutor() as pool:
        plants.turn_on("hold-step-from-45")
        other = pool.submit(second.ask)
        plants.reached("step")
        before = Pinned(server).metrics()
        first.process.send_signal(fault)
        # Of these new connections, every other one would be its turn.
        assert [server.http.get("/get_load").status_code for _ in range(4)] == [200] * 4
        assert fault == signal.SIGKILL or not has_ended(first.process)
        wait_until(lambda: workers(server)["decode-0"]["running"] == 1)
        plants.clear()
        assert other.result() == right
        with pytest.raises(httpx.TransportError):
            list(lost)
    while sorted(state for state, _ in states(server)) != ["ready", "ready"]:
        assert server.complete(random_prompt(40), max_tokens=20, logprobs=1) == right
    assert has_ended(first.process) and sum(count for _, count in states(server)) == restarts + 1
    for front in one_at_each(server):
        after = front.metrics()
        assert (front.ask(), front.http.get("/v1/models").json()) == (right, models)
        assert [name for name in before if "_total" in name and after[name] < before[name]] == []


def test_a_front_that_computes_outlives_one_that_froze_later(server, fronts, plants):
    busy, frozen = fronts
    plants.turn_on(f"busy-{busy.process.pid}")
    frozen.http.get("/activity")
    wait_until(lambda: "stuck" in [state for state, _ in states(frozen)])
    frozen.process.suspend()
    wait_until(lambda: has_ended(frozen.process))
    plants.clear()
    assert busy.ask() and not has_ended(busy.process)


def test_the_clients_of_a_stopping_front_move_to_another(server, fronts, plants):
    idle, other = fronts
    right, active = other.ask(), wait_until(lambda: (one := Pinned(server)).process == idle.process and one)
    plants.turn_on("hold-step-from-45")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(active.post, random_prompt(40), max_tokens=20)
        plants.reached("step")
        # One of these is dealt to it before the parent can know.
        idle.process.suspend()
        dealt = [server.send(random_prompt(8), max_tokens=1) for _ in range(2)]
        time.sleep(0.05)
        idle.process.terminate()
        idle.process.resume()
        wait_until(lambda: "stopping" in [state for state, _ in states(other)])
        wait_until(lambda: not idle.is_connected_to(idle.process))
        assert idle.http.get("/health").status_code == 200
        plants.clear()
        assert running.result().headers["connection"] == "close"
    for sock in dealt:
        with sock:
            assert sock.recv(12) == b"HTTP/1.1 200"
    assert idle.ask() == active.ask() == right
    wait_until(lambda: has_ended(idle.process))


def test_a_stop_finishes_running_work_and_stores_the_cache_and_a_second_ends_the_rest(tiny, plants, tmp_path):
    with Server(tiny("llama"), "--api-server-count", 2, "--cache-dir", tmp_path, env=plants.env) as server:
        server.http.headers["Connection"] = "close"
        (first, second), children = one_at_each(server, ["both-0"]), psutil.Process(server.process.pid).children()
        for name in "slow", "hold-rename", "hold-step-from-100":
            plants.turn_on(name)
        with second.streaming() as endless, ThreadPoolExecutor() as pool:
            running = pool.submit(first.complete, random_prompt(100), max_tokens=2)
            plants.reached("step")
            # As a service manager does.
            for process in server.process, first.process, second.process:
                process.terminate()
            wait_until(lambda: {state for state, _ in states(server)} == {"stopping"})
            (plants.folder / "hold-step-from-100").unlink()
            assert running.result()["finish_reason"] == "length"
            assert [first.post([1]).status_code, first.http.get("/metrics").status_code] == [503, 200]
            assert first.post([1]).headers["connection"] == "close"
            server.process.send_signal(signal.SIGINT)
            assert "shut down" in json.loads([line for line in endless if "{" in line][-1][5:])["error"]["message"]
        wait_until(lambda: has_ended(first.process) and has_ended(second.process))
        # Only now can anything be stored, and that takes a while.
        plants.turn_on("slow-disk")
        (plants.folder / "hold-rename").unlink()
        assert server.process.wait(30) == 0
        plants.clear()
        assert len(children) == 3 and all(map(has_ended, children))
        assert "restarting" not in server.log and server.log.count("stopping") == 1
        assert sum(path.is_file() for path in tmp_path.rglob("*")) > 100 // 16


def test_all_fronts_stay_while_one_awaits_a_request_which_is_refused_if_no_worker_is_left(tiny, tmp_path):
    plants = Plants(tmp_path)
    plants.turn_on("patient")
    with Server(tiny("llama"), "-asc", 2, "--shutdown-timeout", 20, command="router", env=plants.env) as router:
        router.http.headers["Connection"] = "close"
        with Command("worker", tiny("llama"), "--router", router.url, "--name", "one"):
            client, other = one_at_each(router, ["one"])
        other.http.close()
        wait_until(lambda: not workers(client))
        router.process.terminate()
        for _ in range(5):
            wait_until(lambda: [state for state, _ in states(router)] == ["stopping"] * 2)
            time.sleep(0.1)
        assert client.post([1]).status_code == 503


def test_a_worker_joins_every_front_of_a_router_and_they_die_with_it(tiny):
    with contextlib.ExitStack() as stack:
        router = stack.enter_context(Server(tiny("llama"), "-asc", 2, "--admin-key", ADMIN_KEY, command="router"))
        refusal = router.http.post("/pause", headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        assert (refusal.status_code, "no worker" in refusal.text) == (503, True)
        stack.enter_context(Command("worker", tiny("llama"), "--router", router.url, "--name", "w", "--threads", 1))
        router.http.headers["Connection"] = "close"
        first, second = one_at_each(router, ["w"])
        right = first.ask()
        assert (counter(second, "generated_tokens"), second.ask()) == (20, right)
        first.process.kill()
        wait_until(lambda: sorted(states(router)) == [("ready", 0), ("ready", 1)])
        fronts = one_at_each(router, ["w"])
        assert [front.ask() for front in fronts] == [right, right]
        with socket.create_connection(("127.0.0.1", router.port)) as old_worker:
            old_worker.sendall(b"GET /cluster HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: baton\r\n\r\n")
            assert b"too old for --api-server-count" in old_worker.recv(60)
        fronts[0].process.suspend()
        router.process.kill()
        wait_until(lambda: all(has_ended(front.process) for front in fronts))
