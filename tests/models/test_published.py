"""Published models from their configs alone: their advertised size, the state that they keep, and their context.

Each entry has the fields of a config.json that shape the model, in its own spelling.
"""

import math
from typing import NamedTuple

import pytest

from support.checkpoints import outline
from support.quantized import awq, compressed, fp8, gptq

FULL, SLIDING = "full_attention", "sliding_attention"


class Published(NamedTuple):
    # Of the text model, without other towers or prediction heads.
    billions: float
    context: int
    # Values kept, over all layers: for each token, or with "state" for each sequence.
    kept: dict[str, int]
    config: dict


def sized(model_type, vocabulary, width, layers, heads, context, **fields):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=False))
    return {"model_type": model_type, "max_position_embeddings": context, **sizes, **fields}


def wrapped(model_type, text, tied):
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": tied}


def sparse(count_field, count, top_k, width, width_field="moe_intermediate_size"):
    return {count_field: count, "num_experts_per_tok": top_k, width_field: width}


def latent(q_rank, rank, plain_dim, value_dim):
    sizes = {"q_lora_rank": q_rank, "kv_lora_rank": rank, "qk_nope_head_dim": plain_dim, "v_head_dim": value_dim}
    return sizes | {"qk_rope_head_dim": 64, "n_shared_experts": 1, "norm_topk_prob": True}


def yarn(factor, original, **fields):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": original, **fields}


TIED = {"tie_word_embeddings": True}
MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
GROWING = MSCALE | {"llama_4_scaling_beta": 0.1}
DEEPSEEK = latent(1536, 512, 128, 128) | {
    "intermediate_size": 18_432,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
QWEN3_5 = {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": [], "rope_parameters": MROPE}
GEMMA4 = {"global_head_dim": 512, "final_logit_softcapping": 30.0}
GEMMA4_LARGE = GEMMA4 | {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
NEMOTRON = {"mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "mlp_hidden_act": "relu2", "sliding_window": None}

# fmt: off
MODELS = {
    "granite-3.3-2b": Published(2.53, 131_072, {"full": 40 * 2 * 8 * 64},
        sized("granite", 49_159, 2048, 40, (32, 8), 131_072, intermediate_size=8192, **TIED)),
    "granite-3.1-1b-a400m": Published(1.33, 131_072, {"full": 24 * 2 * 8 * 64},
        sized("granitemoe", 49_155, 1024, 24, (16, 8), 131_072, **TIED,
              **sparse("num_local_experts", 32, 8, 512, "intermediate_size"))),
    "granite-4.0-h-tiny": Published(7, 131_072, {"full": 4 * 2 * 4 * 128, "state": 36 * (3072 * 128 + 3 * 3328)},
        sized("granitemoehybrid", 100_352, 1536, 40, (12, 4), 131_072, mamba_n_heads=48, mamba_d_state=128, **TIED,
              layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, shared_intermediate_size=1024,
              position_embedding_type="nope", **sparse("num_local_experts", 64, 6, 512, "intermediate_size"))),
    "Mixtral-8x7B": Published(46.7, 32_768, {"full": 32 * 2 * 8 * 128},
        sized("mixtral", 32_000, 4096, 32, (32, 8), 32_768, sliding_window=None,
              **sparse("num_local_experts", 8, 2, 14_336, "intermediate_size"))),
    "Qwen3-30B-A3B": Published(30.5, 40_960, {"full": 48 * 2 * 4 * 128},
        sized("qwen3_moe", 151_936, 2048, 48, (32, 4, 128), 40_960, sliding_window=None, use_sliding_window=False,
              norm_topk_prob=True, **sparse("num_experts", 128, 8, 768))),
    "GLM-4.5-Air": Published(106, 131_072, {"full": 46 * 2 * 8 * 128},
        sized("glm4_moe", 151_552, 4096, 46, (96, 8, 128), 131_072, intermediate_size=10_944, attention_bias=True,
              partial_rotary_factor=0.5, first_k_dense_replace=1, num_nextn_predict_layers=1,
              **sparse("n_routed_experts", 128, 8, 1408))),
    "MiniMax-M2.5": Published(229, 196_608, {"full": 62 * 2 * 8 * 128},
        sized("minimax_m2", 200_064, 3072, 62, (48, 8, 128), 196_608, rotary_dim=64, qk_norm_type="per_layer",
              use_qk_norm=True, use_routing_bias=True, shared_intermediate_size=0, scoring_func="sigmoid",
              **sparse("num_local_experts", 256, 8, 1536, "intermediate_size"))),
    "Qwen3.5-27B": Published(27, 262_144, {"full": 16 * 2 * 4 * 256, "state": 48 * (48 * 128 * 128 + 3 * 10_240)},
        wrapped("qwen3_5", sized("qwen3_5_text", 248_320, 5120, 64, (24, 4, 256), 262_144, intermediate_size=17_408,
                                 linear_num_value_heads=48, **QWEN3_5), tied=False)),
    "Qwen3.5-35B-A3B": Published(35, 262_144, {"full": 10 * 2 * 2 * 256, "state": 30 * (32 * 128 * 128 + 3 * 8192)},
        wrapped("qwen3_5_moe", sized("qwen3_5_moe_text", 248_320, 2048, 40, (16, 2, 256), 262_144, **QWEN3_5,
                shared_expert_intermediate_size=512, **sparse("num_experts", 256, 8, 512)), tied=False)),
    "Qwen3-Coder-Next": Published(80, 262_144, {"full": 12 * 2 * 2 * 256, "state": 36 * (32 * 128 * 128 + 3 * 8192)},
        sized("qwen3_next", 151_936, 2048, 48, (16, 2, 256), 262_144, partial_rotary_factor=0.25, rope_theta=5e6,
              use_sliding_window=False, shared_expert_intermediate_size=512, **sparse("num_experts", 512, 10, 512))),
    # Advertised as 5.1 with its towers for images and sound.
    "gemma-4-E2B": Published(4.6, 131_072, {"window": 12 * 2 * 256, "full": 3 * 2 * 512},
        wrapped("gemma4", sized("gemma4_text", 262_144, 1536, 35, (8, 1, 256), 131_072, intermediate_size=6144,
                layer_types=([SLIDING] * 4 + [FULL]) * 7, num_kv_shared_layers=20, use_double_wide_mlp=True,
                hidden_size_per_layer_input=256, **GEMMA4), tied=True)),
    "gemma-4-12B": Published(12, 262_144, {"window": 40 * 2 * 8 * 256, "full": 8 * 2 * 512},
        wrapped("gemma4_unified", sized("gemma4_unified_text", 262_144, 3840, 48, (16, 8, 256), 262_144,
                intermediate_size=15_360, num_global_key_value_heads=1, num_experts=None, **GEMMA4_LARGE), tied=True)),
    "gemma-4-26B-A4B": Published(25.2, 262_144, {"window": 25 * 2 * 8 * 256, "full": 5 * 2 * 2 * 512},
        wrapped("gemma4", sized("gemma4_text", 262_144, 2816, 30, (16, 8, 256), 262_144, intermediate_size=2112,
                num_global_key_value_heads=2, enable_moe_block=True, num_experts=128, top_k_experts=8,
                moe_intermediate_size=704, **GEMMA4_LARGE), tied=True)),
    "gpt-oss-20b": Published(21, 131_072, {"window": 12 * 2 * 8 * 64, "full": 12 * 2 * 8 * 64},
        sized("gpt_oss", 201_088, 2880, 24, (64, 8, 64), 131_072, rope_scaling=yarn(32.0, 4096, truncate=False),
              swiglu_limit=7.0, **sparse("num_local_experts", 32, 4, 2880, "intermediate_size"))),
    "DeepSeek-V3": Published(671, 163_840, {"full": 61 * (512 + 64)},
        sized("deepseek_v3", 129_280, 7168, 61, (128, 128), 163_840, first_k_dense_replace=3, n_group=8, topk_group=4,
              rope_scaling=yarn(40, 4096, **MSCALE), **DEEPSEEK, **sparse("n_routed_experts", 256, 8, 2048))),
    "Kimi-K2": Published(1030, 131_072, {"full": 61 * (512 + 64)},
        sized("kimi_k2", 163_840, 7168, 61, (64, 64), 131_072, first_k_dense_replace=1, n_group=1, topk_group=1,
              rope_scaling=yarn(32.0, 4096, beta_fast=1.0, beta_slow=1.0, **MSCALE), rope_theta=50_000.0, **DEEPSEEK,
              **sparse("n_routed_experts", 384, 8, 2048))),
    "GLM-4.7-Flash": Published(30, 202_752, {"full": 47 * (512 + 64)},
        sized("glm4_moe_lite", 154_880, 2048, 47, (20, 20), 202_752, intermediate_size=10_240, topk_method="noaux_tc",
              first_k_dense_replace=1, **latent(768, 512, 192, 256), **sparse("n_routed_experts", 64, 4, 1536))),
    "Mistral-Small-4": Published(119, 1_048_576, {"full": 36 * (256 + 64)},
        wrapped("mistral3", sized("mistral4", 131_072, 4096, 36, (32, 32, 128), 1_048_576, first_k_dense_replace=0,
                rope_parameters=yarn(128.0, 8192, **GROWING), **latent(1024, 256, 64, 128),
                **sparse("n_routed_experts", 128, 4, 2048)), tied=False)),
    "Nemotron-H-56B": Published(56, 8192, {"full": 10 * 2 * 8 * 128, "state": 54 * (16_384 * 256 + 3 * 20_480)},
        sized("nemotron_h", 131_072, 8192, 118, (64, 8), 8192, intermediate_size=32_768, mamba_num_heads=256,
              hybrid_override_pattern="M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, ssm_state_size=256, **NEMOTRON)),
    "Nemotron-3-Nano": Published(31.6, 262_144, {"full": 6 * 2 * 2 * 128, "state": 23 * (4096 * 128 + 3 * 6144)},
        sized("nemotron_h", 131_072, 2688, 52, (32, 2, 128), 262_144, mamba_num_heads=64, **NEMOTRON,
              hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, moe_shared_expert_intermediate_size=3712,
              **sparse("n_routed_experts", 128, 6, 1856))),
    "Nemotron-3-Super": Published(120, 262_144, {"full": 8 * 2 * 2 * 128, "state": 40 * (8192 * 128 + 3 * 10_240)},
        sized("nemotron_h", 131_072, 4096, 88, (32, 2, 128), 262_144, mamba_num_heads=128, moe_latent_size=1024,
              hybrid_override_pattern="MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4, **NEMOTRON,
              moe_shared_expert_intermediate_size=5376, **sparse("n_routed_experts", 512, 22, 2688))),
    "LFM2-350M": Published(0.354, 128_000, {"full": 6 * 2 * 8 * 64, "state": 10 * 2 * 1024},
        sized("lfm2", 65_536, 1024, 16, (16, 8), 128_000, block_ff_dim=6656, block_auto_adjust_ff_dim=True,
              block_use_swiglu=True, full_attn_idxs=[2, 5, 8, 10, 12, 14])),
    "LFM2-8B-A1B": Published(8.3, 128_000, {"full": 6 * 2 * 8 * 64, "state": 18 * 2 * 2048},
        sized("lfm2_moe", 65_536, 2048, 24, (32, 8), 128_000, intermediate_size=7168, num_dense_layers=2,
              layer_types=[FULL if layer in (2, 6, 10, 14, 18, 21) else "conv" for layer in range(24)],
              **sparse("num_experts", 32, 4, 1792))),
    "Ministral-3-3B": Published(3.4, 262_144, {"full": 26 * 2 * 8 * 128},
        wrapped("mistral3", sized("ministral3", 131_072, 3072, 26, (32, 8, 128), 262_144, intermediate_size=9216,
                rope_parameters=yarn(16.0, 16_384, rope_theta=1e6, **GROWING), sliding_window=None), tied=True)),
    "Phi-3-mini-4k": Published(3.8, 4096, {"window": 32 * 2 * 32 * 96},
        sized("phi3", 32_064, 3072, 32, (32, 32), 4096, intermediate_size=8192, sliding_window=2047)),
    # Only the number of LongRoPE's factors is as published.
    "Phi-4-mini": Published(3.8, 4096, {"full": 32 * 2 * 8 * 128},
        sized("phi3", 200_064, 3072, 32, (24, 8), 131_072, intermediate_size=8192, sliding_window=262_144, **TIED,
              rope_scaling={"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
              partial_rotary_factor=0.75, original_max_position_embeddings=4096, lm_head_bias=False)),
    "SmolLM3-3B": Published(3.075, 65_536, {"full": 36 * 2 * 4 * 128},
        sized("smollm3", 128_256, 2048, 36, (16, 4), 65_536, intermediate_size=11_008, sliding_window=None,
              no_rope_layers=[1, 1, 1, 0] * 9, **TIED)),
}
# fmt: on


@pytest.mark.parametrize("name", MODELS)
def test_size_state_and_context(name):
    published = MODELS[name]
    graph, context, _ = outline(published.config)
    assert sum(math.prod(one.shape) for one in graph.weights) == pytest.approx(published.billions * 1e9, rel=0.011)
    assert graph.state_bytes == {kind: count * (4 if kind == "state" else 2) for kind, count in published.kept.items()}
    assert context == published.context


KIMI_IGNORED = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
MIXTRAL_PARTS = [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["experts.0.w1", "experts.0.w3"], ["experts.0.w2"]]
QWEN_DYNAMIC = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}


@pytest.mark.parametrize(
    ("name", "quantization", "file_gb"),
    [
        ("gpt-oss-20b", {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, 13.76),
        ("Kimi-K2", compressed().config | {"ignore": KIMI_IGNORED}, 594),
        ("Kimi-K2", fp8().config | {"fmt": "e4m3"}, 1029),
        ("Mixtral-8x7B", awq(128).config | {"modules_to_not_convert": ["gate"]}, 24.65),
        ("Mixtral-8x7B", gptq(group=128).config | {"modules_in_block_to_quantize": MIXTRAL_PARTS}, 23.8),
        ("Qwen3-30B-A3B", gptq(group=128).config, 16.9),
        # Its file has 2.6 GB more, in a tower and a prediction head.
        ("Qwen3.5-35B-A3B", gptq(group=128).config | {"dynamic": QWEN_DYNAMIC}, 21.8),
    ],
)
def test_quantized_size(name, quantization, file_gb):
    graph, _, _ = outline(MODELS[name].config | {"quantization_config": quantization})
    assert sum(one.size_bytes for one in graph.weights) == pytest.approx(file_gb * 1e9, rel=0.06)
