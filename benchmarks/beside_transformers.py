"""Prefill and decode of one checkpoint, in turn with transformers on the same cores. Needs PyTorch.

usage: beside_transformers.py FOLDER
"""

import sys
import time

import torch
import transformers
from harness import prompts, serve

PROMPT_TOKENS, OUTPUT_TOKENS = 512, 32


@torch.inference_mode()
def transformers_rates(model: transformers.PreTrainedModel) -> tuple[float, float]:
    began = time.monotonic()
    output = model(torch.tensor([prompts().fresh(PROMPT_TOKENS)]), use_cache=True, logits_to_keep=1)
    first = time.monotonic()
    for _ in range(OUTPUT_TOKENS):
        output = model(output.logits.argmax(-1), past_key_values=output.past_key_values, use_cache=True)
    return PROMPT_TOKENS / (first - began), OUTPUT_TOKENS / (time.monotonic() - first)


load = transformers.AutoModelForCausalLM.from_pretrained
models = {f"transformers, {dtype}": load(sys.argv[1], dtype=dtype) for dtype in ("float32", "bfloat16")}
with serve(model=sys.argv[1]) as server:
    for _ in range(2):
        first_s, *_, last_s = server.token_times(prompts().fresh(PROMPT_TOKENS), 1 + OUTPUT_TOKENS)
        rates = {"baton": (PROMPT_TOKENS / first_s, OUTPUT_TOKENS / (last_s - first_s))}
        rates |= {name: transformers_rates(model) for name, model in models.items()}
        for name, (prefill, decode) in rates.items():
            print(f"{name}: prefill {prefill:.0f} tokens/s, decode {decode:.1f} tokens/s", flush=True)
