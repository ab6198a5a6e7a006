"""Real servers and engines, and ways to watch them."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import httpx
import openai
import psutil
import pytest

BATON = [sys.executable, "-m", "baton"]
HANDOFF = {"prefill": 1, "decode": 1, "max_local_prefill": 0}
HANDOFF_FLAGS = ["--prefill", "1", "--decode", "1", "--max-local-prefill", "0"]
_PORTS = iter(range(20_000 + 200 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 32_768))
NIXL = pytest.param("nixl", marks=pytest.mark.skipif(not find_spec("nixl"), reason="NIXL is not installed"))


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(1, 400), k=length)


def wait_until(condition, deadline_s=30):
    """The deadline only keeps a failing test from hanging."""
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < deadline_s, "the condition never came true"
        # Asking a server takes CPU from the other tests, so a long wait asks less often.
        time.sleep(min(0.01 + waited_s / 20, 0.05))
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workers(engine):
    return {worker["id"]: worker for worker in engine.status()["workers"]}


def counter(engine, name, worker=None):
    return sum(status["counters"][name] for key, status in workers(engine).items() if worker in (None, key))


def is_idle(engine):
    return all(
        not (worker["running"] or worker["waiting"] or any(pool["used"] for pool in worker["pools"].values()))
        for worker in workers(engine).values()
    )


def answer(completion):
    """All that the same-answer promise covers."""
    return completion.text, completion.token_ids, completion.logprobs, completion.top_logprobs, completion.finish_reason


def free_port():
    """Below those that the kernel hands out and apart from other test processes', so nothing takes it meanwhile."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is left")


class Command:
    def __init__(self, *words, env=None, prefix=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, *BATON, *map(str, words)], stdout=self._log, stderr=self._log, env=env
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return Path(self._log.name).read_text()


class Server(Command):
    def __init__(self, model, *flags, env=None, command="serve"):
        super().__init__(command, model, "--port", 0, "--served-model-name", "m", *flags, env=env)
        try:
            wait_until(lambda: "serving" in self.log or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.log
        except BaseException as error:
            error.add_note(self.log)
            self.process.kill()
            raise
        host, port = re.search(r"serving .* at http://([\d.]+):(\d+)", self.log).groups()
        self.port, self.url = int(port), f"http://{host.replace('0.0.0.0', '127.0.0.1')}:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        super().__exit__()

    def begin_stop(self):
        self.process.terminate()
        wait_until(lambda: "a second Ctrl-C" in self.log)

    def status(self):
        return self.http.get("/status").json()

    def post(self, prompt, **fields):
        return self.http.post("/v1/completions", json=_body(prompt, fields))

    def complete(self, prompt, **fields):
        response = self.post(prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    def send(self, prompt, receive_buffer_bytes=None, headers=b"", path=b"/v1/completions", **fields):
        """Sends a request on a bare socket, which the test reads or closes as it likes."""
        body = json.dumps(_body(prompt, fields)).encode()
        sock = socket.socket()
        if receive_buffer_bytes:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
        sock.connect(("127.0.0.1", self.port))
        sock.sendall(
            b"POST %s HTTP/1.1\r\nHost: baton\r\n%sContent-Length: %d\r\n\r\n%s" % (path, headers, len(body), body)
        )
        return sock


def _body(prompt, fields):
    return {"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields}
