"""Real processes under hang-ups and kills, for as many minutes as are given: python tests/soak.py 30

Two routers share three workers of two widths, which serve a hybrid model with experts and have one stored cache.
It fails on a wrong token, a hang, a leak, or a request that is lost with anything but its own router.
"""

import contextlib
import json
import os
import random
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from support.checkpoints import with_four_heads, write_checkpoint
from support.engines import Command, Server, counter, free_port, is_idle, random_prompt, wait_until, workers

FAMILY, CLIENTS, REPLY_TOKENS = "qwen3_5_moe", 6, 80
RANKS = {"prefill-0": 2, "decode-0": 1, "decode-1": 2}
PROMPTS = [random_prompt(200, n % 4)[: 40 + 37 * (n % 5)] + random_prompt(5 + n, n) for n in range(24)]
FAULTS = signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP


def stream(http, port, index, salt="", most_tokens=REPLY_TOKENS):
    """Each token with its logprob. It hangs up after `most_tokens`."""
    body = {"prompt": PROMPTS[index], "max_tokens": REPLY_TOKENS, "seed": index, "logprobs": 0, "ignore_eos": True}
    body |= {"stream": True, "cache_salt": f"salt {salt}", "return_tokens_as_token_ids": True}
    got = []
    with http.stream("POST", f"http://127.0.0.1:{port}/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[5:])
                assert "error" not in event, event
                if logprobs := event["choices"][0]["logprobs"]:
                    got += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
                if most_tokens < REPLY_TOKENS and len(got) >= most_tokens:
                    break
    return got


class Soak:
    def __init__(self, stack, folder):
        self.stack, self.model = stack, write_checkpoint(folder / "model", FAMILY, **with_four_heads(FAMILY))
        with Server(self.model) as lone:
            self.right = [stream(lone.http, lone.port, index) for index in range(len(PROMPTS))]
        self.ports, self.is_over = [free_port(), free_port()], threading.Event()
        # Odd while that router is down.
        self.lives = [0, 0]
        flags = [word for port in self.ports for word in ("--router", f"127.0.0.1:{port}")]
        flags += ["--threads", 1, "--kv-cache-tokens", 2048, "--cache-dir", folder / "cache", "--cache-dir-gb", 0.01]
        self.hosts = [
            stack.enter_context(Command("worker", self.model, *flags, "--name", name, "--role", name[:-2], "-tp", size))
            for name, size in RANKS.items()
        ]
        self.routers = [self.start_router(index) for index in range(2)]
        self.wait_until_whole()

    def start_router(self, index):
        return self.stack.enter_context(
            Server(self.model, "--port", self.ports[index], "--auto-roles", command="router")
        )

    def wait_until_whole(self):
        whole = ["ready"] * len(RANKS)
        wait_until(lambda: all([one["state"] for one in workers(at).values()] == whole for at in self.routers), 90)

    def client(self, seed):
        chance, tally = random.Random(seed), Counter()
        with httpx.Client(timeout=90, trust_env=False) as http:
            while not self.is_over.is_set():
                router, index = chance.randrange(2), chance.randrange(len(PROMPTS))
                if (life := self.lives[router]) % 2:
                    continue
                wanted = chance.choice([REPLY_TOKENS, REPLY_TOKENS, chance.randrange(1, 60)])
                try:
                    got = stream(http, self.ports[router], index, chance.randrange(6), wanted)
                except (httpx.NetworkError, httpx.RemoteProtocolError):
                    assert self.lives[router] != life, "a request was lost though its router lives"
                    tally["lost with their router"] += 1
                    continue
                assert len(got) >= wanted and got == self.right[index][: len(got)], f"prompt {index} got a wrong token"
                tally["whole replies" if wanted == REPLY_TOKENS else "hang-ups"] += 1
        return tally

    def strike(self, chance):
        if chance.random() < 0.25:
            self.lives[index := chance.randrange(2)] += 1
            self.routers[index].process.kill()
            self.routers[index].process.wait()
            self.routers[index] = self.start_router(index)
            self.wait_until_whole()
            self.lives[index] += 1
            return "routers killed"
        pid = chance.choice(chance.choice(list(workers(self.routers[0]).values()))["ranks"])["pid"]
        os.kill(pid, fault := chance.choice(FAULTS))
        wait_until(lambda: not psutil.pid_exists(pid), 60)
        self.wait_until_whole()
        return f"ranks given {fault.name}"

    def at_rest(self):
        """For each worker's parent, which lives through it all: its children, its descriptors and its MiB."""
        wait_until(lambda: all(is_idle(router) and not router.status()["requests"] for router in self.routers))
        parents = [psutil.Process(host.process.pid) for host in self.hosts]
        return [(len(one.children()), one.num_fds(), one.memory_info().rss >> 20) for one in parents]


def main(minutes):
    os.environ["BATON_SECRET"] = secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        soak, chance, tally = Soak(stack, Path(folder)), random.Random(0), Counter()
        before, end = soak.at_rest(), time.monotonic() + 60 * minutes
        clients = [pool.submit(soak.client, seed) for seed in range(CLIENTS)]
        try:
            while time.monotonic() < end and not any(client.done() for client in clients):
                time.sleep(chance.uniform(2, 6))
                tally[soak.strike(chance)] += 1
        finally:
            soak.is_over.set()
        print(dict(sum((client.result() for client in clients), tally)))
        print({name: counter(soak.routers[0], name) for name in ("handoffs_in", "disk_hit_tokens")}, "since restarts")
        print("children, descriptors and MiB of each worker's parent:", before, "then", after := soak.at_rest())
        assert [one[:2] for one in after] == [one[:2] for one in before], "a process or a descriptor was leaked"


if __name__ == "__main__":
    main(float(sys.argv[1]))
