"""Adapters that peft saved, against peft itself."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import StartupError
from baton.backends.adapters import pack_adapter
from baton.models.adapters import Adapter
from baton.models.hub import find_adapter
from baton.models.loader import load_model
from support.adapters import write_adapter
from support.checkpoints import assert_within, edit_json, reference_logprobs
from support.engines import random_prompt
from support.executors import ALL_KERNELS, score

BEST = ALL_KERNELS[0]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {"rank_pattern": {"k_proj": 19, r"layers\.1\.mlp\.up_proj": 1}, "alpha_pattern": {"down_proj": 5}}
CASES = [
    *((BEST, name, {}) for name in ("llama-biased", "gemma3", "granite3", "phi3", "gpt2", "qwen3_5", "lfm2")),
    (BEST, "qwen3_next", {"target_modules": ["in_proj_qkvz", "q_proj", "v_proj", "out_proj"]}),
    (BEST, "gemma4", {"target_modules": [*ATTENTION, "gate_proj", "down_proj"]}),
    (BEST, "qwen3_moe", {"target_modules": ATTENTION}),
    (BEST, "llama", {"use_rslora": True, **PATTERNS}),
    (BEST, "llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "lora_alpha": 8}),
    ("torch", "llama", {}),
    ("triton", "llama", {"target_modules": ["v_proj", "up_proj", "down_proj"]}),
]


def packed(model, folder):
    return pack_adapter(Adapter(folder).at(model.adapter_sites))


@pytest.mark.parametrize(("kernels", "name", "settings"), CASES)
def test_within_a_hundredth_of_a_nat_of_peft(tiny, tmp_path, kernels, name, settings):
    tokens, model = random_prompt(12 if kernels == "triton" else 60), load_model(str(tiny(name)), adapts=True)
    reference = reference_logprobs(write_adapter(tiny(name), tmp_path, **settings), tokens)
    assert_within(np.abs(score(kernels, model, tokens, adapter=packed(model, tmp_path)[0]) - reference), 0.01)
    assert np.abs(reference - reference_logprobs(tiny(name), tokens)).mean() > 0.03


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_taking_adapters_changes_no_bit_of_the_model_alone(tiny, name, quantization):
    models = (load_model(str(tiny(name)), quantization=quantization, adapts=adapts) for adapts in (False, True))
    plain, adapting = (score(BEST, model, random_prompt(30)).tobytes() for model in models)
    assert plain == adapting


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    write_adapter(tiny("llama"), folder := tmp_path_factory.mktemp("adapter"))
    return load_model(str(tiny("llama")), adapts=True), folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "adapter")


def edit_tensors(folder, change):
    save_file(change(load_file(path := folder / "adapter_model.safetensors")), path)


def refusal(model, folder):
    with pytest.raises(StartupError) as caught:
        packed(model, folder)
    return str(caught.value)


def test_other_prefixes_and_a_vision_tower_change_nothing(saved, folder):
    tower = {"base_model.model.model.vision_tower.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(4, 8)}
    edit_tensors(
        folder, lambda own: {k.replace(".layers", ".language_model.layers"): v for k, v in own.items()} | tower
    )
    assert packed(saved[0], folder)[1] == packed(*saved)[1]


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"peft_type": "IA3"},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [1]},
        {"target_parameters": ["experts.down_proj"]},
        {"of_a_later_release": 1},
    ],
)
def test_an_option_that_is_not_computed_is_refused_by_name(saved, folder, option):
    edit_json(folder / "adapter_config.json", **option)
    assert f"{min(option)}=" in refusal(saved[0], folder)


Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: own | {f"{Q}A.weight": own[f"{Q}A.weight"] / 0}, "q_proj.lora_A.weight holds a NaN"),
        (lambda own: own | {f"{Q}B.weight": torch.ones(3, 4)}, "is F32 of [3, 4], but"),
        (lambda own: {name: one for name, one in own.items() if name != f"{Q}B.weight"}, "lacks its other half"),
        (lambda own: own | {"base_model.model.lm_head.lora_A.weight": torch.ones(4, 8)}, "it adapts lm_head, but"),
        (lambda own: own | {"base_model.model.model.norm.weight": torch.ones(8)}, "norm.weight is not a lora_A"),
        (lambda own: {}, "has no tensor"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(saved, folder, change, words):
    edit_tensors(folder, change)
    assert words in refusal(saved[0], folder)


def test_a_cut_file_and_a_pickle_are_refused(saved, folder):
    (path := folder / "adapter_model.safetensors").write_bytes(path.read_bytes()[:-10])
    assert "damaged or incomplete" in refusal(saved[0], folder)
    path.rename(folder / "adapter_model.bin")
    assert "has no adapter_model.safetensors" in refusal(saved[0], folder)


def test_an_adapter_on_the_hub_is_fetched_once_and_a_missing_one_is_named(saved, hub):
    hub.publish("some/adapter", saved[1])
    found = find_adapter("some/adapter")
    for name in "adapter_config.json", "adapter_model.safetensors":
        assert (found / name).read_bytes() == (saved[1] / name).read_bytes()
    hub.asked.clear()
    assert find_adapter("some/adapter") == found
    assert not hub.asked
    with pytest.raises(StartupError, match="some/other"):
        find_adapter("some/other")
