"""Every architecture against transformers, and files that llama.cpp quantized."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers

from baton import LLM
from baton.models.checkpoints.gguf.architectures import ARCHITECTURES
from baton.models.loader import load_model
from support.checkpoints import assert_within, contents, reference_logprobs
from support.engines import HANDOFF, answer, counter, random_prompt
from support.executors import score
from support.ggufs import CASES, Type, converted, dequantized, llama_cpp, needs_llama_cpp, write_gguf
from support.scheduling import BEST_KERNELS

PROMISED, TIGHT = 0.08, 0.002
TOKENS = random_prompt(120)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}


def scores(path):
    return score(BEST_KERNELS, load_model(str(path)), TOKENS)


def calmed(tensors):
    """Random matrices of their usual size magnify any rounding from layer to layer, as trained ones do not."""
    return {
        name: values * (0.4 if name.startswith("blk") and values.ndim > 1 else 1) for name, values in tensors.items()
    }


def test_every_architecture_has_a_case():
    assert {architecture for architecture, _ in CASES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", CASES)
def test_a_file_is_the_model_that_it_was_converted_from(tmp_path, name):
    path = write_gguf(tmp_path / "model.gguf", *converted(tmp_path, name))
    assert_within(np.abs(scores(path) - reference_logprobs(tmp_path, TOKENS)), TIGHT)
    assert load_model(str(path)).max_length == load_model(str(tmp_path)).max_length


@pytest.mark.parametrize(
    ("name", "fusions"),
    [
        ("llama-biased", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        (
            "qwen3_5_moe",
            {
                "attn_qkv_gate": ["attn_qkv", "attn_gate"],
                "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
                "attn_qkv": ["attn_q", "attn_k", "attn_v"],
                "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
            },
        ),
    ],
)
def test_fused_tensors_and_prediction_heads_change_nothing(tmp_path, name, fusions):
    metadata, tensors = converted(tmp_path, name)
    apart = write_gguf(tmp_path / "apart.gguf", metadata, tensors)
    for fused, (first, *others) in fusions.items():
        leading = [one for one in tensors if f".{first}." in one]
        assert leading
        for one in leading:
            parts = [tensors.pop(one.replace(first, part)) for part in (first, *others)]
            tensors[one.replace(first, fused)] = np.concatenate(parts, axis=int("exps" in fused))
    prefix = metadata["general.architecture"]
    metadata |= {f"{prefix}.block_count": 4, f"{prefix}.nextn_predict_layers": 1}
    tensors["blk.3.nextn.enorm.weight"] = np.ones(96)
    assert contents(write_gguf(tmp_path / "fused.gguf", metadata, tensors)) == contents(apart)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_moe", {"linear_value_head_dim": 16, "moe_intermediate_size": 64}),
        ("gpt_oss", {"intermediate_size": 64}),
        ("granite-experts", {"intermediate_size": 64, "shared_intermediate_size": 64}),
        ("gemma4", {"intermediate_size": 64, "hidden_size_per_layer_input": 32}),
    ],
)
def test_quantized_matrices_stay_quantized_however_they_are_rearranged(tmp_path, name, changes):
    def types(tensor, values):
        if values.ndim < 2 or values.shape[-1] % 32 or re.search("gate_inp|norm|bias", tensor):
            return Type.F32
        if "exps" in tensor and name == "gpt_oss":
            return Type.MXFP4
        return Type.Q5_1 if "attn_v" in tensor or "ffn_up" in tensor else Type.Q8_0

    metadata, tensors = converted(tmp_path, name, **changes)
    path = write_gguf(tmp_path / "small.gguf", metadata, calmed(tensors), types)
    plain = write_gguf(tmp_path / "plain.gguf", metadata, dequantized(path))
    stored = sum(int(one.n_elements) for one in gguf.GGUFReader(path).tensors if one.tensor_type != Type.F32)
    assert sum(np.prod(one.shape) for one in load_model(str(path)).graph.weights if one.encoding.groups) == stored
    assert np.abs(scores(path) - scores(plain)).mean() < PROMISED


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    metadata, tensors = converted(folder, "llama", **WIDE)
    return write_gguf(folder / "f32.gguf", metadata, calmed(tensors))


def quantized(wide, recipe):
    llama_cpp("quantize", wide, path := wide.with_name(f"{recipe}.gguf"), recipe, 1)
    return path


@needs_llama_cpp
@pytest.mark.parametrize(
    "recipe",
    [
        "F16",
        "BF16",
        "Q8_0",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q2_K",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
    ],
)
def test_llama_cpps_files_match_transformers_on_the_same_file(wide, recipe):
    path = quantized(wide, recipe)
    reference = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    assert_within(np.abs(scores(path) - reference_logprobs(reference, TOKENS)), PROMISED)
    names = {one.encoding.name for one in load_model(str(path)).graph.weights}
    assert {"F16": "float16", "BF16": "bfloat16"}.get(recipe, recipe.removesuffix("_M").lower()) in names


@needs_llama_cpp
def test_the_same_answer_from_parts_in_a_batch_and_through_a_handoff(wide):
    whole = quantized(wide, "Q4_K_M")
    llama_cpp("gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", whole, wide.with_name("part"))
    prompts, asked = [random_prompt(length) for length in (3, 40, 150)], {"temperature": 0, "logprobs": 2}
    with LLM(whole) as llm:
        alone = [answer(llm.generate(prompt, max_tokens=12, **asked)[0]) for prompt in prompts]
    with LLM(next(wide.parent.glob("part-00001-of-*")), **HANDOFF) as llm:
        assert list(map(answer, llm.generate(prompts, max_tokens=12, **asked))) == alone
        assert counter(llm, "handoffs_in") == len(prompts)
