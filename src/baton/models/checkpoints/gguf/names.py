"""What GGUF calls the tensors that families ask for."""

import re
from typing import NamedTuple

_OUTSIDE_LAYERS = {
    "lm_head": "output",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.embedding_norm": "token_embd_norm output_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
# Where there are several, the first that a file has is meant. A module's `.weight` and `.bias` keep those endings.
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "ffn_norm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_{norm}": f"attn_{part}_norm" for part in "qk" for norm in ("norm", "layernorm")},
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    **{f"feed_forward.w{number}": f"ffn_{part}" for number, part in enumerate(("gate", "down", "up"), 1)},
    # Experts.
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    **{f"mlp.{name}": "exp_probs_b.bias" for name in ("e_score_correction_bias", "gate.e_score_correction_bias")},
    "mlp.expert_bias": "exp_probs_b.bias",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.gate_proj": "ffn_gate_shexp ffn_gate",
    "shared_mlp.up_proj": "ffn_up_shexp ffn_up",
    "shared_mlp.output_linear": "ffn_down_shexp ffn_down",
    # Gemma 4.
    **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    # Recurrent blocks.
    **{f"{block}.{part}": f"ssm_{part}" for block in ("mamba", "linear_attn") for part in ("conv1d", "norm")},
    **{f"{block}.A_log": "ssm_a" for block in ("mamba", "linear_attn")},
    **{f"{block}.dt_bias": "ssm_dt.bias" for block in ("mamba", "linear_attn")},
    **{f"{block}.out_proj": "ssm_out" for block in ("mamba", "linear_attn")},
    "mamba.in_proj": "ssm_in",
    "mamba.D": "ssm_d",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
}
# Tensors that may hold several others, one after the other. All but the first are equally long.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    # This one does so for each key head.
    "ssm_ba": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(?:(?<=experts)\.(\d+)(\..*?))?(\.weight|\.bias)?")


class Name(NamedTuple):
    """That in a file is the prefix, one of the stems, and the suffix."""

    prefix: str
    stems: list[str]
    suffix: str
    # All of a layer's experts are in one tensor.
    expert: int | None


def translate(name: str) -> Name:
    match = _NAME.fullmatch(name)
    assert match, "the pattern takes any line"
    layer, module, expert, part, suffix = match.groups("")
    stems = (_IN_A_LAYER if layer else _OUTSIDE_LAYERS).get(module + part, "").split()
    return Name(layer and f"blk.{layer}.", stems, suffix, int(expert) if expert else None)
