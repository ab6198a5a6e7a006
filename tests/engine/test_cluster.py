"""`baton router` and `baton worker`, started separately."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from baton.deploy.front import load_front
from baton.deploy.options import Options
from baton.models.loader import load_model
from baton.protocol.control import Counters, Duty, Hello, Join, WorkerStatus
from baton.protocol.messages import Peer
from baton.transport.handshake import RefusedError
from baton.transport.joining import RouterAddress, ask_to_join, reach_router
from support.checkpoints import edit_json
from support.engines import Command, Server, counter, free_port, is_idle, random_prompt, wait_until, workers
from support.networks import hosts, run

LOGGED = "--log-format", "json", "--enable-log-requests"
PROBES = "health", "live", "metrics"


def worker(model, port, role, *flags, router_host="127.0.0.1", **settings):
    flags = "--role", role, "--name", role, "--threads", 1, "--max-local-prefill", 0, *flags
    return Command("worker", model, "--router", f"http://{router_host}:{port}", *flags, **settings)


def request_ids(process):
    return [json.loads(line).get("request_id") for line in process.log.splitlines()]


def wait_for(router, *names):
    wait_until(lambda: sorted(workers(router)) == sorted(names), 60)


def ask(server, seed, length=40):
    return server.complete(random_prompt(length, seed), max_tokens=20, logprobs=1)


@pytest.fixture(scope="module")
def without_weights(tiny, tmp_path_factory):
    return shutil.copytree(
        tiny("gemma3"), tmp_path_factory.mktemp("front") / "m", ignore=lambda *_: ["model.safetensors"]
    )


def test_any_order_of_starts_and_stops(tiny, without_weights):
    port, health = free_port(), f"http://127.0.0.1:{(health_port := free_port())}/health"
    with (
        worker(tiny("gemma3"), port, "decode", "--health-port", health_port, *LOGGED) as decode,
        worker(tiny("gemma3"), port, "prefill", *LOGGED) as prefill,
    ):
        wait_until(lambda: "waiting for the router" in decode.log, 60)
        assert [httpx.get(health.replace("health", path)).status_code for path in PROBES] == [503, 200, 404]
        with Server(without_weights, "--port", port, *LOGGED, command="router") as router:
            wait_for(router, "prefill", "decode")
            router.http.headers["X-Request-Id"] = "a/b@c"
            right = ask(router, 0)
            assert counter(router, "prefill_tokens", "decode") == 1
            assert [httpx.get(health.replace("health", path)).status_code for path in PROBES] == [200, 200, 404]
            wait_until(lambda: all("a/b@c" in request_ids(process) for process in (router, prefill, decode)))
            pids = [one["pid"] for one in workers(router).values()]
            with router.send(random_prompt(8), max_tokens=400, stream=True) as stream:
                stream.recv(1)
                router.process.kill()

        with Server(without_weights, "--port", port, command="router") as router:
            wait_for(router, "prefill", "decode")
            assert (is_idle(router), [one["pid"] for one in workers(router).values()]) == (True, pids)
            reply = router.post(random_prompt(40), max_tokens=20, logprobs=1).json()
            assert (reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == (right, 32)
            for how in (signal.SIGKILL, signal.SIGSTOP):
                os.kill(pid := workers(router)["decode"]["pid"], how)
                assert ask(router, 0) == right
                wait_until(lambda: workers(router).get("decode", {}).get("pid", pid) != pid)
            decode.process.terminate()
            assert (decode.process.wait(30), ask(router, 0)) == (0, right)
            assert "decode left: it was told to stop" in router.log


def test_a_role_and_a_drain_outlast_the_router(tiny):
    def duties(router):
        wait_for(router, "decode", "prefill")
        return [(one["role"], one["state"]) for one in workers(router).values()]

    port, model = free_port(), tiny("llama")
    with worker(model, port, "decode"), worker(model, port, "prefill"):
        with Server(model, "--port", port, command="router") as router:
            assert duties(router) == [("decode", "ready"), ("prefill", "ready")]
            router.http.patch("/workers/prefill", json={"role": "both"}).raise_for_status()
            router.http.patch("/workers/decode", json={"draining": True}).raise_for_status()
        with Server(model, "--port", port, command="router") as router:
            assert duties(router) == [("decode", "drained"), ("both", "ready")]


def test_a_process_that_dies_during_the_dial_never_joins(tiny):
    with Server(tiny("llama"), command="router") as router, contextlib.ExitStack() as thaw:
        router.process.send_signal(signal.SIGSTOP)
        thaw.callback(router.process.send_signal, signal.SIGCONT)
        with worker(tiny("llama"), router.port, "both") as host:
            parent = psutil.Process(host.process.pid)
            wait_until(lambda: any(one.raddr and one.raddr.port == router.port for one in parent.net_connections()), 60)
            parent.children()[0].kill()
            wait_until(lambda: "restarting" in host.log)
            thaw.close()
            wait_until(lambda: router.post([1], max_tokens=1).status_code == 200, 60)
            assert router.log.count("both joined") == 1


def test_the_longest_sequence_outlasts_the_last_decode_worker(tiny):
    def limit():
        return router.http.get("/v1/models").json()["data"][0]["max_model_len"]

    with (
        Server(tiny("llama"), command="router") as router,
        worker(tiny("llama"), router.port, "prefill", "--kv-cache-tokens", 64),
    ):
        wait_for(router, "prefill")
        assert limit() == 64
        with worker(tiny("llama"), router.port, "decode", "--kv-cache-tokens", 128):
            wait_for(router, "prefill", "decode")
        wait_until(lambda: "decode" not in workers(router))
        assert limit() == 128


def test_who_is_refused(tiny, copy_of):
    edit_json((other := copy_of("llama")) / "config.json", rms_norm_eps=0.5)
    with Server(tiny("llama"), command="router") as router:
        assert (router.http.get("/health").status_code, router.post([1]).status_code) == (503, 503)
        with worker(tiny("llama"), router.port, "both", "--kv-cache-tokens", 64):
            wait_for(router, "both")
            refused = {
                "different secret": worker(
                    tiny("llama"), router.port, "decode", env={**os.environ, "BATON_SECRET": "x"}
                ),
                f"with {other}: the router's model, {tiny('llama')}, has another config": worker(
                    other, router.port, "decode"
                ),
                "differ in layout": worker(tiny("llama"), router.port, "decode", "--block-size", 8),
            }
            upgrade = b"GET /cluster HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: baton\r\n\r\n"
            for cause, greeting in {"not Baton": os.urandom(99), "speaks protocol 255": b"baton\xff"}.items():
                with socket.create_connection(("127.0.0.1", router.port)) as stranger:
                    stranger.sendall(upgrade)
                    assert stranger.recv(12) == b"HTTP/1.1 101"
                    stranger.sendall(greeting)
                    wait_until(lambda cause=cause: cause in router.log)
            for cause, command in refused.items():
                with command:
                    assert (command.process.wait(60), cause in command.log.splitlines()[-1]) == (1, True), command.log
            wait_until(lambda: f"it has {other}; the router's model, {tiny('llama')}, has" in router.log)
            assert (list(workers(router)), ask(router, 0)["finish_reason"]) == (["both"], "length")
            assert "64 tokens" in router.post(random_prompt(70)).json()["error"]["message"]


def test_a_worker_with_an_earlier_layout_of_recurrent_state_is_refused_even_as_the_first(tiny):
    async def join():
        sock, _ = await reach_router(RouterAddress.parse(router.url), os.environb[b"BATON_SECRET"])
        with sock:
            hello = Hello(Peer("old"), earlier, 64, 1, WorkerStatus(False, 0, 0, {}, Counters()))
            await ask_to_join(sock, Join("old", Duty("both"), "old", hello))

    identity = load_front(load_model(str(tiny("mamba2"))), Options()).identity
    earlier = {name: identity[name] for name in ("config", "vocabulary")}
    with (
        Server(tiny("mamba2"), command="router") as router,
        pytest.raises(RefusedError, match="has another layout of recurrent state"),
    ):
        asyncio.run(join())


def test_three_hosts_with_a_slow_link_and_partitions(tiny):
    def isolate_workers(switch):
        for port in "pd":
            run(f"bridge link set dev {port} isolated {switch}")

    def during_handoffs(seeds, fault):
        copied = counter(router, "handoff_bytes")
        replies = pool.map(lambda seed: ask(router, seed, 300), seeds)
        wait_until(lambda: counter(router, "handoff_bytes") > copied)
        fault()
        assert list(replies) == [right[seed] for seed in seeds]

    def answers_rightly(seed):
        assert ask(router, seed, 300) == ask(lone, seed, 300)
        return True

    model = tiny("granite")
    with (
        hosts("p", "d") as host,
        worker(model, 8000, "prefill", router_host="10.0.0.1", prefix=host["p"]),
        worker(model, 8000, "decode", router_host="10.0.0.1", prefix=host["d"]) as decode,
        Server(model, "--host", "0.0.0.0", "--port", 8000, command="router") as router,
        Server(model) as lone,
        ThreadPoolExecutor(4) as pool,
    ):
        assert "anyone who can reach 0.0.0.0" in router.log
        right = [ask(lone, seed, 300) for seed in range(13)]
        wait_for(router, "prefill", "decode")
        assert [one["host"] for one in workers(router).values()] == ["10.0.0.3", "10.0.0.2"]
        run("tc qdisc add dev d root tbf rate 2mbit burst 8kb latency 200ms")
        during_handoffs(range(4), lambda: None)
        assert (counter(router, "handoffs_in"), counter(router, "handoffs_failed")) == (4, 0)

        during_handoffs(range(4, 8), lambda: isolate_workers("on"))
        assert counter(router, "handoffs_failed") > 0
        failed = counter(router, "handoffs_failed")
        assert (ask(router, 12, 300), counter(router, "handoffs_failed")) == (right[12], failed)
        isolate_workers("off")
        wait_until(lambda: "answers again" in decode.log)
        wait_until(lambda: is_idle(router))

        during_handoffs(range(8, 12), lambda: run("ip link set dev d nomaster"))
        assert list(workers(router)) == ["prefill"]
        run("ip link set dev d master br0")
        wait_for(router, "prefill", "decode")
        wait_until(lambda: is_idle(router))
        # The link between the workers may turn out dead only when it is next used.
        arrived, seeds = counter(router, "handoffs_in"), itertools.count(14)
        wait_until(lambda: answers_rightly(next(seeds)) and counter(router, "handoffs_in") > arrived)
        assert is_idle(router)
