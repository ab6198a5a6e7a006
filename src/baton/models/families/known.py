"""Which family a config names."""

from collections.abc import Callable

from baton.backends.graph import Rows
from baton.models.blocks.base import ModelBlocks
from baton.models.checkpoints.methods import quantization_of
from baton.models.config import Config
from baton.models.families import (
    deepseek,
    gemma3,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba2,
    minimax,
    mistral,
    mistral4,
    nemotron,
    phi,
    qwen,
    qwen3_5,
    smollm3,
)

# Records a model's ops and returns its logits.
Family = Callable[[ModelBlocks], Rows]

# By the `model_type` of config.json.
FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "glm4_moe": glm.glm4_moe,
    "glm4_moe_lite": glm.glm4_moe_lite,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "kimi_k2": deepseek.deepseek_v3,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "mamba2": mamba2.mamba2,
    "minimax_m2": minimax.minimax_m2,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mistral4": mistral4.mistral4,
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron.nemotron_h,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "smollm3": smollm3.smollm3,
}
# Checkpoints that also have towers for images or sound, and the text model inside if `text_config` names none.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def family_of(config: Config) -> Family:
    """Also refuses checkpoints that no family can serve."""
    text = _text_config(config)
    model_type = text.get("model_type", str)
    family = FAMILIES.get(WRAPPERS.get(model_type, model_type))
    if family is None:
        known = ", ".join(sorted(FAMILIES | WRAPPERS))
        raise text.error(f"model type {model_type!r} is not supported; supported are {known}")
    quantization_of(config)
    for architecture in config.get("architectures", list[str], []):
        if architecture.endswith(("Classification", "QuestionAnswering")):
            raise config.error(f"{architecture} does not generate text; Baton serves causal language models")

    def text_model(blocks: ModelBlocks) -> Rows:
        blocks.configure(text)
        return family(blocks)

    return text_model


def _text_config(config: Config) -> Config:
    inside = WRAPPERS.get(config.get("model_type", str))
    if inside is None:
        return config
    text = config.section("text_config").with_defaults(model_type=inside)
    # The head belongs to the wrapper.
    tied = config.optional("tie_word_embeddings", bool)
    return text if tied is None else text.replacing(tie_word_embeddings=tied)
