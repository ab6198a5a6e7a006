"""Says how each token of a span is to be picked. That follows from the request and the tokens before it alone."""

from array import array

import numpy as np
import xxhash

from baton.backends.executor import Adjustment, Pick
from baton.core.request import Sampling, Shaping
from baton.core.step import Span

# Below this, dividing by the temperature overflows, and only the best token has any weight anyway.
_GREEDY_TEMPERATURE = 1e-5
# Finite, so that a banned token is still picked when a grammar allows no other.
_BAN = -1e30


def picks_for(span: Span) -> list[Pick]:
    """One for each reported position, up to a draft that cannot be checked. Raises GenerationError at a dead end."""
    positions, shaping = span.reported_positions, span.sampling.shaping
    if shaping is None or not positions or span.known_token(positions[-1]) is not None:
        return [_pick(span, position, None) for position in positions]
    drafts = span.tokens[span.length - span.drafts : span.length]
    masks = span.constraint.masks(span.history, drafts) if span.constraint else [None] * (1 + span.drafts)
    history = np.frombuffer(array("i", span.history + drafts if shaping.has_penalties else []), np.int32)
    last = len(span.history) + len(masks) - 1
    adjustments = {
        position: _adjustment(shaping, position, history[:position], mask)
        for position, mask in enumerate(masks, len(span.history))
    }
    return [_pick(span, position, adjustments.get(position)) for position in positions if position <= last]


def _adjustment(
    shaping: Shaping, position: int, history: np.typing.NDArray[np.int32], mask: bytes | None
) -> Adjustment | None:
    if mask is None and not (shaping.has_penalties or shaping.biases or position < shaping.ban_until):
        return None
    biased, biases = np.frombuffer(shaping.biased_tokens, np.int32), np.frombuffer(shaping.biases, np.float32)
    if position < shaping.ban_until:
        biased = np.concatenate([biased, shaping.banned_tokens], dtype=np.int32)
        biases = np.concatenate([biases, np.full(len(shaping.banned_tokens), _BAN)], dtype=np.float32)
    repetition, presence, frequency = shaping.repetition_penalty, shaping.presence_penalty, shaping.frequency_penalty
    output_from, allowed = min(shaping.prompt_length, len(history)), np.frombuffer(mask or b"", np.int32)
    return Adjustment(history, output_from, repetition, presence, frequency, biased, biases, allowed)


def _pick(span: Span, position: int, adjustment: Adjustment | None) -> Pick:
    sampling, known = span.sampling, span.known_token(position)
    known_token = -1 if known is None else known
    top_logprobs = -1 if sampling.top_logprobs is None else sampling.top_logprobs
    if sampling.temperature < _GREEDY_TEMPERATURE:
        return Pick(known_token, 0.0, 0, 1.0, 0.0, top_logprobs, 0.0, adjustment)
    temperature, top_k, top_p, min_p = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
    return Pick(known_token, temperature, top_k, top_p, _uniform(sampling, position), top_logprobs, min_p, adjustment)


def _uniform(sampling: Sampling, position: int) -> float:
    bits = xxhash.xxh3_64_intdigest(b"%d %d %d" % (sampling.seed, sampling.choice, position))
    return (bits >> 11) / (1 << 53)
