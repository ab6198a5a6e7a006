"""How the server idles, reports its health and ends."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from baton.serve.connection import QUIET_S
from support.engines import HANDOFF_FLAGS, Server, has_ended, random_prompt, wait_until, workers
from support.planting import Plants


class Client(HTTPConnection):
    """It reuses its connection without a look, unless a reply has told it not to."""

    def __init__(self, server):
        super().__init__("127.0.0.1", server.port, timeout=60)
        self.connect()

    def ask(self, stream=False):
        self.put(stream)
        return self.getresponse()

    def put(self, stream=False):
        body = {"prompt": random_prompt(8), "max_tokens": 8, "ignore_eos": True, "stream": stream}
        self.request("POST", "/v1/completions", json.dumps(body))


def test_sigterm_finishes_running_work_and_refuses_more(tiny, tmp_path):
    plants = Plants(tmp_path)
    with Server(tiny("llama"), *HANDOFF_FLAGS, env=plants.env) as server, ThreadPoolExecutor(1) as pool:
        children = psutil.Process(server.process.pid).children()
        silent, idle = Client(server), Client(server)
        idle.ask().read()
        plants.turn_on("hold-copy")
        running = pool.submit(server.complete, random_prompt(50))
        plants.reached("copy")
        server.begin_stop()
        assert idle.sock.recv(1) == b""
        assert silent.ask().status == 503
        # Each on a new connection, and for longer than uvicorn takes to close its port.
        for _ in range(10):
            time.sleep(0.05)
            assert httpx.post(f"{server.url}/v1/completions", json={"prompt": [1]}, trust_env=False).status_code == 503
        assert [server.http.get(path).status_code for path in ("/health", "/metrics")] == [503, 200]
        plants.clear()
        assert running.result()["finish_reason"] == "length"
        assert server.process.wait(30) == 0
        assert [has_ended(child) for child in children] == [True, True]


def test_a_stop_serves_one_more_request_on_each_connection_in_use(tiny, tmp_path):
    plants = Plants(tmp_path)
    plants.turn_on("patient")
    with Server(tiny("llama"), "--shutdown-timeout", 600, env=plants.env) as server:
        streaming, idle, _ = clients = [Client(server) for _ in range(3)]
        idle.ask().read()
        plants.turn_on("hold-step-from-10")
        stream = streaming.ask(stream=True)
        server.begin_stop()
        assert Client(server).ask().status == 503
        plants.clear()
        assert b'"length"' in stream.read() and not stream.will_close
        for client in clients:
            # Long enough for a server that had nothing to wait for to leave.
            time.sleep(0.15)
            reply = client.ask()
            assert (reply.status, reply.will_close, b'"length"' in reply.read()) == (200, True, True)
        assert server.process.wait(30) == 0


def test_a_stop_takes_no_request_after_a_stream_whose_like_would_be_cut_short(tiny, tmp_path):
    plants = Plants(tmp_path)
    plants.turn_on("hold-step-from-10")
    with Server(tiny("llama"), "--shutdown-timeout", 3, env=plants.env) as server:
        stream = (client := Client(server)).ask(stream=True)
        time.sleep(1.5)
        server.begin_stop()
        plants.clear()
        assert b'"length"' in stream.read()
        with pytest.raises(ConnectionError):
            client.ask()


def test_a_stop_does_not_take_its_own_stall_for_a_clients_silence(tiny, tmp_path):
    plants = Plants(tmp_path)
    plants.turn_on("hold-step-from-10")
    with Server(tiny("llama"), env=plants.env) as server:
        stream = (client := Client(server)).ask(stream=True)
        server.begin_stop()
        plants.clear()
        stream.read()
        (process := psutil.Process(server.process.pid)).suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        client.put()
        time.sleep(QUIET_S + 0.1)
        process.resume()
        assert client.getresponse().status == 200


def test_a_stop_takes_no_request_that_a_pause_would_hold(tiny, tmp_path):
    plants = Plants(tmp_path)
    plants.turn_on("patient")
    with Server(tiny("llama"), "--admin-key", "k", "--shutdown-timeout", 5, env=plants.env) as server:
        client = Client(server)
        assert server.http.post("/pause", headers={"Authorization": "Bearer k"}).is_success
        server.begin_stop()
        assert client.ask().status == 503


def test_work_that_outlasts_the_deadline_gets_an_error_event(tiny):
    with Server(tiny("mamba2"), "--shutdown-timeout", 0) as server:
        settings = {"max_tokens": 30_000, "extra_body": {"ignore_eos": True}}
        chunks = server.openai.completions.create(model="m", prompt="The", stream=True, **settings)
        next(chunks)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shut down"):
            for chunk in chunks:
                assert chunk.choices[0].finish_reason is None
        assert server.process.wait(30) == 0


def test_a_killed_server_leaves_no_process_or_shared_memory(tiny):
    with Server(tiny("llama"), *HANDOFF_FLAGS) as server:
        server.complete(random_prompt(50))
        children = psutil.Process(server.process.pid).children()
        # Other tests use /dev/shm meanwhile, so its listing would say nothing.
        for process in (psutil.Process(server.process.pid), *children):
            mappings = [line.split() for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines()]
            shared = [fields[5] for fields in mappings if fields[1] == "rw-s"]
            assert shared and all(name.startswith(("/memfd:", "anon_inode:")) for name in shared), shared
        children[0].suspend()
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)))


def test_health_follows_progress(tiny):
    with Server(tiny("llama")) as server:
        os.kill(workers(server)["both-0"]["pid"], signal.SIGSTOP)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert workers(server)["both-0"]["state"] == "stuck"
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert "did not answer" in server.log
        assert server.complete([1, 2, 3])["finish_reason"] == "length"


def test_idle_workers_never_wake(tiny):
    with Server(tiny("llama"), *HANDOFF_FLAGS, "--threads", 2) as server:
        server.complete(random_prompt(50))
        threads = [
            psutil.Process(t.id) for child in psutil.Process(server.process.pid).children() for t in child.threads()
        ]

        def slept_through_a_second():
            before = [(thread.num_ctx_switches(), thread.cpu_times()) for thread in threads]
            time.sleep(1.2)
            return before == [(thread.num_ctx_switches(), thread.cpu_times()) for thread in threads]

        wait_until(slept_through_a_second)
