"""Writes random bf16 weights in the shape of a real model, with SmolLM2's tokenizer. Needs PyTorch.

usage: random_checkpoint.py {llama-1b,granite-350m} FOLDER
"""

import sys

import torch
import transformers
from harness import MODEL

SHAPES = {
    "llama-1b": transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "granite-350m": transformers.GraniteMoeHybridConfig(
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
}

shape, folder = sys.argv[1:]
transformers.AutoModelForCausalLM.from_config(SHAPES[shape], dtype=torch.bfloat16).save_pretrained(folder)
transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
