"""Roles that follow the traffic, with real processes."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from support.engines import Server, counter, is_idle, random_prompt, wait_until, workers

CLIENTS = 12


def test_workers_move_both_ways_under_load_and_no_answer_changes(tiny, plants):
    def prefill_count():
        return sum(worker["role"] == "prefill" for worker in workers(server).values())

    def run_until(condition, prompt_tokens, reply_tokens):
        def ask():
            return server.complete(random_prompt(prompt_tokens), max_tokens=reply_tokens, logprobs=1)

        def client(_):
            while not is_over.is_set():
                assert ask() == right

        right, is_over = ask(), threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = pool.map(client, range(CLIENTS))
            try:
                wait_until(condition, 80)
            finally:
                is_over.set()
            list(clients)

    plants.turn_on("slow")
    sizes = "--max-num-seqs", 8, "--max-num-batched-tokens", 8, "--max-local-prefill", 8, "--threads", 1
    flags = "--prefill", 1, "--decode", 2, "--auto-roles", "--no-enable-prefix-caching", *sizes
    with Server(tiny("llama"), *flags, env=plants.env) as server:
        pids = [worker["pid"] for worker in workers(server).values()]
        run_until(lambda: prefill_count() == 2 and counter(server, "handoffs_out", "decode-1"), 200, 2)
        assert server.status()["workers_needed"]["prefill"] > 0
        run_until(lambda: prefill_count() < 2, 4, 100)
        wait_until(lambda: is_idle(server))
        assert [worker["pid"] for worker in workers(server).values()] == pids
        moves = [line.split("its role to ")[1] for line in server.log.splitlines() if "follow the traffic" in line]
        assert [role.partition(",")[0] for role, _ in itertools.groupby(moves)] == ["prefill", "decode"]


def test_a_stream_is_handed_off_by_a_worker_that_turns_to_prefill(tiny, plants):
    def ask():
        return server.complete(random_prompt(300), max_tokens=200, logprobs=1)

    def counts(name):
        return {worker: counter(server, name, worker) for worker in workers(server)}

    with Server(tiny("llama"), "--decode", 2, "--auto-roles", "--threads", 1, env=plants.env) as server:
        right = ask()
        old, new = sorted(before := counts("generated_tokens"), key=before.get, reverse=True)
        plants.turn_on("slow")
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(ask)
            wait_until(lambda: counts("generated_tokens")[old] > before[old] + 10)
            server.http.patch(f"/workers/{old}", json={"role": "prefill"}).raise_for_status()
            assert reply.result() == right
        wait_until(lambda: is_idle(server))
        assert counts("generated_tokens")[new] > 0 and counts("prefill_tokens")[new] < 300
