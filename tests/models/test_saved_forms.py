"""The forms in which one model is saved: experts apart or fused, and inside a wrapper with other towers."""

import itertools
import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from baton.models.loader import load_model
from support.checkpoints import (
    CONFIGS,
    MIXES,
    VOCAB_SIZE,
    assert_within,
    build_model,
    contents,
    edit_json,
    edit_tensors,
    randomise,
    reference_logprobs,
    refusal,
    write_checkpoint,
)
from support.engines import random_prompt
from support.executors import score
from support.scheduling import BEST_KERNELS

TOWER = {"hidden_size": 16, "intermediate_size": 8}


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("granitemoe", "block_sparse_moe.input_linear.weight"),
        ("granite-experts", "block_sparse_moe.router.layer.weight"),
        ("mixtral", "block_sparse_moe.experts.3.w3.weight"),
        ("minimax_m2", "block_sparse_moe.e_score_correction_bias"),
        ("qwen3_moe", "mlp.experts.7.up_proj.weight"),
        ("qwen3_next", "mlp.experts.7.up_proj.weight"),
        ("qwen3_5_moe", "mlp.experts.7.up_proj.weight"),
        ("glm4_moe", "mlp.experts.7.up_proj.weight"),
        ("glm4_moe_lite", "mlp.experts.7.up_proj.weight"),
        ("deepseek_v3", "mlp.experts.7.up_proj.weight"),
        ("nemotron_h", "backbone.layers.1.mixer.experts.7.up_proj.weight"),
        ("nemotron_h-latent", "backbone.layers.1.mixer.experts.7.up_proj.weight"),
        ("lfm2_moe", "feed_forward.experts.7.w1.weight"),
    ],
)
def test_experts_as_published_and_as_transformers_holds_them(tiny, tmp_path, name, published):
    build_model(name).save_pretrained(tmp_path, save_original_format=False)
    names = [" ".join(load_file(folder / "model.safetensors")) for folder in (tiny(name), tmp_path)]
    assert published in names[0] and published not in names[1]
    assert contents(tmp_path) == contents(tiny(name))


def test_a_missing_expert_is_named(copy_of):
    lost = "model.layers.2.mlp.experts.5.up_proj.weight"
    edit_tensors(folder := copy_of("qwen3_moe"), lambda tensors: {n: t for n, t in tensors.items() if n != lost})
    assert f"has no tensor {lost}" in refusal(folder)


@pytest.mark.parametrize("name", [*MIXES, "qwen3_next", "deepseek_v3-plain", "gemma4-experts", "nemotron_h-latent"])
def test_matrices_keep_their_encoding_and_can_be_read_in_ranges(tmp_path, name):
    model = load_model(str(write_checkpoint(tmp_path, name, torch.bfloat16)))
    for spec, weight in zip(model.graph.weights, model.weights, strict=True):
        assert spec.use == "plain" or spec.encoding.name == "bfloat16"
        borders = sorted({0, 1, spec.shape[0] // 3, spec.shape[0]})
        pieces = [weight.read("float32", slice(*some)) for some in itertools.pairwise(borders)]
        assert np.array_equal(np.concatenate(pieces), whole := weight.read("float32")) and whole.shape == spec.shape


@pytest.mark.parametrize(
    ("name", "wrapper", "root", "head"),
    [
        ("qwen3_5", "qwen3_5", "model.language_model.", ""),
        ("qwen3_5_moe", "qwen3_5_moe", "model.language_model.", ""),
        ("gemma4", "gemma4", "model.language_model.", ""),
        ("gemma4_unified", "gemma4_unified", "model.language_model.", ""),
        ("mistral", "mistral3", "language_model.model.", "language_model."),
        ("ministral3", "mistral3", "language_model.model.", "language_model."),
        ("mistral4", "mistral3", "language_model.model.", "language_model."),
        ("deepseek_v3", "kimi_k25", "language_model.model.", "language_model."),
    ],
)
def test_a_published_wrapper_with_towers_and_prediction_heads(tiny, copy_of, name, wrapper, root, head):
    folder = copy_of(name)
    text = json.loads((folder / "config.json").read_text()) | {"eos_token_id": 7}
    (folder / "config.json").write_text(
        json.dumps({"model_type": wrapper, "eos_token_id": [8, 9], "text_config": text})
    )
    # Of a type that Baton refuses as soon as it is asked for.
    others = "model.visual.norm.weight", "mtp.norm.weight", f"{root}layers.{text['num_hidden_layers']}.eh_proj.weight"
    unread = {other: torch.ones(4, dtype=torch.int8) for other in others}

    def published(tensor):
        return head + tensor if tensor == "lm_head.weight" else re.sub(r"^model\.(language_model\.)?", root, tensor)

    edit_tensors(folder, lambda tensors: {published(key): one for key, one in tensors.items()} | unread)
    assert contents(folder) == contents(tiny(name))
    outlined = load_model(str(folder), weights=False)
    assert (outlined.graph, outlined.eos_token_ids) == (load_model(str(folder)).graph, {0, 7, 8, 9})
    edit_json(folder / "config.json", text_config=text | {"quantization_config": {"quant_method": "hqq"}})
    assert "quantized checkpoints (hqq)" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "wrapper", "vision"),
    [
        ("qwen3_5_moe", "qwen3_5_moe", TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 96}),
        ("gemma4", "gemma4", None),
        ("gemma4_unified", "gemma4_unified", None),
        ("ministral3", "mistral3", TOWER | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1}),
    ],
)
def test_a_wrapper_that_transformers_saved(tmp_path, name, wrapper, vision):
    text = CONFIGS[name][1] | {"model_type": CONFIGS[name][0], "vocab_size": VOCAB_SIZE}
    config = transformers.AutoConfig.for_model(wrapper, text_config=json.loads(json.dumps(text)), vision_config=vision)
    model, tokens = randomise(transformers.AutoModelForImageTextToText.from_config(config)), random_prompt(100)
    model.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path))
    assert_within(np.abs(score(BEST_KERNELS, loaded, tokens) - reference_logprobs(model, tokens)), 0.002)
    assert load_model(str(tmp_path), weights=False).graph == loaded.graph
