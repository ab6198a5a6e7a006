import os
import re
import socket
import subprocess

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from baton.backends.cpu.backend import instruction_sets
from baton.models.hub import find_model
from support.checkpoints import REAL_MODEL
from support.engines import BATON, Server, workers
from support.hubs import running_hub


def failure(*arguments, env=None):
    command = [*BATON, "serve", "--port", "0", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("baton: error: ")
    return line


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--prefill", 1], "add --decode 1"),
        (["--max-decode", 2], "need --ray"),
        (["--ray", "auto", "--decode", 3, "--max-decode", 2], "--max-decode must be from 3"),
        (["--scale-down-seconds", 5], "needs --max-prefill or --max-decode"),
        (["--api-server-count", 0], "--api-server-count must be from 1"),
        (["-asc", 2, "--ray", "auto"], "--api-server-count cannot be above 1 with --ray"),
        (["-asc", 2, "--chat-template", "missing.jinja"], "missing.jinja"),
        (["--threads", 0], "--threads must be at least 1"),
        (["--max-num-seqs", "many"], "--max-num-seqs"),
        (["--tensor-parallel-size", 0], "--tensor-parallel-size"),
        (["--max-model-len", 9999], "more than the model's 2048"),
        (["--kv-cache-tokens", 2**31], "lower --kv-cache-tokens"),
        (["--chat-template", "missing.jinja"], "missing.jinja"),
        (["--chat-template", "{% if %}"], "--chat-template"),
        (["--decode-args", "--threads 1"], "--decode-args has no worker"),
        (["--decode", 1, "--decode-args", "--bogus"], "--decode-args: unrecognized arguments: --bogus"),
        (["--prefill", 1, "--decode", 1, "--prefill-args", "--dtype float16"], "--dtype cannot differ by role"),
        (["--prefill", 1, "--decode", 1, "--decode-args", "--block-size 32"], "--block-size cannot differ by role"),
    ],
)
def test_bad_flags(tiny, flags, named):
    assert named in failure(tiny("llama"), *flags)


def test_kernels_that_the_cpu_lacks(tiny):
    usable = instruction_sets()
    lacking = "neon" if "baseline" in usable else "avx2"
    line = failure(tiny("llama"), env={**os.environ, "BATON_ISA": lacking})
    assert line.endswith(f"BATON_ISA is {lacking!r}, but the kernels that this CPU runs are {', '.join(usable)}")
    assert "BATON_ISA runs on" in failure(tiny("llama"), "--device", "cuda", env={**os.environ, "BATON_ISA": usable[0]})


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in failure(tiny("llama"), "--port", port)


def test_broken_and_missing_folders(copy_of, tmp_path):
    folder = copy_of("llama")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "model.safetensors is damaged" in failure(folder)
    assert "no folder" in failure(tmp_path / "absent")
    assert "no folder" in failure("~nobody-here/model")
    assert "neither a folder" in failure("x" * 300)
    assert "config.json" in failure(tmp_path)


@pytest.fixture
def empty_hub():
    with running_hub(HF_HUB_CACHE) as hub:
        yield hub.env, hub.asked


def test_an_unknown_model(empty_hub):
    env, _ = empty_hub
    assert "'nobody/nothing' is neither a folder nor a model on the hub" in failure("nobody/nothing", env=env)
    assert "is not cached" in failure("nobody/nothing", env=env | {"HF_HUB_OFFLINE": "1"})


def test_a_cached_model_starts_without_the_hub(empty_hub):
    env, asked = empty_hub
    find_model(REAL_MODEL, print)
    with Server(REAL_MODEL, env=env) as server:
        assert server.complete("The capital of France is", max_tokens=1)["text"] == " Paris"
        assert "PyTorch" not in server.log
    assert not asked


def test_the_banner_and_flags_for_one_role(tiny):
    flags = "--kv-cache-tokens 300 --state-slots 3", "--no-enable-prefix-caching"
    with Server(
        tiny("granite"), "--prefill", 1, "--decode", 1, "--decode-args", flags[0], "--prefill-args", flags[1]
    ) as server:
        assert re.search(r"^\d{4}-\d\d-\d\dT[\d:.]{12}\+00:00 INFO baton: serving m at", server.log, re.MULTILINE)
        assert "attention pool of 304 tokens" in server.log
        assert "state pool of 3 slots" in server.log
        assert "longest sequence: 304 tokens, because the cache cannot hold the context of 2,048" in server.log
        server.complete([1] * 100)
        assert [worker["pools"]["full"]["cached"] for worker in workers(server).values()] == [0, 7]
