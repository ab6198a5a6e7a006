"""Workers that Ray places on two real nodes, in a namespace with only loopback."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from baton.backends.cpu.backend import instruction_sets
from baton.engine.ray import fair_threads
from support.engines import HANDOFF_FLAGS, Server, counter, is_idle, random_prompt, wait_until, workers
from support.networks import own_network

# Without all of these, Ray contacts outside addresses.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def node_of(pid):
    return next(parent.pid for parent in psutil.Process(pid).parents() if parent.name() == "raylet")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The process that runs them, the flags that name them, and their environment."""
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray lowers its workers' priority, and the other tests would starve them.
    env = {**os.environ, **QUIET, "HOME": str(home), "RAY_worker_niceness": "0"}
    command = [sys.executable, Path(__file__).parents[1] / "support" / "ray_cluster.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with own_network(), subprocess.Popen(command, env=env, **pipes) as cluster:
        yield cluster, ("--ray", cluster.stdout.readline().strip(), "--threads", 1), env


def test_a_worker_is_added_under_load_and_drained_when_it_is_spare(tiny, nodes):
    def ask_until(condition, pause_s):
        def ask():
            assert server.complete(random_prompt(40), max_tokens=100, logprobs=1) == right
            time.sleep(pause_s)
            return condition()

        wait_until(ask, 80)

    _, flags, env = nodes
    scaling = "--max-num-seqs", 1, "--max-decode", 2, "--scale-down-seconds", 1
    with Server(tiny("llama"), *flags, *scaling, env=env) as server, ThreadPoolExecutor(3) as pool:
        right = server.complete(random_prompt(40), max_tokens=100, logprobs=1)
        list(pool.map(ask_until, [lambda: counter(server, "generated_tokens", "decode-0")] * 3, [0] * 3))
        pids = {name: worker["pid"] for name, worker in workers(server).items()}
        ask_until(lambda: "removed" in server.log, 1)
        (gone,) = pids.keys() - workers(server).keys()
        assert server.log.index(f"{gone} is no longer needed") < server.log.index(f"{gone} left: it was told to stop")
        wait_until(lambda: not psutil.pid_exists(pids[gone]))
        assert server.log.count("adding") == 1


def test_a_node_is_removed_under_load(tiny, nodes):
    cluster, flags, env = nodes
    chosen = {"BATON_ISA": instruction_sets()[-1]}
    with Server(tiny("llama"), *flags, *HANDOFF_FLAGS, env=env | chosen) as server, ThreadPoolExecutor(4) as pool:
        assert {worker["kernels"] for worker in workers(server).values()} == {chosen["BATON_ISA"]}
        before = {worker["pid"] for worker in workers(server).values()}
        assert len({node_of(pid) for pid in before}) == 2
        right = [server.complete(random_prompt(40, seed), max_tokens=100, logprobs=1) for seed in range(4)]
        assert counter(server, "handoffs_in") == 4

        def is_replaced():
            pids = {worker["pid"] for worker in workers(server).values()}
            return len(pids) == 2 and pids != before

        def ask(seed):
            assert server.complete(random_prompt(40, seed), max_tokens=100, logprobs=1) == right[seed]
            return is_replaced()

        clients = pool.map(lambda seed: wait_until(lambda: ask(seed), 120), range(4))
        print(file=cluster.stdin, flush=True)
        assert cluster.stdout.readline() == "removed\n"
        list(clients)
        wait_until(lambda: is_idle(server))
        after = [worker["pid"] for worker in workers(server).values()]
        assert len({node_of(pid) for pid in after}) == 1
    wait_until(lambda: not any(map(psutil.pid_exists, after)))


@pytest.mark.parametrize(
    ("nodes", "sizes", "threads"),
    [([16, 16], [1, 1], 16), ([16, 16], [1] * 3, 8), ([8, 2], [1] * 3, 2), ([], [1, 1], 1), ([16, 6], [2, 4], 3)],
)
def test_ranks_get_the_most_threads_that_fit(nodes, sizes, threads):
    assert fair_threads(nodes, sizes) == threads
