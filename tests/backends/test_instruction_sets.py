"""State that one instruction set wrote, as another reads it."""

import itertools
import os
from array import array

import numpy as np
import pytest

from baton.backends.builder import GraphBuilder
from baton.backends.cpu.backend import NativeBackend, instruction_sets
from baton.backends.weight import Weight
from baton.core.errors import StartupError
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.deploy.deployment import prepare
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.models.loader import load_model
from baton.protocol.messages import mismatch
from baton.runner.runner import build_batch, run_step
from support.checkpoints import write_checkpoint
from support.engines import Command, Server, counter, random_prompt, wait_until, workers
from support.executors import start_executor

SETS = instruction_sets()
FUSED = [one for one in SETS if one != "baseline"]
TOKENS, HANDED_OVER = random_prompt(48), 37
SIZES = {"sequences": 1, "length": len(TOKENS), "max_rows": len(TOKENS), "page_tokens": 16}
# Keys and values round to 16 bits, and the baseline rounds its products in its own way.
ROUNDING_NATS = 0.005


def write_hybrid(folder, head_dim, mamba_head_dim):
    shape = {"hidden_size": 2 * head_dim, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_checkpoint(folder, "granite", **shape, mamba_n_heads=4 * head_dim // mamba_head_dim, mamba_d_state=128)


def span(start, end):
    placement = Placement({"full": PageTable(0, array("i", range(3)))}, 0 if start else -1, 0)
    return Span("", start, end - start, TOKENS[start : end + 1], placement, 1, Sampling(top_logprobs=0))


@pytest.mark.parametrize(("head_dim", "mamba_head_dim"), [(64, 64), (64, 32), (128, 128), (80, 80)])
def test_every_set_goes_on_from_the_pages_and_slots_of_every_other(tmp_path, head_dim, mamba_head_dim):
    def go_on(kernels, pools):
        for kind, pool in executors[kernels].pools.items():
            pool[:] = pools[kind]
        return [token.logprob for token in run_step(executors[kernels], (span(HANDED_OVER, 47),)).tokens[""]]

    model, written = load_model(str(write_hybrid(tmp_path, head_dim, mamba_head_dim))), {}
    executors = {one: start_executor(one, model.graph, model.weights, vocab_size=400, **SIZES) for one in SETS}
    for kernels, executor in executors.items():
        run_step(executor, (span(0, HANDED_OVER),))
        written[kernels] = {kind: pool.copy() for kind, pool in executor.pools.items()}
    for writer, reader in itertools.permutations(SETS, 2):
        bound = ROUNDING_NATS if "baseline" in (writer, reader) else 0
        np.testing.assert_allclose(go_on(reader, written[writer]), go_on(reader, written[reader]), rtol=0, atol=bound)


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("dim", [16, 32, 48, 64, 100, 128])
def test_the_layout_of_a_slot(kernels, dim):
    """Ties together sets that no one machine has. If it must change, so must the version in the fingerprint."""
    heads, size, builder = 2, 8, GraphBuilder()
    x, b = np.arange(heads * dim, dtype=np.float32), np.arange(1, 1 + size, dtype=np.float32)
    rows = builder.embed(Weight.constant(np.hstack([x, b, b, np.zeros(heads)])[None]))
    weights = {name: Weight.constant(np.zeros(heads)) for name in ("a", "d", "dt_bias")}
    out = builder.scan(*rows.split(heads * dim, size, size, heads), **weights, state_size=size, dt_limits=(1, 1))
    executor = start_executor(kernels, builder.finish(builder.select(out)), builder.weights, vocab_size=1, **SIZES)
    executor.forward(build_batch([Span("", 0, 1, [0], Placement({}, -1, 0), 0, Sampling())]))
    blocks = [np.outer(b, head[first : first + 64]) for head in x.reshape(heads, dim) for first in range(0, dim, 64)]
    assert executor.pools["state"][0].view(np.float32).tolist() == np.hstack([one.ravel() for one in blocks]).tolist()


def test_the_fingerprint_joins_the_sets_and_parts_them_from_torch(tiny, monkeypatch):
    def fingerprint(kernels, backend="native", **more):
        monkeypatch.setenv("BATON_ISA", kernels)
        options = Options(device="cpu", backend=backend, **more)
        (worker,) = prepare(str(tiny("granite")), options, options.workers(), Wiring(b"")).workers
        return worker.config.fingerprint

    first, *others = map(fingerprint, SETS)
    assert all(other == first for other in others)
    assert "differ in layout" in mismatch(fingerprint("", kv_cache_dtype="float16"), fingerprint("", "torch"))
    assert "differ in kv_cache_dtype" in mismatch(first, fingerprint("", kv_cache_dtype="int8"))
    assert (first["kv_cache_dtype"], fingerprint("", dtype="float32")["kv_cache_dtype"]) == ("int16", "float32")
    with pytest.raises(StartupError, match="--kv-cache-dtype int8 needs the native CPU kernels"):
        fingerprint("", "torch", kv_cache_dtype="int8")


@pytest.mark.skipif(len(FUSED) < 2, reason="this machine runs one instruction set")
def test_a_handoff_each_way_between_workers_with_chosen_kernels(tmp_path):
    """The two are as unlike as this machine's sets get, short of the baseline."""

    def worker(kernels):
        flags = "--router", router.url, "--name", kernels, "--threads", 1, "--max-local-prefill", 0
        return Command("worker", model, *flags, env={**os.environ, "BATON_ISA": kernels})

    def first_logprobs(salt):
        choice = router.complete(TOKENS, max_tokens=1, logprobs=5, cache_salt=salt)
        return sorted(choice["logprobs"]["top_logprobs"][0].values())

    model, pair = write_hybrid(tmp_path, 64, 64), sorted([SETS[0], FUSED[-1]])
    with Server(model, command="router") as router, worker(pair[0]), worker(pair[1]):
        wait_until(lambda: len(workers(router)) == 2, 60)
        assert ([one["kernels"] for one in workers(router).values()], router.status()["same_answer"]) == (pair, True)
        for name in pair:
            router.http.patch(f"/workers/{name}", json={"role": "decode"}).raise_for_status()
        alone = first_logprobs("alone")
        assert counter(router, "handoffs_in") == 0
        for sender, receiver in itertools.permutations(pair):
            for name, role in ((receiver, "decode"), (sender, "prefill")):
                router.http.patch(f"/workers/{name}", json={"role": role}).raise_for_status()
            assert first_logprobs(sender) == alone
            assert counter(router, "handoffs_in", receiver) == 1
        if "baseline" in SETS:
            with worker("baseline"):
                wait_until(lambda: len(workers(router)) == 3, 60)
                assert not router.status()["same_answer"]


def test_arm_rounds_like_the_others_only_when_asked():
    names = ["avx2", "avx512", "avx512vnni", "neon", "neondot"]
    assert len({NativeBackend(one, same_bits=True).hardware("cpu") for one in names}) == 1
    assert NativeBackend("neondot").hardware("cpu") != NativeBackend("avx2").hardware("cpu")
