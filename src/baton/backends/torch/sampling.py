"""Picks tokens on the device. What both kinds of ops share: the settings, the adjustments and the likeliest tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton.backends.executor import Adjustment, Pick, Picked
from baton.backends.torch.tensors import upload

# From the logits, the adjusted logits, a row of settings for each pick and the size of the vocabulary. For each row it
# gives the token or -1, its logprob, the top logit, and the logarithm of the sum of the weights below that.
Draw = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def pick_tokens(draw: Draw, logits: Tensor, vocab_size: int, picks: Sequence[Pick], top_count: int) -> Tensor:
    """A row for each pick: its token, its logprob, its rank, the `top_count` likeliest tokens, and their logprobs."""
    settings = [
        (p.known_token, p.temperature, p.top_k or vocab_size, p.top_p, p.uniform, p.min_p, p.top_logprobs)
        for p in picks
    ]
    changes = [(row, pick.adjustment) for row, pick in enumerate(picks) if pick.adjustment]
    steered = _adjusted(logits, changes) if changes else logits
    drawn = draw(logits, steered, upload(np.array(settings, np.float64), logits.device), vocab_size)
    is_scored = any(pick.top_logprobs >= 0 for pick in picks)
    own = torch.cat([drawn[:, :2], _rank(logits[:, :vocab_size], drawn[:, :1]) if is_scored else drawn[:, :1]], 1)
    if not top_count:
        return own
    listed = _likeliest(logits[:, :vocab_size], top_count)
    return torch.cat([own, listed.float(), logits.gather(1, listed) - drawn[:, 2:3] - drawn[:, 3:]], 1)


def as_picked(rows: list[list[float]], picks: Sequence[Pick], top_count: int) -> list[Picked]:
    """From the rows that `pick_tokens` gives."""
    picked = []
    for (token, logprob, rank, *top), pick in zip(rows, picks, strict=True):
        likeliest = list(zip(map(int, top[:top_count]), top[top_count:], strict=True))
        picked.append(
            Picked(int(token), logprob, likeliest[: max(0, pick.top_logprobs)], int(rank) * (pick.top_logprobs >= 0))
        )
    return picked


def _rank(logits: Tensor, tokens: Tensor) -> Tensor:
    own = logits.gather(1, tokens.long().clamp(0, logits.shape[1] - 1))
    is_lower_id = torch.arange(logits.shape[1], device=logits.device) < tokens
    return 1 + torch.where(is_lower_id, logits >= own, logits > own).sum(1, keepdim=True).float()


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """By keys that sort as the logits do and are all different, so that ties go to the lower id."""
    bits = (logits + 0.0).view(torch.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32
    return (keys - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def _adjusted(logits: Tensor, changes: list[tuple[int, Adjustment]]) -> Tensor:
    (rows, width), device = logits.shape, logits.device

    def tally(tokens: list[np.typing.NDArray[np.int32]], amounts: Tensor | None = None) -> Tensor:
        flat = [some.astype(np.int64) + row * width for (row, _), some in zip(changes, tokens, strict=True)]
        places = upload(np.concatenate(flat), device)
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
