"""Teaches SmolLM2-135M to use digits, by policy gradient. usage: policy_gradient.py [STEPS]

Baton samples the rollouts, PyTorch takes a step, and Baton gets the new weights. It needs `pip install torch`.
"""

import sys
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import baton

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The price is", "The answer is", "It happened in", "We will need about"]
PARAMS = baton.SamplingParams(n=8, max_tokens=6, temperature=1, logprobs=0, ignore_eos=True)


def reward(text):
    return sum(map(str.isdigit, text)) / max(1, len(text))


def logprobs_of(policy, prompt, replies):
    tokens = torch.tensor([prompt + reply for reply in replies])
    logits = policy(tokens[:, :-1], logits_to_keep=PARAMS.max_tokens).logits
    return logits.log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])[..., 0]


logging.disable_progress_bar()
policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=4e-5, fused=True)

# In fp32, because bf16 would round most of such small steps away.
with baton.LLM(MODEL, dtype="float32", seed=0) as llm, tempfile.TemporaryDirectory() as folder:
    for step in range(1, 1 + int((sys.argv[1:] or [8])[0])):
        rewards, gaps = [], []
        for group in llm.generate(PROMPTS, PARAMS, use_tqdm=False):
            rewards.append(earned := torch.tensor([reward(choice.text) for choice in group.outputs]))
            logprobs = logprobs_of(policy, group.prompt_token_ids, [one.token_ids for one in group.outputs]).sum(1)
            gaps.append(logprobs.detach() - torch.tensor([choice.cumulative_logprob for choice in group.outputs]))
            # Each reply is judged against the others to its prompt.
            advantages = (earned - earned.mean()) / (earned.std() + 1e-6)
            (-advantages * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        policy.save_pretrained(folder)
        began = time.monotonic()
        llm.update_weights_from_disk(folder)
        print(
            f"step {step}: reward {torch.cat(rewards).mean():.2f}; Baton and PyTorch differ by at most "
            f"{torch.cat(gaps).abs().max():.4f} nats a reply; the update took {time.monotonic() - began:.1f} s"
        )
