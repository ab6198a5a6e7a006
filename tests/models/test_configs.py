"""What each family makes of its config: defaults, other spellings, and values that it must refuse."""

import contextlib
import copy
import json

import pytest
import transformers

from baton import StartupError
from baton.models.config import read_json
from baton.models.families.known import FAMILIES, WRAPPERS
from baton.models.loader import load_model
from support.checkpoints import CONFIGS, contents, edit_json, outline, refusal


def fields_of(folder):
    return read_json(folder / "config.json")


def test_every_family_has_a_small_config():
    tested = {FAMILIES[model_type] for model_type, _ in CONFIGS.values()}
    assert tested == set(FAMILIES.values())


def test_an_unknown_type_is_told_the_known_ones():
    for fields in ({"model_type": "bert"}, {"model_type": "mistral3", "text_config": {"model_type": "bert"}}):
        with pytest.raises(StartupError, match="'bert' is not supported") as caught:
            outline(fields)
        assert set(str(caught.value).split("supported are ")[1].split(", ")) == {*FAMILIES, *WRAPPERS}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_alone_gives_the_graph(tiny, name):
    whole, outlined = load_model(str(tiny(name))), load_model(str(tiny(name)), weights=False)
    assert (outlined.graph, outlined.max_length) == (whole.graph, whole.max_length)


@pytest.mark.parametrize("null", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_an_absent_field_has_the_default_of_transformers_or_is_named(tiny, name, null):
    fields, differing = fields_of(tiny(name)), []
    config_class = transformers.CONFIG_MAPPING[fields["model_type"]]
    # Where these state no length, they are served at any that is asked for.
    unbounded = fields["model_type"] in ("llama", "mistral", "qwen2", "qwen3", "granitemoehybrid")
    skipped = {"model_type", "dtype", "max_position_embeddings" if unbounded else ""}
    # transformers reads a null here as no changes, but then leaves that out of the completed config.
    for absent in fields.keys() - skipped - {"per_layer_config" if null else ""}:
        rest = {field: value for field, value in fields.items() if field != absent} | ({absent: None} if null else {})
        try:
            completed = json.loads(json.dumps(config_class(**copy.deepcopy(rest)).to_dict()))
            expected = outline(completed)
        except Exception:  # The default does not fit the other fields.
            continue
        try:
            if outline(rest) != expected:
                differing.append(absent)
        except StartupError as error:
            assert "is missing" in str(error)
    assert not differing


@pytest.mark.parametrize("name", CONFIGS)
def test_no_value_gets_past_the_checks_to_a_traceback(tiny, name):
    fields = fields_of(tiny(name))
    rope = fields.get("rope_parameters") or {}
    for value in (0, -1, 1, 7, 10**12, 1e-9, 1e300, "nan", None, [], [1], {"a": 1}):
        changes = [{field: value} for field in fields] + [{"rope_parameters": rope | {key: value}} for key in rope]
        for change in changes:
            with contextlib.suppress(StartupError):
                outline(fields | change)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("granitemoe", {"num_experts_per_tok": 9}, "num_experts_per_tok=9 is more than num_local_experts=8"),
        ("granitemoe", {"num_local_experts": 10**9}, "the limit is 65536"),
        ("granite-experts", {"num_local_experts": -1}, "num_local_experts must not be negative"),
        ("mixtral", {"num_local_experts": 5}, "gate.weight has shape [4, 96]"),
        ("glm4_moe", {"n_group": 5}, "12 experts cannot be shared among n_group=5"),
        ("glm4_moe", {"topk_group": 5}, "topk_group=5 is more than n_group=4"),
        ("glm4_moe", {"n_group": 12, "topk_group": 6}, "groups of one expert"),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 4}, "more than topk_group=1 groups of 3"),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 0.3}}, "cannot rotate 7 columns of a head of 24"),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 1.5}}, "cannot rotate 36 columns"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "does not rotate only a part"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1]}, "lightning attention"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type='per_head' is not supported, only 'per_layer'"),
        ("minimax_m2", {"shared_intermediate_size": 64}, "shared_intermediate_size=64"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method='greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias=True"),
        ("mistral4", {"rope_parameters": {"partial_rotary_factor": 1}}, "must cover qk_rope_head_dim=12"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "6 DeltaNet value heads cannot share 4 key heads"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "'sliding_attention' is not supported"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4", {"num_kv_shared_layers": 5}, "no earlier layer with its window and heads"),
        ("gemma4", {"per_layer_config": {"2": {"hidden_size": 8}}}, "hidden_size cannot differ by layer"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "leaves some tokens without inputs"),
        ("gemma4-experts", {"top_k_experts": 9}, "top_k_experts=9 is more than num_experts=8"),
        ("gpt_oss", {"sliding_window": 10**12}, "sliding_window is 1000000000000; the limit is"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": -1}}, "llama_4_scaling_beta must be 0 or more"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "ME*X"}, "has 'X'"),
        ("nemotron_h", {"mamba_hidden_act": "relu2"}, "only mamba_hidden_act='silu'"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache of at least 2"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias=True"),
        ("phi3", {"rope_parameters": {"type": "su", "short_factor": [1]}}, "short_factor must hold 8 positive"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries for 3 layers"),
    ],
)
def test_a_value_that_cannot_be_served_is_named(copy_of, name, changes, named):
    edit_json((folder := copy_of(name)) / "config.json", **changes)
    assert named in refusal(folder)


_FACTORS = {key: value for key, value in CONFIGS["phi3-longrope"][1]["rope_parameters"].items() if key != "rope_type"}


@pytest.mark.parametrize(
    ("name", "remove", "changes"),
    [
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 8}),
        ("minimax_m2", ["rope_parameters", "partial_rotary_factor"], {"rotary_dim": 12}),
        ("deepseek_v3", ["rope_interleave"], {"model_type": "kimi_k2", "topk_method": "noaux_tc"}),
        ("glm4_moe_lite", ["mlp_layer_types"], {"first_k_dense_replace": 1}),
        ("gemma4", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("gemma4-experts", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "ME*-"}),
        ("nemotron_h", ["n_groups"], {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "mamba_n_groups": 2}),
        ("lfm2", ["layer_types", "intermediate_size"], {"full_attn_idxs": [1], "block_ff_dim": 140}),
        ("gpt2", [], {"tie_word_embeddings": None}),
        ("gemma3", [], {"tie_word_embeddings": None}),
        ("lfm2", [], {"tie_word_embeddings": False, "tie_embedding": True}),
        (
            "phi3-longrope",
            ["rope_parameters"],
            {"rope_scaling": {"type": "su"} | _FACTORS, "partial_rotary_factor": 0.75},
        ),
    ],
)
def test_a_published_spelling_gives_the_same_model(tiny, copy_of, name, remove, changes):
    edit_json((folder := copy_of(name)) / "config.json", remove, **changes)
    assert contents(folder) == contents(tiny(name))
