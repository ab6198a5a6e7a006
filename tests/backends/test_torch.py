"""The PyTorch backend as a whole: with its own CPU ops, and with the Triton kernels, interpreted or on a GPU."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch
import transformers
from random_quantized import LAYOUTS, random_weight

from baton import LLM, SamplingParams, StartupError
from baton.backends import choose
from baton.backends.backend import Gpu
from baton.backends.builder import GraphBuilder
from baton.backends.encoding import FLOAT16
from baton.backends.executor import Capacity
from baton.backends.layout import WeightLayout
from baton.backends.memory import SharedMemory
from baton.backends.torch import executor, probe
from baton.backends.torch.backend import TorchBackend
from baton.backends.torch.inputs import buckets
from baton.backends.torch.launches import products
from baton.backends.torch.tiling import Chip, ProductTiling
from baton.backends.weight import Weight
from baton.core.request import Sampling
from baton.core.step import Placement, Span
from baton.deploy import deployment, sizing
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.models.loader import load_model
from baton.runner.runner import build_batch
from support import DEVICE, ON_GPU
from support.checkpoints import CONFIGS, FAMILIES, MIXES, assert_within, reference_logprobs, write_checkpoint
from support.engines import HANDOFF, answer, counter, is_idle, random_prompt
from support.executors import score, start_executor
from support.kernels import normal, run

GIB = 1 << 30
PARAMS = SamplingParams(
    max_tokens=5, temperature=0.9, top_p=0.9, repetition_penalty=1.2, seed=1, logprobs=2, ignore_eos=True
)
start = functools.partial(LLM, backend="torch", kv_cache_tokens=1024, state_slots=8, max_num_seqs=4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_parity_with_pytorchs_ops(tiny, name, dtype):
    # The reference gets the same rounded matrices, so the bound need not allow for the rounding.
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(tiny(name)), random_prompt(130)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    scores = score("torch", load_model(str(tiny(name)), dtype), tokens)
    assert_within(np.abs(scores - reference_logprobs(model, tokens)), 0.002)


@pytest.mark.parametrize("name", MIXES)
def test_parity_with_pytorchs_ops_for_each_mix_of_layers(tiny, name):
    tokens = random_prompt(60)
    scores = score("torch", load_model(str(tiny(name))), tokens)
    assert_within(np.abs(scores - reference_logprobs(tiny(name), tokens)), 0.002)


@pytest.mark.parametrize("name", CONFIGS if ON_GPU else ["gpt2", "qwen3_5_moe", "deepseek_v3"])
def test_parity_with_triton(tiny, name):
    tokens = random_prompt(300 if ON_GPU else 44 if name == "gpt2" else 6)
    scores = score("triton", load_model(str(tiny(name))), tokens)
    assert_within(np.abs(scores - reference_logprobs(tiny(name), tokens)), 0.002)


@pytest.mark.parametrize("dtype", ["float16", *["bfloat16"] * ON_GPU])
def test_tritons_16_bit_activations_lose_no_more_than_in_transformers(tmp_path, dtype):
    folder, tokens = write_checkpoint(tmp_path, "qwen2", getattr(torch, dtype), num_hidden_layers=2), random_prompt(44)
    narrow, exact = transformers.AutoModelForCausalLM.from_pretrained(folder), reference_logprobs(folder, tokens)
    assert (
        np.abs(score("triton", load_model(str(folder)), tokens) - exact).mean()
        < np.abs(reference_logprobs(narrow, tokens) - exact).mean()
    )


@pytest.mark.parametrize("name", CONFIGS if ON_GPU else ["granitemoe"])
def test_triton_runs_a_model_in_int4_as_its_decoded_weights_do(tiny, tmp_path, name):
    folder = tiny(name) if ON_GPU else write_checkpoint(tmp_path, name, num_hidden_layers=1)
    model, tokens = load_model(str(folder), quantization="int4"), random_prompt(60 if ON_GPU else 6)
    errors = np.abs(score("triton", model, tokens) - score("torch", model, tokens))
    # A GPU multiplies in bf16, which can also change a close choice of experts.
    assert np.median(errors) < 0.08 if ON_GPU else errors.max() < 0.002


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantizing_goes_with_a_gpu(tiny, monkeypatch, quantization):
    monkeypatch.setattr(choose, "_find_gpus", lambda **_: [80 * GIB])
    options = Options(quantization=quantization)
    prepared = deployment.prepare(str(tiny("llama")), options, options.workers(), Wiring(b""))
    assert prepared.workers[0].ranks[0].device == "cuda:0" and quantization in prepared.describe()[0]


def test_int8_is_served_with_pytorchs_ops(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with start(tiny("llama"), device="cpu", quantization="int8") as llm:
        (reply,) = llm.generate([prompt := random_prompt(17)], PARAMS)
    errors = np.abs(reply.logprobs - reference_logprobs(tiny("llama"), prompt + reply.token_ids)[16:])
    assert 0.001 < errors.mean() < 0.08


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tritons_quantized_weights_stay_small_in_the_host_and_on_the_device(layout):
    builder, matrix = GraphBuilder(), random_weight(layout, 6, 2880)
    graph = builder.finish(builder.select(builder.linear(builder.embed(matrix), matrix, gated=True)))
    loaded = start_executor(
        "triton", graph, builder.weights, sequences=1, length=1, max_rows=1, page_tokens=16, vocab_size=1
    )
    for size_bytes in (
        loaded.tensors.weights[0].untyped_storage().nbytes(),
        TorchBackend("triton").layout(graph).total_bytes,
    ):
        assert size_bytes < 1.02 * graph.weights[0].size_bytes


def test_tritons_quantized_products_take_activations_past_the_range_of_fp16():
    x, matrix = normal(3, 64, scale=1e6), random_weight("centred", 8, 64)
    out, exact = run("triton", x, lambda g, rows: g.linear(rows, matrix)), x @ matrix.read("float32").T
    assert np.abs(out - exact).max() < 0.01 * np.abs(exact).max()


@pytest.mark.parametrize(("name", "transport"), [("gemma3", "shm"), ("granite", "tcp")])
def test_a_handoff_with_pytorchs_ops(tiny, monkeypatch, name, transport):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prompts = [random_prompt(length) for length in (2, 17, 130)]
    with start(tiny(name), device="cpu", transport=transport, **HANDOFF) as llm:
        for prompt, reply in zip(prompts, llm.generate(prompts, PARAMS), strict=True):
            expected = reference_logprobs(tiny(name), prompt + reply.token_ids)[len(prompt) - 1 :]
            assert reply.logprobs == pytest.approx(expected, abs=0.01)
        assert (counter(llm, "handoffs_in"), counter(llm, "prefill_tokens", "decode-0"), is_idle(llm)) == (3, 3, True)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("dtype", "transport"), [("float16", "tcp"), *[("bfloat16", "shm")] * ON_GPU])
def test_the_same_answer_with_triton(tmp_path, dtype, transport):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 2}
    folder = write_checkpoint(tmp_path, "granite-rope", getattr(torch, dtype), hidden_size=48, **layers)
    prompts = [random_prompt(length) for length in ((1, 17, 70, 600) if ON_GPU else (3, 18))]
    with start(folder, enable_prefix_caching=False) as llm:
        alone = [answer(llm.generate(prompt, PARAMS)[0]) for prompt in prompts]
    with start(folder, transport=transport, max_num_batched_tokens=7, **HANDOFF) as llm:
        assert list(map(answer, llm.generate(prompts, PARAMS))) == alone
        assert (counter(llm, "handoffs_in") >= 2, counter(llm, "handoffs_failed"), is_idle(llm)) == (True, 0, True)


@pytest.mark.parametrize("fault", ["", "by size", "at random"])
def test_a_triton_worker_finds_out_whether_its_tiles_round_alike(monkeypatch, caplog, fault):
    def tiling(chip, rows, *_):
        # Sums over another number of inputs at a time, which only the interpreter rounds differently.
        odd = {"": False, "by size": rows > 1 and not chip.small_tiles, "at random": rows > 1}[fault]
        return ProductTiling(16, 16, 16 if odd else 64, 4, 1)

    if ON_GPU and fault:
        pytest.skip("the fault is planted in the interpreter")
    builder, values = GraphBuilder(), Weight.constant(np.random.default_rng(0).standard_normal((64, 64), np.float32))
    graph = builder.finish(builder.select(builder.linear(builder.embed(values), values)))
    monkeypatch.setattr(products, "product_tiling", tiling)
    sizes = {"sequences": 1, "length": 16, "max_rows": 2, "page_tokens": 16, "vocab_size": 64}
    with pytest.raises(RuntimeError, match="different results") if fault == "at random" else contextlib.nullcontext():
        start_executor("triton", graph, builder.weights, **sizes).hold_to_same_bits(9, 1)
    assert ("keeps to small ones" in caplog.text) == bool(fault)


def experts_on_rows(matrices, x):
    """Each row's last value is the one expert that it chooses."""
    builder = GraphBuilder()
    values, choice = builder.embed(Weight.constant(x)).split(x.shape[1] - 1, 1)
    graph = builder.finish(builder.select(builder.bundled_linear(values, matrices, choices=choice)))
    return (
        graph,
        builder.weights,
        build_batch([Span("", 0, len(x), range(len(x)), Placement({}, -1, 0), 0, Sampling())]),
    )


def test_rows_that_pad_a_triton_step_go_to_no_expert():
    graph, weights, batch = experts_on_rows(Weight.constant(np.ones((3, 1, 1))), np.full((5, 2), 2, np.float32))
    padded = start_executor("triton", graph, weights, sequences=1, length=8, max_rows=8, page_tokens=16, vocab_size=1)
    padded.hidden[:] = 0
    padded.forward(batch)
    assert padded.hidden.ravel().tolist() == [2] * 5 + [0] * 3


@pytest.mark.parametrize("copy_engine", [False, True])
def test_triton_reaches_an_expert_past_two_billion_values(monkeypatch, copy_engine):
    """Only the pages that are written take memory."""
    monkeypatch.setattr(Chip, "has_copy_engine", copy_engine)
    # On a CPU, the executor's own copy would write them all.
    monkeypatch.setattr(torch.Tensor, "to", lambda *given, copy=False, to=torch.Tensor.to, **named: to(*given, **named))
    count, width = 2**17 + 2, 2**10
    x = np.hstack([np.ones((1, width)), [[count - 1]]], dtype=np.float32)
    graph, _, batch = experts_on_rows(Weight((count, 16, width), FLOAT16, None), x)
    layout = WeightLayout(graph)
    memory = SharedMemory.create("weights", layout.total_bytes)
    layout.view(memory, 0)[:] = x.ravel().view(np.uint8)
    layout.view(memory, 1).view(np.float16)[-16 * width :] = 3
    far = TorchBackend("triton").start(graph, memory, Capacity(1, 1, 1, 16, {}, 1), DEVICE, 1)
    far.forward(batch)
    assert far.hidden.tolist() == [[3 * width] * 16]


@pytest.mark.parametrize("most", [1, 3, 16, 17, 250, 2048, 16_384])
def test_padding_to_a_bucket_wastes_little(most):
    sizes = buckets(most)
    assert (sizes[0], sizes[-1], len(sizes) <= 48) == (1, most, True)
    assert all(0 < large - small <= max(128, small // 8) for small, large in itertools.pairwise(sizes))


def test_each_worker_gets_a_gpu_or_a_share_of_one(tiny, monkeypatch):
    def prepare(options):
        return deployment.prepare(str(tiny("llama")), options, options.workers(), Wiring(b"secret"))

    monkeypatch.setattr(choose, "_find_gpus", lambda required: [10 * GIB, 10 * GIB])
    prepared = prepare(Options(prefill=2, decode=1, max_num_seqs=10**6))
    pools = [one.config.pool_sizes["full"] * one.config.spec.unit_bytes["full"] / GIB for one in prepared.workers]
    assert [(one.ranks[0].device, one.backend.kernels) for one in prepared.workers] == [
        (f"cuda:{index}", "triton") for index in (0, 1, 0)
    ]
    assert pools == pytest.approx([0.9 * (10 - 4) / 2, 0.9 * (10 - 2), 0.9 * (10 - 4) / 2], abs=0.01)
    with pytest.raises(StartupError, match=r"of GPU memory.*lower --kv-cache-tokens"):
        prepare(Options(kv_cache_tokens=10**8))


def test_full_gpus_are_left_out_and_the_emptiest_goes_first(tiny, monkeypatch, caplog):
    def prepare(*free_gib, **options):
        monkeypatch.setattr(choose, "_find_gpus", lambda required: [one * GIB for one in free_gib])
        options = Options(**options)
        return deployment.prepare(str(tiny("llama")), options, options.workers(), Wiring(b"secret")).workers

    assert [one.ranks[0].device for one in prepare(0, 5, 9, 1, decode=3)] == ["cuda:2", "cuda:1", "cuda:2"]
    assert "cuda:0 is left out" in caplog.text and "cuda:3 is left out" in caplog.text
    with pytest.raises(StartupError, match=r"of GPU memory, but only 1.0 GiB"):
        prepare(0, 1)
    ((config, given),) = zip(
        *([one.config for one in prepare(9, **asked)] for asked in ({}, {"max_num_seqs": 3})), strict=True
    )
    assert (config.max_sequences, config.step_tokens, config.max_local_prefill, given.max_sequences) == (
        256,
        2048,
        128,
        3,
    )


@pytest.mark.parametrize(("gpus", "share"), [(1, 0.5), (2, 1)])
def test_a_worker_with_half_the_host_takes_half_of_its_only_gpu(tiny, gpus, share):
    graph, options = load_model(str(tiny("llama"))).graph, Options(max_num_seqs=10**6)
    spec, found = graph.state_spec(options.block_size), tuple(Gpu(one, 10 * GIB) for one in range(gpus))
    (pools,) = sizing.size_all_pools(spec, [(options, 2048)], graph, TorchBackend("triton", found), 0.5)
    assert pools["full"] * spec.unit_bytes["full"] / GIB == pytest.approx(share * 0.9 * 8, abs=0.01)


def test_the_probe_goes_on_past_a_gpu_that_has_no_room_for_it(monkeypatch):
    def ask(ordinal):
        if ordinal:
            raise RuntimeError(["CUDA error: out of memory", "CUDA error: unknown error"][ordinal - 1])
        return 5, 9

    monkeypatch.setattr(torch.cuda, "mem_get_info", ask)
    assert [probe.free_bytes(0), probe.free_bytes(1)] == [5, 0]
    with pytest.raises(RuntimeError, match="unknown error"):
        probe.free_bytes(2)


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_what_is_missing_is_named(monkeypatch, caplog):
    def refusal(device="auto", backend=None):
        with pytest.raises(StartupError) as caught:
            choose.choose_backend(device, backend)
        return str(caught.value)

    assert "found no NVIDIA GPU" in refusal(device="cuda")
    assert "native CPU kernels only" in refusal(device="cuda", backend="native")
    monkeypatch.setattr(choose, "_driver_sees_a_gpu", lambda: True)
    assert "has no CUDA" in refusal(device="cuda")
    monkeypatch.setattr(choose, "is_installed", lambda _: False)
    assert all('pip install ".[torch]"' in refusal(**asked) for asked in ({"device": "cuda"}, {"backend": "torch"}))
    assert choose.choose_backend("auto", None).name == "native"
    assert "although there is a GPU" in caplog.text


def test_running_out_of_device_memory_says_what_to_do(tiny, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(executor, "Tensors", exhausted)
    with pytest.raises(MemoryError, match="ran out of memory: lower --kv-cache-tokens"):
        score("torch", load_model(str(tiny("llama"))), [1, 2])
