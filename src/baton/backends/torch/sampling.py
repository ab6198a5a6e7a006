"""Picks tokens on the device.

Weights are rounded to integers before anything is summed. Integer sums are exact, so however PyTorch arranges a
reduction for the batch at hand, a row's result is the same.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.backends.executor import Adjustment, Pick
from baton.backends.torch.tensors import upload

# The best token's weight. A sum over 2**19 tokens is still exact as a double.
_ONE = 2.0**34


def pick_tokens(logits: Tensor, vocab_size: int, picks: Sequence[Pick], top_count: int) -> Tensor:
    """A row for each pick: its token, its logprob, the `top_count` likeliest tokens, and their logprobs."""
    settings = [(p.known_token, p.temperature, p.top_k or vocab_size, p.top_p, p.uniform, p.min_p) for p in picks]
    known, temperature, top_k, top_p, uniform, min_p = upload(np.array(settings, np.float64), logits.device).split(1, 1)
    own = logits[:, :vocab_size]
    changes = [(row, pick.adjustment) for row, pick in enumerate(picks) if pick.adjustment]
    steered = _adjusted(logits, changes)[:, :vocab_size] if changes else own
    best, tokens = steered.max(1, keepdim=True)
    if any(pick.temperature for pick in picks):
        weights = _weights((steered - best) / temperature.float().clamp(min=1e-6))
        weights *= weights >= min_p * _ONE
        drawn = _draw(weights, uniform)
        if any(pick.temperature and (pick.top_k or pick.top_p < 1) for pick in picks):
            order, rank = _ranking(steered), torch.arange(vocab_size, device=logits.device)
            ranked = weights.gather(1, order) * (rank < top_k)
            running = ranked.cumsum(1)
            ranked *= (running - ranked < top_p * running[:, -1:]) | (rank == 0)
            drawn = torch.where((top_k < vocab_size) | (top_p < 1), order.gather(1, _draw(ranked, uniform)), drawn)
        tokens = torch.where(temperature > 0, drawn, tokens)
    tokens = torch.where(known >= 0, known.long(), tokens)
    listed = torch.cat([tokens, _ranking(own)[:, :top_count]], 1) if top_count else tokens
    logprobs = logits.gather(1, listed)
    if any(pick.top_logprobs >= 0 for pick in picks):
        # Padding ids are never picked, but they count towards logprobs, which are the model's own.
        top = logits.amax(1, keepdim=True)
        logprobs = logprobs - top - (_weights(logits - top).sum(1, keepdim=True).double() / _ONE).log().float()
    tokens = torch.where(logits.isfinite().all(1, keepdim=True) & best.isfinite(), tokens, -1)
    return torch.cat([part.double() for part in (tokens, logprobs[:, :1], listed[:, 1:], logprobs[:, 1:])], 1)


def _weights(exponents: Tensor) -> Tensor:
    return (exponents.exp() * _ONE).round().long()


def _ranking(logits: Tensor) -> Tensor:
    """Ties go to the lower id."""
    return logits.argsort(dim=1, descending=True, stable=True)


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    running = weights.cumsum(1)
    target = torch.minimum((uniform * running[:, -1:]).long(), running[:, -1:] - 1)
    return torch.searchsorted(running, target, right=True).clamp(max=weights.shape[1] - 1)


def _adjusted(logits: Tensor, changes: list[tuple[int, Adjustment]]) -> Tensor:
    (rows, width), device = logits.shape, logits.device

    def tally(tokens: list[np.typing.NDArray[np.int32]], amounts: Tensor | None = None) -> Tensor:
        places = upload(
            np.concatenate(
                [some.astype(np.int64) + row * width for (row, _), some in zip(changes, tokens, strict=True)]
            ),
            device,
        )
        amounts = torch.ones(len(places), device=device) if amounts is None else amounts
        return torch.zeros(rows * width, device=device).index_add_(0, places, amounts).view(rows, width)

    penalties, allowed = np.zeros((rows, 3), np.float32), np.full((rows, -(-width // 32)), -1, np.int32)
    for row, change in changes:
        penalties[row] = change.repetition_penalty, change.presence_penalty, change.frequency_penalty
        allowed[row, : len(change.allowed)] = change.allowed[: allowed.shape[1]]
    repetition, presence, frequency = upload(penalties, device).split(1, 1)
    seen = tally([change.history for _, change in changes]) > 0
    counts = tally([change.history[change.output_from :] for _, change in changes])
    adjusted = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    adjusted -= (presence + frequency * counts) * (counts > 0)
    biases = upload(np.concatenate([change.biases for _, change in changes]), device)
    adjusted += tally([change.biased_tokens for _, change in changes], biases)
    bits = upload(allowed, device)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
    return adjusted.masked_fill_(bits.flatten(1)[:, :width] == 0, -torch.inf)
