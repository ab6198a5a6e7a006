"""`--cache-dir`, through real processes."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import baton
from baton.backends.choose import choose_backend
from baton.node import build
from support.engines import HANDOFF, Server, answer, counter, is_idle, random_prompt, wait_until, workers

PROMPT = random_prompt(150)
HIT = 144
SAMPLING = {"max_tokens": 40, "temperature": 0.8, "seed": 1, "logprobs": 2, "ignore_eos": True}
_SEEDS = itertools.count(1)


def store_of(server):
    return workers(server)["both-0"]["stored_cache"]


def ask(server, prompt=PROMPT, **fields):
    """Its answer, and how much of it was cached."""
    reply = server.post(prompt, **SAMPLING, **fields).raise_for_status().json()
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def restart_worker(server, signal_number=signal.SIGTERM):
    os.kill(pid := workers(server)["both-0"]["pid"], signal_number)
    wait_until(lambda: (one := workers(server)["both-0"])["pid"] != pid and one["state"] == "ready")


def entries_in(folder):
    return list(folder.glob("??/*"))


@pytest.mark.parametrize(
    ("name", "writer", "reader"),
    [
        ("gemma3", {}, HANDOFF | {"decode_args": "--tensor-parallel-size 2"}),
        ("granite", {"tensor_parallel_size": 2}, {}),
    ],
    ids=["windows, read by other roles and widths", "recurrent state, written by two ranks"],
)
def test_another_server_goes_on_with_the_same_bits(four_heads, tmp_path, plants, name, writer, reader):
    # So slow that most is written only after the stop has begun.
    plants.turn_on("slow-disk")
    with plants.in_workers(), baton.LLM(four_heads(name), cache_dir=tmp_path / "cache", **writer) as llm:
        (first,) = llm.generate([PROMPT], **SAMPLING)
        next_turn = [*PROMPT, *first.token_ids, *random_prompt(20)]
    plants.clear()
    with baton.LLM(four_heads(name), cache_dir=tmp_path / "cache", **reader) as llm:
        hit, again = (llm.generate([prompt], **SAMPLING)[0] for prompt in (next_turn, PROMPT))
        (computed,) = llm.generate([next_turn], cache_salt="other", **SAMPLING)
        assert (hit.cached_tokens, again.cached_tokens, computed.cached_tokens) == (176, HIT, 0)
        assert (answer(hit), answer(again)) == (answer(computed), answer(first))
        assert counter(llm, "disk_hit_tokens") >= 176


def test_pytorch_loads_the_bits_that_it_had_in_memory(four_heads, tmp_path, monkeypatch):
    """Its own ops round differently in each batch, so a hit is compared with a hit."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    sizes = {"kv_cache_tokens": 192, "state_slots": 4}
    with baton.LLM(four_heads("granite"), backend="torch", device="cpu", cache_dir=tmp_path, **sizes) as llm:
        _, from_memory, _, from_disk = (
            llm.generate([one], **SAMPLING)[0] for one in (PROMPT, PROMPT, PROMPT[::-1], PROMPT)
        )
        assert (answer(from_disk), counter(llm, "disk_hit_tokens")) == (answer(from_memory), HIT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stored") / "cache"


@pytest.fixture(scope="module")
def server(tiny, plants, folder):
    """Its memory holds one request, so all else comes from the disk."""
    flags = "--cache-dir", folder, "--cache-dir-gb", 0.001, "--kv-cache-tokens", 192
    with Server(tiny("llama"), *flags, env=plants.env) as server:
        yield server


def forget_in_memory(server):
    ask(server, random_prompt(150, next(_SEEDS)))


@pytest.fixture
def right(server, plants):
    """The computed answer. The prompt is then on the disk alone."""
    server.http.post("/reset_prefix_cache").raise_for_status()
    choices, cached_tokens = ask(server)
    assert cached_tokens == 0
    wait_until(lambda: not store_of(server)["pending_bytes"])
    forget_in_memory(server)
    wait_until(lambda: not store_of(server)["pending_bytes"])
    yield choices
    plants.clear()
    wait_until(lambda: is_idle(server) and store_of(server)["state"] == "ready")


def test_hits_bytes_and_evictions_are_shown_and_the_limit_holds(server, folder, right):
    before = workers(server)["both-0"]["counters"]
    assert [ask(server), ask(server)] == [(right, HIT)] * 2
    while not store_of(server)["evictions"]:
        forget_in_memory(server)
    wait_until(lambda: not store_of(server)["pending_bytes"])
    worker, families = workers(server)["both-0"], text_string_to_metric_families(server.http.get("/metrics").text)
    metrics = {(one.name, one.labels.get("tier")): one.value for family in families for one in family.samples}
    for tier in ("memory", "disk"):
        hits = worker["counters"][f"{tier}_hit_tokens"]
        assert metrics["baton:prefix_cache_hits_total", tier] == hits == before[f"{tier}_hit_tokens"] + HIT
    for name in ("used_bytes", "read_bytes_total", "written_bytes_total", "evictions_total"):
        assert metrics[f"baton:stored_cache_{name}", None] == worker["stored_cache"][name.removesuffix("_total")] > 0
    assert 0.9e6 < sum(path.stat().st_blocks * 512 for path in entries_in(folder)) <= 1e6


def test_damage_and_loss_cost_only_time_and_are_made_good(server, folder, right):
    for harm in (lambda: [os.truncate(path, 100) for path in entries_in(folder)], lambda: folder.rename(f"{folder}~")):
        harm()
        assert ask(server) == (right, 0)
        wait_until(lambda: not store_of(server)["pending_bytes"])
        forget_in_memory(server)
        assert ask(server) == (right, HIT)
        forget_in_memory(server)
        wait_until(lambda: not store_of(server)["pending_bytes"])
    assert server.log.count("a damaged entry") == 1


def test_a_stalled_disk_hangs_no_request(server, plants, right):
    plants.turn_on("hold-disk")
    assert ask(server) == (right, 0)
    forget_in_memory(server)
    assert (ask(server), store_of(server)["state"]) == ((right, 0), "stalled")
    wait_until(lambda: is_idle(server))
    assert server.log.count("its disk does not answer") == 1


def test_a_worker_flushes_when_it_is_told_to_stop_and_survives_a_kill_under_a_write(server, plants, right):
    plants.turn_on("slow-disk")
    other = ask(server, PROMPT[::-1])[0]
    restart_worker(server)
    assert ask(server, PROMPT[::-1]) == (other, HIT)
    plants.turn_on("hold-rename")
    ask(server, PROMPT[1:])
    plants.reached("rename")
    restart_worker(server, signal.SIGKILL)
    plants.clear()
    assert [ask(server), ask(server, PROMPT[1:])[1]] == [(right, HIT), 0]


def test_a_disk_that_stalls_from_the_start_hangs_neither_the_start_nor_the_exit(tiny, plants, tmp_path):
    plants.turn_on("hold-disk")
    with Server(tiny("llama"), "--cache-dir", tmp_path, env=plants.env) as server:
        assert ask(server)[1] == 0
        pid = workers(server)["both-0"]["pid"]
    plants.clear()
    assert (server.process.returncode, psutil.pid_exists(pid)) == (0, False)
    assert "did not take within 5 s" in server.log


def test_a_program_that_just_ends_flushes_too(tiny, plants, tmp_path):
    plants.turn_on("slow-disk")
    program = (
        f"import baton; llm = baton.LLM({str(tiny('llama'))!r}, device='cpu', cache_dir='.'); "
        f"llm.generate([{PROMPT}], ignore_eos=True)"
    )
    subprocess.run([sys.executable, "-c", program], env=plants.env, cwd=tmp_path, check=True)
    plants.clear()
    assert len(entries_in(tmp_path)) == (len(PROMPT) + 15) // 16


def test_other_kernels_make_another_build(tmp_path, monkeypatch):
    backend = choose_backend("cpu", "native", False)
    before = build.build_digest(backend)
    monkeypatch.setattr(build._native, "__file__", shutil.copy(build._native.__file__, tmp_path))
    assert build.build_digest(backend) == before
    with open(build._native.__file__, "ab") as file:
        file.write(b"\0")
    assert build.build_digest(backend) != before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_dir_gb": 1}, "--cache-dir-gb needs --cache-dir"),
        ({"cache_dir": "x", "cache_dir_gb": 0}, "--cache-dir-gb must be at least"),
        ({"cache_dir": ""}, "--cache-dir must name a folder"),
        ({"cache_dir": f"{__file__}/below"}, "test_stored_cache.py is a file"),
        ({"cache_dir": "x", "enable_prefix_caching": False}, "--no-enable-prefix-caching"),
    ],
)
def test_bad_options_are_named(tiny, options, cause):
    with pytest.raises(baton.StartupError, match=cause):
        baton.LLM(tiny("llama"), **options)
