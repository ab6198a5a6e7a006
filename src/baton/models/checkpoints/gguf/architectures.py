"""From a GGUF architecture's metadata to the config that transformers would have."""

from collections.abc import Callable
from typing import Any, NamedTuple

from baton.models.checkpoints.gguf.header import Header
from baton.models.checkpoints.gguf.metadata import Metadata, section
from baton.models.checkpoints.gguf.ropes import rope_parameters
from baton.models.config import Config

_Fields = dict[str, Any]
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Architecture(NamedTuple):
    model_type: str
    # The fields beyond `_common`, which it is given. They may name another model type.
    fields: Callable[[Metadata, _Fields], _Fields] = lambda *_: {}
    # What llama.cpp's converter does: it makes neighbours of the rows of q and k that rotate together,
    paired_rows: bool = False
    # adds the 1 to norms that leave it out,
    shifted_norms: bool = False
    # and lists the first DeltaNet value head of every key head, then the second, and so on.
    tiled_heads: bool = False


def read_architecture(header: Header) -> tuple[Architecture, Config]:
    general = section(header, "general.")
    if (kind := general.get("type", str, "model")) != "model":
        raise header.error(f"it holds no model: its general.type is {kind!r}")
    if (name := general.get("architecture", str)) not in ARCHITECTURES:
        raise header.error(f"architecture {name!r} is not supported; supported are {', '.join(sorted(ARCHITECTURES))}")
    architecture, metadata = ARCHITECTURES[name], Metadata(header, name)
    fields = {"model_type": architecture.model_type} | _common(metadata)
    fields |= architecture.fields(metadata, fields)
    metadata.refuse_unread()
    return architecture, Config(fields, header.source)


def _common(metadata: Metadata) -> _Fields:
    """What may differ by layer is taken at its largest. A layer that does differ has tensors of another shape."""
    width, heads = metadata.size("embedding_length"), max(1, *metadata.by_layer("attention.head_count"))
    head_dim = metadata.size("attention.key_length", max(1, width // heads))
    if metadata.size("attention.value_length", head_dim) != head_dim:
        raise metadata.header.error("attention.value_length differs from attention.key_length, which is not supported")
    return {
        "num_hidden_layers": metadata.layers,
        "hidden_size": width,
        "intermediate_size": max(metadata.by_layer("feed_forward_length", 1)),
        "num_attention_heads": heads,
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv", heads)) or heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata.size("context_length"),
        "rms_norm_eps": metadata.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_parameters(metadata, head_dim),
        "vocab_size": metadata.rows("token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in metadata.header.tensors,
        "attention_bias": metadata.has(".attn_q.bias", ".attn_qkv.bias"),
        "mlp_bias": metadata.has(".ffn_down.bias"),
    }


def _experts(metadata: Metadata, gating: int = 1) -> _Fields:
    """`gating` is 1 for a softmax, and 2 for a sigmoid."""
    if (stated := metadata.get("expert_gating_func", int, gating)) not in (0, gating):
        raise metadata.header.error(f"expert_gating_func={stated} is not supported, only {gating}")
    count = metadata.size("expert_count")
    return {
        **dict.fromkeys(("num_experts", "num_local_experts"), count),
        "num_experts_per_tok": metadata.size("expert_used_count"),
        "moe_intermediate_size": metadata.optional("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


def _windows(metadata: Metadata, period: int) -> _Fields:
    window = metadata.get("attention.sliding_window", int, 0)
    slides = metadata.marks("attention.sliding_window_pattern", period)
    return {"sliding_window": window, "layer_types": [_SLIDING if one and window else _FULL for one in slides]}


def _one_window(metadata: Metadata, _: _Fields) -> _Fields:
    return {"sliding_window": metadata.get("attention.sliding_window", int, 0) or None}


def _llama(metadata: Metadata, common: _Fields) -> _Fields:
    window = _one_window(metadata, common)
    if metadata.get("expert_count", int, 0):
        return {"model_type": "mixtral"} | _experts(metadata) | window
    return {"model_type": "mistral" if window["sliding_window"] else "llama"} | window


def _mistral3(metadata: Metadata, common: _Fields) -> _Fields:
    rope = common["rope_parameters"] | {
        "mscale": 1.0,
        "mscale_all_dim": metadata.optional("rope.scaling.yarn_log_multiplier", float),
        "llama_4_scaling_beta": metadata.optional("attention.temperature_scale", float),
    }
    return {"rope_parameters": rope}


def _smollm3(metadata: Metadata, _: _Fields) -> _Fields:
    return {"no_rope_layers": list(map(int, metadata.marks("attention.rope_pattern", 4)))}


def _phi3(metadata: Metadata, common: _Fields) -> _Fields:
    trained_tokens = common["rope_parameters"]["original_max_position_embeddings"]
    return _one_window(metadata, common) | {"original_max_position_embeddings": trained_tokens}


def _qwen3_5(metadata: Metadata, _: _Fields) -> _Fields:
    recurrent = metadata.marks("attention.recurrent_layers", metadata.size("full_attention_interval", 4))
    value_heads = metadata.size("ssm.time_step_rank")
    return {
        "layer_types": [_LINEAR if one else _FULL for one in recurrent],
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
    }


def _qwen3_5_moe(metadata: Metadata, common: _Fields) -> _Fields:
    shared = {"shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length")}
    return _qwen3_5(metadata, common) | _experts(metadata) | shared


def _gemma(metadata: Metadata, common: _Fields) -> _Fields:
    local = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", float, 10_000.0)}
    return _windows(metadata, 6) | {
        "rope_parameters": {_FULL: common["rope_parameters"], _SLIDING: local},
        "final_logit_softcapping": metadata.optional("final_logit_softcapping", float) or None,
    }


def _gemma3(metadata: Metadata, common: _Fields) -> _Fields:
    # The converter does not store this. Only the 27B model, which has 62 layers, does not use its heads' width.
    scalar = common["hidden_size"] / common["num_attention_heads"] if metadata.layers == 62 else common["head_dim"]
    return _gemma(metadata, common) | {"query_pre_attn_scalar": scalar}


def _gemma4(metadata: Metadata, common: _Fields) -> _Fields:
    fields, tensors, widths = (
        _gemma(metadata, common),
        metadata.header.tensors,
        metadata.by_layer("feed_forward_length"),
    )
    dims = {_FULL: common["head_dim"], _SLIDING: metadata.size("attention.key_length_swa")}
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        if metadata.size(key, dims[_SLIDING]) != dims[_SLIDING]:
            raise metadata.header.error(f"{key} differs from attention.key_length_swa, which is not supported")
    layers = zip(fields["layer_types"], metadata.by_layer("attention.head_count_kv"), strict=True)
    heads = [{"head_dim": dims[kind], "num_key_value_heads": count} for kind, count in layers]
    keys = [name for name in tensors if name.endswith(".attn_k.weight")]
    if input_width := metadata.get("embedding_length_per_layer_input", int, 0):
        fields["vocab_size_per_layer_input"] = metadata.rows("per_layer_token_embd.weight")
    if metadata.get("expert_count", int, 0):
        fields |= _experts(metadata) | {"enable_moe_block": True, "top_k_experts": metadata.size("expert_used_count")}
    return fields | {
        "per_layer_config": {str(index): one for index, one in enumerate(heads)},
        "attention_k_eq_v": any(name.replace("attn_k", "attn_v") not in tensors for name in keys),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": input_width,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
    }


def _granite(metadata: Metadata, common: _Fields) -> _Fields:
    """The converter names Granite 4 after what a model has, so any of the three architectures may be one."""
    has_experts, rotates = metadata.get("expert_count", int, 0), metadata.get("rope.scaling.finetuned", bool, True)
    shared_width = metadata.get("expert_shared_feed_forward_length", int, 0)
    attends = metadata.by_layer("attention.head_count_kv", 1)
    metadata.ignore("expert_used_count", "ssm.conv_kernel", "ssm.state_size", "ssm.group_count")
    metadata.ignore("ssm.inner_size", "ssm.time_step_rank")
    fields = (_experts(metadata) if has_experts else {"num_local_experts": 0}) | {
        "attention_multiplier": metadata.optional("attention.scale", float) or common["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.optional("embedding_scale", float) or 1.0,
        "residual_multiplier": metadata.optional("residual_scale", float) or 1.0,
        "logits_scaling": metadata.optional("logit_scale", float) or 1.0,
    }
    if rotates and all(attends) and not shared_width:
        return fields | {"model_type": "granitemoe" if has_experts else "granite"}
    return (fields if all(attends) else fields | _mamba(metadata, common)) | {
        "layer_types": [_FULL if one else _LINEAR for one in attends],
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": shared_width or common["intermediate_size"],
    }


def _mamba(metadata: Metadata, common: _Fields) -> _Fields:
    return {
        "mamba_n_heads": metadata.size("ssm.time_step_rank"),
        "mamba_expand": metadata.size("ssm.inner_size") / common["hidden_size"],
        "mamba_n_groups": metadata.size("ssm.group_count"),
        "mamba_d_state": metadata.size("ssm.state_size"),
        "mamba_d_conv": metadata.size("ssm.conv_kernel"),
        "mamba_conv_bias": metadata.has(".ssm_conv1d.bias"),
        "mamba_proj_bias": metadata.has(".ssm_in.bias"),
    }


def _gpt_oss(metadata: Metadata, common: _Fields) -> _Fields:
    fields = _experts(metadata) | _windows(metadata, 2)
    rope = {"truncate": False} | common["rope_parameters"]
    return fields | {"rope_parameters": rope, "intermediate_size": metadata.size("expert_feed_forward_length")}


def _glm4_moe(metadata: Metadata, _: _Fields) -> _Fields:
    return _experts(metadata, gating=2) | {
        "first_k_dense_replace": metadata.get("leading_dense_block_count", int, 0),
        "n_shared_experts": metadata.get("expert_shared_count", int, 0),
        "n_group": metadata.optional("expert_group_count", int) or 1,
        "topk_group": metadata.optional("expert_group_used_count", int) or 1,
        "routed_scaling_factor": metadata.optional("expert_weights_scale", float) or 1.0,
        "norm_topk_prob": metadata.get("expert_weights_norm", bool, False),
        "use_qk_norm": metadata.has(".attn_q_norm.weight"),
    }


def _lfm2(metadata: Metadata, common: _Fields) -> _Fields:
    return {
        "layer_types": [_FULL if heads else "conv" for heads in metadata.by_layer("attention.head_count_kv")],
        "conv_L_cache": metadata.size("shortconv.l_cache"),
        "conv_bias": metadata.has(".shortconv.conv.bias"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(metadata: Metadata, common: _Fields) -> _Fields:
    dense = {"num_dense_layers": metadata.get("leading_dense_block_count", int, 0)}
    return _lfm2(metadata, common) | _experts(metadata, gating=2) | dense


# By `general.architecture`.
ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", _gemma3, shifted_norms=True),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "glm4moe": Architecture("glm4_moe", _glm4_moe),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "granite": Architecture("granitemoehybrid", _granite, paired_rows=True),
    "granitehybrid": Architecture("granitemoehybrid", _granite, paired_rows=True),
    "granitemoe": Architecture("granitemoehybrid", _granite, paired_rows=True),
    "lfm2": Architecture("lfm2", _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe),
    "llama": Architecture("llama", _llama, paired_rows=True),
    "minimax-m2": Architecture("minimax_m2", lambda metadata, _: _experts(metadata, gating=2)),
    "mistral3": Architecture("ministral3", _mistral3, paired_rows=True),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, shifted_norms=True, tiled_heads=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5_moe, shifted_norms=True, tiled_heads=True),
    "qwen3moe": Architecture("qwen3_moe", lambda metadata, _: _experts(metadata)),
    # Its tensors are stored as Qwen3.5's are.
    "qwen3next": Architecture("qwen3_5_moe_text", _qwen3_5_moe, shifted_norms=True),
    "smollm3": Architecture("smollm3", _smollm3, paired_rows=True),
}
