"""Whole models from quantized safetensors: their answers, their size, and where their settings may lie."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch

from baton import LLM, SamplingParams, StartupError
from baton.deploy import host
from baton.deploy.deployment import prepare
from baton.deploy.front import load_front
from baton.deploy.options import Options
from baton.deploy.setup import Wiring
from baton.models.blocks import experts
from baton.models.loader import load_model
from baton.protocol.messages import mismatch
from support.checkpoints import contents, edit_json, edit_tensors, reference_logprobs, refusal, write_checkpoint
from support.engines import HANDOFF, answer, counter, random_prompt
from support.executors import backend_of, score
from support.quantized import awq, compressed, fp8, gptq, mxfp4, write_quantized
from support.scheduling import BEST_KERNELS, Stepper

PROMISED = 0.08
# Wide enough for whole groups, which real models have.
WIDE = {"hidden_size": 384, "intermediate_size": 256, "num_hidden_layers": 2}
SPARSE = WIDE | {"moe_intermediate_size": 128}
LATENT = SPARSE | {"kv_lora_rank": 64, "q_lora_rank": 128, "qk_nope_head_dim": 16, "v_head_dim": 64}
SOURCES = {
    "llama": WIDE,
    "phi3": WIDE,
    "qwen3_moe": SPARSE | {"head_dim": 64},
    "deepseek_v3": LATENT,
    "mistral4": LATENT,
    "gpt_oss": WIDE | {"intermediate_size": 128, "head_dim": 64},
    "gpt2": {"n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 512},
}
BF16 = {"dtype": torch.bfloat16}
CASES = {
    "fp8 in blocks": ("deepseek_v3", fp8()),
    "fp8 by tensor": ("mistral4", fp8(None)),
    "fp8 by output": ("llama", compressed("float", 8, (1, -1), **BF16)),
    "mxfp4": ("gpt_oss", mxfp4()),
    "w4a16": ("qwen3_moe", compressed(**BF16)),
    "w4a16 with zeros and an order": ("llama", compressed(sides=(1, 128), symmetric=False, ordered=True, **BF16)),
    "w8a8": ("phi3", compressed(bits=8, sides=(1, -1), packed=False, **BF16)),
    "w6a16": ("llama", compressed(bits=6, sides=(1, 64), **BF16)),
    "awq": ("qwen3_moe", awq(128)),
    "gptq": ("gpt2", gptq(group=-1)),
    "gptq with an order": ("llama", gptq(group=128, ordered=True)),
    "gptq of 8 bits": ("phi3", gptq(8, 64, symmetric=False, version=2)),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The quantized folder of a case, and one with the same values in fp32."""

    @functools.cache
    def source(name):
        folder = write_checkpoint(tmp_path_factory.mktemp(name), name, torch.bfloat16, **SOURCES[name])
        # As large as in trained models. Wider layers would otherwise amplify every rounding.
        edit_tensors(folder, lambda tensors: {n: t / 4 if t.dim() > 1 else t for n, t in tensors.items()})
        return folder

    def case(name):
        family, form = CASES[name]
        return write_quantized(source(family), tmp_path_factory.mktemp("case"), form)

    return functools.cache(case)


def memory_bytes(model):
    return backend_of(BEST_KERNELS).layout(model.graph).total_bytes


@pytest.mark.parametrize("case", CASES)
def test_near_transformers_on_the_same_weights(written, case):
    (quantized, plain), tokens = written(case), random_prompt(100)
    errors = np.abs(score(BEST_KERNELS, load_model(str(quantized)), tokens) - reference_logprobs(plain, tokens))
    assert errors.mean() < PROMISED / 2


@pytest.mark.parametrize("case", CASES)
def test_as_small_as_the_file_and_as_the_config_tells(written, case):
    folder = written(case)[0]
    size_bytes = memory_bytes(load_model(str(folder)))
    assert size_bytes == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.15)
    assert memory_bytes(load_model(str(folder), weights=False)) == pytest.approx(size_bytes, rel=0.03)


@pytest.mark.parametrize("case", CASES)
def test_batched_and_chunked(written, case):
    model, prompts = load_model(str(written(case)[0])), [random_prompt(length) for length in (1, 17, 33, 70)]
    cold = Stepper(model, caching=False)
    alone = [cold.answers([prompt], max_tokens=6)[0] for prompt in prompts]
    assert Stepper(model).answers(prompts, max_tokens=6) == alone
    assert Stepper(model, step_tokens=7, page_tokens=8, threads=2).answers(prompts, max_tokens=6) == alone


@pytest.mark.parametrize("case", ["fp8 in blocks", "gptq with an order"])
def test_handed_off(written, case):
    prompts, params = (
        [random_prompt(length) for length in (2, 33, 70)],
        SamplingParams(max_tokens=8, seed=3, logprobs=2),
    )
    with LLM(written(case)[0], threads=1, enable_prefix_caching=False) as llm:
        alone = [answer(llm.generate(prompt, params)[0]) for prompt in prompts]
    with LLM(written(case)[0], max_num_batched_tokens=11, **HANDOFF) as llm:
        assert [answer(completion) for completion in llm.generate(prompts, params)] == alone
        assert counter(llm, "handoffs_in") > 0


def test_a_router_takes_its_workers_and_they_pair_only_on_one_encoding(written):
    quantized, plain = written("gptq with an order")
    identity = load_front(load_model(str(quantized), weights=False), Options()).identity
    ours, same, decoded, other = (
        prepare(str(folder), Options(), Options().workers(), Wiring(b"secret")).workers[0].config.fingerprint
        for folder in (quantized, quantized, plain, written("w4a16 with zeros and an order")[0])
    )
    assert identity.items() <= ours.items()
    assert mismatch(ours, same) is None
    assert mismatch(ours, decoded) == "the workers differ in dtype: bfloat16+gptq_w4 and bfloat16+float32"
    assert mismatch(ours, other) == "the workers differ in dtype: bfloat16+gptq_w4 and bfloat16+w4"


def test_matrices_with_one_order_share_a_product(written):
    ordered, plain = (load_model(str(folder)).graph for folder in written("gptq with an order"))
    assert [type(op) for op in ordered.body if type(op).__name__ != "Reorder"] == [type(op) for op in plain.body]


def test_experts_with_orders_of_their_own_are_decoded(tiny, tmp_path, caplog):
    experts._warn_of_decoding.cache_clear()
    quantized, plain = write_quantized(tiny("mixtral"), tmp_path, gptq(ordered=True))
    model, outlined = (load_model(str(quantized), weights=weights) for weights in (True, False))
    assert caplog.text.count("they are decoded") == 1
    assert memory_bytes(outlined) == pytest.approx(memory_bytes(model), rel=0.03)
    bundles = [
        [one.read("float32") for one in own.weights if len(one.shape) == 3] for own in (model, load_model(str(plain)))
    ]
    assert bundles[0]
    np.testing.assert_equal(*bundles)


def test_layers_that_are_left_unquantized(tiny, tmp_path):
    config = awq().config | {"modules_to_not_convert": ["v_proj", "layers.1."]}
    form = awq()._replace(config=config, skips=r"v_proj|layers\.1\.")
    quantized, _ = write_quantized(tiny("llama"), tmp_path, form)
    graph = load_model(str(quantized)).graph
    assert graph == load_model(str(quantized), weights=False).graph
    kinds = [spec.encoding.name for spec in graph.weights if spec.use in ("matrix", "gated")]
    layer = ["awq_w4", "float32", "awq_w4", "awq_w4", "awq_w4"]
    assert kinds == [*layer, *["float32"] * 4, *layer, "float32"]


def test_gptq_as_its_first_tools_saved_it(written, tmp_path, hub):
    folder = shutil.copytree(source := written("gptq with an order")[0], tmp_path / "old")
    edit_json(folder / "config.json", remove=["quantization_config"])
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    assert "q_proj.weight, only model.layers.0.self_attn.q_proj.qweight" in refusal(folder)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128, "desc_act": True}))
    hub.publish("some/gptq", folder)
    assert contents(folder) == contents("some/gptq") == contents(source)


def test_refusals_before_a_download(written, tmp_path, hub, monkeypatch):
    hub.publish("some/gptq", folder := shutil.copytree(written("gptq with an order")[0], tmp_path / "large"))
    edit_json(folder / "config.json", intermediate_size=2**19)
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 500 << 20)
    # The rest is mostly a step's activations, which are as wide as this MLP.
    with pytest.raises(StartupError, match=r"needs 9\d\d.\d MiB of memory.* not fit even .*\(59\d.\d MiB of weights"):
        LLM("some/gptq")
    hub.publish("some/marlin", folder := shutil.copytree(folder, tmp_path / "marlin"))
    (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "marlin"}))
    assert "'marlin' is not supported" in refusal("some/marlin")
    assert not any(path.endswith(".safetensors") for path in hub.fetched)
