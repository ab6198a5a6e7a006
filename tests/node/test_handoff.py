"""The handoff between real processes."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.engines import HANDOFF_FLAGS, Server, counter, is_idle, random_prompt, wait_until, workers
from support.executors import served_unit_bytes
from support.planting import Plants


def mapped(pid, label):
    """The inodes of the shared memory that a process maps under this label."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if f"memfd:baton-{label}" in line}


@pytest.mark.parametrize("transport", ["auto", "shm", "tcp"])
def test_a_handoff_from_start_to_end(tiny, tmp_path, transport):
    plants, prompt = Plants(tmp_path), random_prompt(200)
    page_bytes = served_unit_bytes(tiny("llama"), 16)["full"]
    with Server(tiny("llama"), *HANDOFF_FLAGS, "--transport", transport, env=plants.env) as server:
        plants.turn_on("hold-export-from-128")
        with ThreadPoolExecutor(1) as pool:
            response = pool.submit(server.post, prompt, max_tokens=5)
            # The first chunk's pages arrive while the second is still being computed, into room that is all reserved.
            wait_until(lambda: counter(server, "handoff_bytes") == 8 * page_bytes)
            assert workers(server)["decode-0"]["pools"]["full"]["used"] == 13
            plants.clear()
        assert response.result().json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}

        prefill, decode = workers(server).values()
        assert is_idle(server)
        assert [prefill["counters"][name] for name in ("prefill_tokens", "generated_tokens", "handoffs_out")] == [
            199,
            0,
            1,
        ]
        assert [decode["counters"][name] for name in ("prefill_tokens", "generated_tokens", "handoffs_in")] == [1, 5, 1]
        assert decode["counters"]["handoff_bytes"] == 13 * page_bytes
        assert (prefill["transports"], decode["transports"]) == ({}, {"prefill-0": transport.replace("auto", "shm")})

        again = server.post(prompt, max_tokens=5).json()
        assert again["usage"]["prompt_tokens_details"] == {"cached_tokens": 192}
        assert again["choices"] == response.result().json()["choices"]
        assert counter(server, "handoff_bytes") == 14 * page_bytes

        assert len({os.getpid(), server.process.pid, prefill["pid"], decode["pid"]}) == 4
        assert len(mapped(prefill["pid"], "weights") | mapped(decode["pid"], "weights")) == 1
        assert (mapped(prefill["pid"], "full") <= mapped(decode["pid"], "full")) == (transport != "tcp")


def test_short_and_mostly_cached_prompts_are_prefilled_locally(tiny):
    with Server(tiny("llama"), "--prefill", 1, "--decode", 1, "--max-local-prefill", 20) as server:
        long = random_prompt(100)
        for prompt, handoffs in [(random_prompt(20), 0), (random_prompt(21), 1), (long, 2), ([*long, 1, 2], 2)]:
            server.complete(prompt)
            assert counter(server, "handoffs_in") == handoffs


def test_several_workers_of_each_role_share_the_work(tiny, tmp_path):
    plants, prompts = Plants(tmp_path), [random_prompt(60, seed) for seed in range(8)]
    with Server(tiny("granite"), "--prefill", 2, "--decode", 2, env=plants.env) as server:
        together = server.post(prompts, logprobs=0).json()["choices"]
        assert [sum(w["counters"][n] for n in ("handoffs_in", "handoffs_out")) for w in workers(server).values()] == [
            4
        ] * 4
        assert [choice["logprobs"] for choice in together] == [
            server.complete(p, logprobs=0)["logprobs"] for p in prompts
        ]


def test_a_fallback_to_tcp_is_logged_once_and_shown(tiny, tmp_path):
    plants = Plants(tmp_path)
    plants.turn_on("unmappable")
    with Server(tiny("llama"), *HANDOFF_FLAGS, env=plants.env) as server:
        server.complete([random_prompt(40, seed) for seed in range(3)], max_tokens=1)
        assert (counter(server, "handoffs_in"), workers(server)["decode-0"]["transports"]) == (3, {"prefill-0": "tcp"})
        assert server.log.count("come over tcp, which is slower: no peer access") == 1
