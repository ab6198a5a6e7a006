"""Writes random bf16 weights in the shape of a real model, with a made-up tokenizer of its size. Needs PyTorch."""

import argparse
import itertools
import json
import string
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers

SHAPES = {
    "llama-1b": partial(
        transformers.LlamaConfig,
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "llama-8b": partial(
        transformers.LlamaConfig,
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
    ),
    "llama-70b": partial(
        transformers.LlamaConfig,
        vocab_size=128_256,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
    ),
    "gemma-4b": partial(
        transformers.Gemma3TextConfig,
        hidden_size=2560,
        intermediate_size=10_240,
        num_hidden_layers=34,
        num_attention_heads=8,
        num_key_value_heads=4,
        sliding_window=1024,
    ),
    "granite-350m": partial(
        transformers.GraniteMoeHybridConfig,
        vocab_size=100_352,
        hidden_size=768,
        shared_intermediate_size=2048,
        num_hidden_layers=32,
        layer_types=["full_attention" if layer % 8 == 5 else "linear_attention" for layer in range(32)],
        num_attention_heads=12,
        num_key_value_heads=4,
        num_local_experts=0,
        mamba_n_heads=48,
        mamba_d_state=128,
        attention_multiplier=1 / 64,
        max_position_embeddings=32_768,
        tie_word_embeddings=True,
    ),
    "qwen3-30b-a3b": partial(
        transformers.Qwen3MoeConfig,
        num_hidden_layers=48,
        head_dim=128,
        norm_topk_prob=True,
    ),
    "qwen3.5-0.8b": partial(
        transformers.Qwen3_5TextConfig,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        max_position_embeddings=262_144,
        tie_word_embeddings=True,
    ),
    "qwen3.5-35b-a3b": partial(transformers.Qwen3_5MoeTextConfig, max_position_embeddings=262_144),
    "gemma4-e2b": partial(
        transformers.Gemma4TextConfig,
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=35,
        layer_types=["full_attention" if layer % 5 == 4 else "sliding_attention" for layer in range(35)],
        num_key_value_heads=1,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "gpt-oss-20b": partial(transformers.GptOssConfig, num_hidden_layers=24, num_local_experts=32),
    "deepseek-v3": partial(transformers.DeepseekV3Config, max_position_embeddings=163_840),
    "glm-4.7-flash": partial(transformers.Glm4MoeLiteConfig),
    "toy": partial(
        transformers.LlamaConfig,
        vocab_size=2000,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=128,
        initializer_range=0.1,
    ),
    "toy-experts": partial(
        transformers.Qwen3_5MoeTextConfig,
        vocab_size=2000,
        hidden_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        num_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
        initializer_range=0.1,
    ),
}
# Where a layer of each of `layer_types` is not one of every kind.
_THINNING = {
    "gemma4-e2b": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "deepseek-v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "glm-4.7-flash": {"num_hidden_layers": 2},
}
# Matrices go round and round so many random values. It is a prime, so no two rows of a matrix are the same.
_DRAWN_VALUES = 16_777_213


def thinned(shape: str) -> transformers.PreTrainedConfig:
    """With only one layer of each kind."""
    kinds = list(dict.fromkeys(getattr(SHAPES[shape](), "layer_types", None) or []))
    changes = ({"layer_types": kinds} if kinds else {}) | _THINNING.get(shape, {})
    return SHAPES[shape](**{"num_hidden_layers": len(changes.get("layer_types", [None]))} | changes)


def write_checkpoint(shape: str, folder: str, *, thin: bool = False) -> None:
    config = thinned(shape) if thin else SHAPES[shape]()
    tensors = _tensors(config)
    config.save_pretrained(folder)
    _write_weights(Path(folder) / "model.safetensors", tensors, config.initializer_range)
    _write_tokenizer(folder, config.vocab_size)


def _tensors(config: transformers.PreTrainedConfig) -> dict[str, torch.Tensor]:
    """Vectors as transformers starts them. The rest are only shapes."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    vectors = {name: torch.zeros_like(one, device="cpu") for name, one in model.state_dict().items() if one.dim() == 1}
    model.load_state_dict(vectors, strict=False, assign=True)
    model.initialize_weights()
    config.architectures = [type(model).__name__]
    return {name: one for name, one in model.state_dict().items() if name not in model.all_tied_weights_keys}


def _write_weights(path: Path, tensors: dict[str, torch.Tensor], deviation: float) -> None:
    """A piece at a time, which the safetensors library cannot do: one table may be 5 GB."""
    borders = itertools.pairwise(itertools.accumulate((2 * one.numel() for one in tensors.values()), initial=0))
    entries = ({"dtype": "BF16", "shape": one.shape, "data_offsets": next(borders)} for one in tensors.values())
    header = json.dumps(dict(zip(tensors, entries, strict=True))).encode()
    header += b" " * (-len(header) % 8)
    drawn, start = (torch.randn(_DRAWN_VALUES) * deviation).bfloat16(), 0
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            left = tensor.numel()
            while left:
                piece = drawn[start : start + left] if tensor.is_meta else tensor.bfloat16()
                file.write(piece.view(torch.int16).numpy())
                left, start = left - len(piece), (start + len(piece)) % _DRAWN_VALUES


def _write_tokenizer(folder: str, vocab_size: int) -> None:
    words = ("".join(one) for length in (2, 3, 4) for one in itertools.product(string.ascii_letters, repeat=length))
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *itertools.islice(words, vocab_size - 256)]
    merges = [(piece[:-1], piece[-1]) for piece in pieces[256:]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    write_checkpoint(**vars(parser.parse_args()))
