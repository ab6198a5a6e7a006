"""Checkpoints as they really come."""

import json
import math
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file, save_model

from baton import LLM, InvalidRequestError, StartupError
from baton.models.loader import load_model
from baton.text.tokenizer import Tokenizer
from support.chats import chat_tokens
from support.checkpoints import (
    CONFIGS,
    FAMILIES,
    TEMPLATE,
    VOCAB_SIZE,
    WINDOW,
    build_model,
    contents,
    edit_json,
    edit_tensors,
    randomise,
    reference_logprobs,
    refusal,
    write_checkpoint,
    write_tokenizer,
)
from support.engines import random_prompt

HI = [{"role": "user", "content": "Hi"}]


def assert_matches(folder, reference=None, **options):
    tokens = random_prompt(100)
    with LLM(folder, **options) as llm:
        (scored,) = llm.generate(tokens, max_tokens=0, echo=True, logprobs=0)
    assert np.abs(np.array(scored.logprobs[1:]) - reference_logprobs(reference or folder, tokens)).mean() < 0.002


@pytest.mark.parametrize("name", ["linear", "llama3", "yarn"])
@pytest.mark.parametrize("type_field", ["type", "rope_type"])
def test_the_older_spelling_of_rope(tiny, copy_of, name, type_field):
    folder, scaling = copy_of(name), dict(CONFIGS[name][1]["rope_parameters"])
    theta, scaling[type_field] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_json(folder / "config.json", remove=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert contents(folder) == contents(tiny(name))


@pytest.mark.parametrize(
    ("name", "remove", "changes"),
    [
        (
            "gemma3",
            ["rope_parameters", "layer_types"],
            {
                "rope_theta": 50000.0,
                "rope_local_base_freq": 300.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 3,
            },
        ),
        ("gemma3", ["layer_types"], {"_sliding_window_pattern": 3}),
        ("qwen2", ["layer_types"], {}),
        ("qwen3", ["layer_types"], {"sliding_window": 8, "max_window_layers": 0, "use_sliding_window": False}),
        ("granite", [], {"layer_types": ["mamba", "attention", "mamba"]}),
        ("mamba2", [], {"time_step_limit": [0.0, math.inf]}),
        ("mamba2", [], {"time_step_limit": [0.0, {"__float__": "Infinity"}]}),
        ("llama", ["head_dim", "rope_parameters", "hidden_act"], {"rope_scaling": None}),
    ],
)
def test_other_spellings_give_the_same_model(tiny, copy_of, name, remove, changes):
    folder = copy_of(name)
    edit_json(folder / "config.json", remove, **changes)
    assert contents(folder) == contents(tiny(name))


def test_a_null_window_is_full_attention(tiny, copy_of):
    folder = copy_of("mistral")
    edit_json(folder / "config.json", sliding_window=None)
    assert load_model(str(tiny("mistral"))).graph.window_tokens == WINDOW
    assert list(load_model(str(folder)).graph.state_bytes) == ["full"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_saved_by_a_windows_editor(tiny, copy_of, encoding):
    folder = copy_of("llama")
    (folder / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (folder / name).write_text(TEMPLATE)
    for path in [*folder.glob("*.json"), *folder.rglob("*.jinja")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    (folder / "LICENSE.txt").write_text("© Somebody", "cp1252")
    assert Tokenizer(folder).template(with_tools=True) == TEMPLATE
    with LLM(folder) as llm:
        assert llm.chat(HI, max_tokens=1)[0].prompt_token_ids == chat_tokens(Tokenizer(tiny("llama")))
    (folder / "chat_template.jinja").write_text("é" + TEMPLATE, "cp1252")
    with pytest.raises(StartupError, match=r"chat_template\.jinja is neither UTF-8 nor UTF-16"):
        Tokenizer(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"model_type": "bert"}, "'bert' is not supported; supported are deepseek_v3, gemma3, gemma3_text"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized checkpoints (hqq)"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"hidden_size": "wide"}, "hidden_size: Expected `int`"),
        ({"hidden_size": 48}, "model.embed_tokens.weight has shape [400, 96]"),
        ({"num_attention_heads": 0}, "num_attention_heads must be positive"),
        ({"num_hidden_layers": 4}, "has no tensor model.layers.3."),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"rope_parameters": {"rope_theta": 1}}, "rope_theta must be more than 1"),
        ({"max_position_embeddings": -5}, "max_position_embeddings must be positive"),
        ({"vocab_size": None}, "vocab_size is missing"),
    ],
)
def test_a_bad_config_is_refused_by_name(copy_of, changes, named):
    folder = copy_of("llama")
    edit_json(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_tied_and_untied_heads(tiny, copy_of):
    folder = copy_of("llama")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert contents(folder) == contents(tiny("llama"))
    edit_tensors(folder, lambda tensors: {name: t for name, t in tensors.items() if name != "lm_head.weight"})
    assert_matches(folder)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert "has no tensor lm_head.weight" in refusal(folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tied_checkpoint_that_stores_only_its_head(tmp_path, name):
    model = build_model(name, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    expected = contents(tmp_path)
    head = model.lm_head.weight
    tensors = {key: one for key, one in model.state_dict().items() if one.data_ptr() != head.data_ptr()}
    save_file(tensors | {"lm_head.weight": head.data}, tmp_path / "model.safetensors")
    assert contents(tmp_path) == expected
    save_model(model, tmp_path / "model.safetensors")
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(
    ("old", "new"), [("^", "_orig_mod."), ("^", "module._orig_mod."), (r"(layers\.\d\.)", r"\1_orig_mod.")]
)
def test_the_names_of_a_compiled_or_wrapped_model(tiny, copy_of, old, new):
    folder = copy_of("llama")
    edit_tensors(folder, lambda tensors: {re.sub(old, new, name): one for name, one in tensors.items()})
    assert contents(folder) == contents(tiny("llama"))


def test_an_unknown_prefix_is_named(copy_of):
    edit_tensors(folder := copy_of("llama"), lambda tensors: {f"policy.{name}": t for name, t in tensors.items()})
    assert "no tensor model.embed_tokens.weight, only policy.model.embed_tokens.weight" in refusal(folder)


def test_adapters_are_refused(copy_of):
    folder, lora = copy_of("llama"), "model.layers.0.self_attn.q_proj.lora_A.weight"
    edit_tensors(folder, lambda tensors: tensors | {lora: torch.ones(2, 96)})
    assert f"holds an adapter ({lora})" in refusal(folder)
    (folder / "adapter_config.json").write_text("{}")
    assert "holds an adapter (adapter_config.json)" in refusal(folder)
    (folder / "config.json").unlink()
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    assert "holds an adapter (adapter_config.json)" in refusal(folder)


def test_one_file_saved_over_shards(tiny, tmp_path):
    write_checkpoint(tmp_path, "llama", max_shard_size="300KB")
    write_checkpoint(tmp_path, "qwen3")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert contents(tmp_path) == contents(tiny("qwen3"))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "model.safetensors"}}')
    assert contents(tmp_path) == contents(tiny("qwen3"))


def test_shards_with_no_index(tiny, tmp_path):
    (write_checkpoint(tmp_path, "llama", max_shard_size="300KB") / "model.safetensors.index.json").unlink()
    assert contents(tmp_path) == contents(tiny("llama"))
    last = max(tmp_path.glob("model-*"))
    last.rename(tmp_path / "model-00001-of-00099.safetensors")
    assert "has the shards of 2 checkpoints, and no model.safetensors.index.json" in refusal(tmp_path)
    (tmp_path / "model-00001-of-00099.safetensors").unlink()
    assert f"{last} is missing" in refusal(tmp_path)


def test_shards(tiny, tmp_path):
    folder = write_checkpoint(tmp_path, "llama", max_shard_size="300KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    (folder / "model.safetensors").write_bytes(b"left over")
    (folder / "consolidated.safetensors").write_bytes(b"left over")
    assert len(shards) > 2
    assert contents(folder) == contents(tiny("llama"))
    shards[1].write_bytes(shards[0].read_bytes())
    assert f"{shards[1]} has no tensor" in refusal(folder)
    shards[1].write_bytes(shards[1].read_bytes()[:-100])
    assert f"{shards[1]} is damaged or incomplete" in refusal(folder)
    shards[1].unlink()
    assert f"{shards[1]} is missing" in refusal(folder)


def test_pickled_and_quantized_weights_are_refused(copy_of):
    folder = copy_of("llama")
    edit_tensors(folder, lambda tensors: {name: tensor.to(torch.int8) for name, tensor in tensors.items()})
    assert "is I8; Baton loads BF16, F16 and F32" in refusal(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "has only pytorch_model.bin; Baton loads model.safetensors" in refusal(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_in_a_folder_with_spaces(tmp_path, dtype):
    folder = write_checkpoint(tmp_path / "my model", "granite", dtype)
    assert_matches(f"{folder}/")


def test_dtype_converts_the_matrices(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.bfloat16().float()
    assert_matches(tiny("llama"), model, dtype="bfloat16")


def test_gemma3_with_a_vision_tower(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=CONFIGS["gemma3"][1] | {"vocab_size": VOCAB_SIZE},
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = randomise(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert_matches(tmp_path, model)


def test_padding_ids_are_never_sampled(tmp_path):
    with LLM(write_checkpoint(tmp_path, "llama", vocab_size=4 * VOCAB_SIZE)) as llm:
        (completion,) = llm.generate("The", max_tokens=100, temperature=5, ignore_eos=True, logprobs=20)
    assert max(completion.token_ids + [token for top in completion.top_logprobs for token in top]) < VOCAB_SIZE
    assert_matches(tmp_path)


def test_every_eos_id_stops(copy_of):
    folder = copy_of("llama")
    with LLM(folder) as llm:
        free = [c.token_ids for c in llm.generate([[5, 6], [7, 8]], temperature=0, max_tokens=4, ignore_eos=True)]
    edit_json(folder / "config.json", eos_token_id=free[0][0])
    edit_json(folder / "generation_config.json", eos_token_id=[free[1][0], 399], top_k=1)
    with LLM(folder) as llm:
        stopped = llm.generate([[5, 6], [7, 8]], max_tokens=4)
        assert [(c.token_ids, c.text, c.finish_reason) for c in stopped] == [(t[:1], "", "stop") for t in free]
        assert [c.token_ids for c in llm.generate([[5, 6], [7, 8]], max_tokens=4, ignore_eos=True)] == free


def test_the_places_of_a_chat_template(tiny, copy_of):
    folder, expected = copy_of("llama"), chat_tokens(Tokenizer(tiny("llama")))
    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert chat_tokens(Tokenizer(folder)) == expected
    edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    with LLM(folder) as llm, pytest.raises(InvalidRequestError, match="--chat-template"):
        assert llm.generate("The", ignore_eos=True)[0].token_ids
        llm.chat(HI)
    (folder / "mine.jinja").write_text(TEMPLATE, "utf-8-sig")
    with LLM(folder, chat_template=str(folder / "mine.jinja")) as llm:
        assert llm.chat(HI, max_tokens=1)[0].prompt_token_ids == expected
    (legacy := folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}), "utf-16")
    assert chat_tokens(Tokenizer(folder)) == chat_tokens(Tokenizer(tiny("llama"), str(legacy))) == expected
    assert chat_tokens(Tokenizer(folder, str(tiny("llama") / "tokenizer_config.json"))) == expected
    for broken in ("[]", "{"):
        legacy.write_text(broken)
        with pytest.raises(StartupError, match=r"chat_template\.json must hold"):
            Tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert chat_tokens(Tokenizer(folder)) == expected


def test_an_empty_template_file_is_no_template(copy_of):
    (empty := (folder := copy_of("llama")) / "chat_template.jinja").touch()
    with pytest.raises(InvalidRequestError, match="has no chat template"):
        Tokenizer(folder).template(with_tools=False)
    with pytest.raises(StartupError, match="holds no Jinja template"):
        Tokenizer(folder, str(empty))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_vocabulary_with_merges(tiny, copy_of, encoding, newline):
    folder = copy_of("llama")
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    for path in (folder / "vocab.json", folder / "merges.txt"):
        path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    assert Tokenizer(folder).encode("The ferry") == Tokenizer(tiny("llama")).encode("The ferry")
    (folder / "vocab.json").write_text("{")
    with pytest.raises(StartupError, match=r"vocab\.json is not valid JSON"):
        Tokenizer(folder)


def test_a_missing_or_broken_tokenizer_is_named(copy_of):
    folder = copy_of("llama")
    (folder / "tokenizer.json").write_text(json.dumps({"model": 3}))
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        LLM(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        LLM(folder)
