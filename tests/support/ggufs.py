"""The small checkpoints as GGUF files, with the changes that llama.cpp's converter makes."""

import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import transformers
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.checkpoints import write_checkpoint

Type = gguf.GGMLQuantizationType
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not installed")

_SLIDING, _FULL = "sliding_attention", "full_attention"
# By the name in CONFIGS: the architecture, and changes to what GGUF has no key for.
CASES = {
    **dict.fromkeys(["llama", "llama-biased", "llama3", "linear", "yarn", "mistral", "mixtral"], ("llama", {})),
    **dict.fromkeys(["granite", "granite-rope", "granite-experts"], ("granitehybrid", {})),
    **dict.fromkeys(["gemma4", "gemma4-experts"], ("gemma4", {})),
    **dict.fromkeys(["phi3", "phi3-longrope"], ("phi3", {})),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3moe", {"mlp_only_layers": []}),
    "qwen3_5": ("qwen35", {}),
    "qwen3_5_moe": ("qwen35moe", {}),
    "qwen3_next": ("qwen3next", {"mlp_only_layers": []}),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 32}),
    "granite3": ("granite", {}),
    "granitemoe": ("granitemoe", {}),
    "gpt_oss": ("gpt-oss", {"swiglu_limit": 7.0}),
    "glm4_moe": ("glm4moe", {}),
    "minimax_m2": ("minimax-m2", {}),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2moe", {"routed_scaling_factor": 1.0}),
    "ministral3": ("mistral3", {}),
    "smollm3": ("smollm3", {}),
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
    "shortconv.l_cache": "conv_L_cache",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}


def write_gguf(path, metadata, tensors, types=lambda name, values: Type.F32, **settings):
    """A tensor may also be given as its bytes and type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **settings)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            is_count = isinstance(value, int) and not isinstance(value, bool)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, values in tensors.items():
        if not isinstance(values, tuple):
            values = gguf.quantize(np.ascontiguousarray(values), kind := types(name, values)), kind
        writer.add_tensor(name, values[0], raw_dtype=values[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(folder, name, **changes):
    """Writes a checkpoint into `folder`, and gives its metadata and tensors as GGUF has them."""
    architecture, needed = CASES[name]
    config = json.loads((write_checkpoint(folder, name, **needed | changes) / "config.json").read_text())
    keys, rope_tensors = _metadata(folder, architecture, config)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | vocabulary_of(folder, "gpt-2")
    stored = {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}
    return {"general.architecture": architecture} | metadata, rope_tensors | _tensors(architecture, config, stored)


def vocabulary_of(folder, pre_tokenizer):
    whole = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    ids = whole["model"]["vocab"] | {added["content"]: added["id"] for added in whole["added_tokens"]}
    kinds = {added["content"]: 3 if added["special"] else 4 for added in whole["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kinds.get(token, 1) for token in tokens],
        "tokenizer.ggml.merges": [one if isinstance(one, str) else " ".join(one) for one in whole["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.ggml.bos_token_id": ids.get(settings.get("bos_token")),
        "tokenizer.chat_template": settings["chat_template"],
    }


def dequantized(path):
    """Its tensors, by the format's own library."""
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def llama_cpp(program, *words):
    subprocess.run([f"llama-{program}", *map(str, words)], check=True, capture_output=True)


def _metadata(folder, architecture, config):
    ropes, types, tensors = config.get("rope_parameters") or {}, config.get("layer_types", []), {}
    fields = config | (rope := ropes.get(_FULL, ropes))
    keys = {key: next((fields[one] for one in names.split() if one in fields), None) for key, names in _KEYS.items()}
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys["rope.dimension_count"] = int(head_dim * fields.get("partial_rotary_factor", 1))
    if _SLIDING in types:
        keys["attention.sliding_window_pattern"] = [kind == _SLIDING for kind in types]
        keys["rope.freq_base_swa"] = ropes.get(_SLIDING, {}).get("rope_theta")
    if architecture.startswith(("granitehybrid", "lfm2")):
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (kind == _FULL) for kind in types]
    if architecture == "granitehybrid":
        keys["ssm.inner_size"] = config["mamba_expand"] * config["hidden_size"]
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    if "linear_num_value_heads" in config:
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [kind != _FULL for kind in types]
    if architecture == "gemma4":
        full = next(iter(config["per_layer_config"].values()))
        heads = {_SLIDING: config["num_key_value_heads"], _FULL: (config | full)["num_key_value_heads"]}
        first_borrower = len(types) - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
        keys |= dict.fromkeys(
            ["attention.key_length", "attention.value_length", "rope.dimension_count"], full["head_dim"]
        )
        keys["attention.key_length_swa"], keys["attention.head_count_kv"] = head_dim, [heads[kind] for kind in types]
        keys["feed_forward_length"] = [config["intermediate_size"] << (i >= first_borrower) for i in range(len(types))]
        tensors["rope_freqs.weight"] = np.where(np.arange(full["head_dim"] // 2) < full["head_dim"] // 8, 1, 1e30)
    own = {
        "gpt-oss": {"expert_feed_forward_length": config["intermediate_size"]},
        "glm4moe": {"expert_weights_norm": True},
        "smollm3": {"attention.rope_pattern": list(map(bool, config.get("no_rope_layers", [])))},
    }
    match rope.get("rope_type"):
        case "linear" | "yarn":
            keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        case "llama3":
            scaled = ROPE_INIT_FUNCTIONS["llama3"](transformers.AutoConfig.from_pretrained(folder))[0].numpy()
            tensors["rope_freqs.weight"] = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim) / scaled
        case "longrope":
            scale = ROPE_INIT_FUNCTIONS["longrope"](transformers.AutoConfig.from_pretrained(folder))[1]
            keys["rope.scaling.attn_factor"] = scale
            tensors |= {f"rope_factors_{span}.weight": np.array(rope[f"{span}_factor"]) for span in ("short", "long")}
    return keys | own.get(architecture, {}), tensors


def _tensors(architecture, config, stored):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors, experts = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}, {}
    for name, values in stored.items():
        if match := re.fullmatch(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(match[3], match[3])
            experts.setdefault(f"{match[1]}.mlp.experts.{part}.weight", {})[int(match[2])] = values
        else:
            tensors |= _pieces(architecture, config, name, _changed(architecture, config, name, values))
    tensors |= {name: np.stack([each[index] for index in sorted(each)]) for name, each in experts.items()}
    suffixes = ".weight", ".bias"
    renamed = {
        names.get_name(name, suffixes) or name.replace("model.layers", "blk"): one for name, one in tensors.items()
    }
    if architecture == "granitehybrid" and not config["num_local_experts"]:
        return {name.replace("_shexp", ""): values for name, values in renamed.items()}
    return renamed


def _changed(architecture, config, name, values):
    def exchanged(axis, *sizes, skip=0):
        kept, moved = np.split(values.swapaxes(0, axis), [skip])
        moved = moved.reshape(*sizes, -1).swapaxes(1, 2).reshape(moved.shape)
        return np.concatenate([kept, moved]).swapaxes(0, axis)

    if re.match("llama|granite|mistral3|smollm3", architecture) and re.search(r"\.[qk]_proj", name):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return exchanged(0, heads, 2, len(values) // heads // 2)
    if architecture.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
        key_heads = config["linear_num_key_heads"]
        keys = 2 * key_heads * config["linear_key_head_dim"] * bool(re.search("qkv|conv1d", name))
        values = exchanged(
            int("out_proj" in name), 1, key_heads, config["linear_num_value_heads"] // key_heads, skip=keys
        )
    if re.match("gemma3|qwen35|qwen3next", architecture) and name.endswith("norm.weight"):
        return values + ("linear_attn" not in name)
    if architecture == "gpt-oss" and re.search(r"experts\.\w+_proj$", name):
        return values.swapaxes(1, 2)
    if re.search(r"mamba\.(A_log|D)", name):
        values = values[:, None]
    if "mamba.norm" in name:
        return values.reshape(config["mamba_n_groups"], -1)
    return -np.exp(values) if "A_log" in name else values.squeeze() if "conv" in name or "_gate." in name else values


def _pieces(architecture, config, name, values):
    """Under names that the `gguf` package knows, or under their final ones."""
    layer, suffix = ".".join(name.split(".")[:3]), "bias" if name.endswith("bias") else "weight"
    if "in_proj_qkvz" in name:
        heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
        q, k, rest = np.split(values.reshape(heads, -1, values.shape[1]), [key_dim, 2 * key_dim], axis=1)
        *qkv, z = (part.reshape(-1, values.shape[1]) for part in (q, k, *np.split(rest, 2, axis=1)))
        return {f"{layer}.attn_qkv.weight": np.concatenate(qkv), f"{layer}.attn_gate.weight": z}
    kind = "shexp" if "shared_mlp" in name else "exps"
    if re.search(r"input_linear|\.experts\.gate_up_proj", name) and architecture != "gemma4":
        gate, up = (values[:, 0::2], values[:, 1::2]) if architecture == "gpt-oss" else np.split(values, 2, axis=-2)
        return {f"{layer}.ffn_gate_{kind}.{suffix}": gate, f"{layer}.ffn_up_{kind}.{suffix}": up}
    final_names = {
        r"output_linear|\.experts\.down_proj": f"ffn_down_{kind}.{suffix}",
        r"experts\.gate_up_proj": "ffn_gate_up_exps.weight",
        r"router\.scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "sinks": "attn_sinks.weight",
        "dt_bias": "ssm_dt.bias",
        "e_score_correction_bias|expert_bias": "exp_probs_b.bias",
    }
    return {next((f"{layer}.{own}" for sign, own in final_names.items() if re.search(sign, name)), name): values}
