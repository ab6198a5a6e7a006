"""Attention in fp64, with a scale of 0.3, over keys and values that are stored as `stored`."""

import numpy as np


def attended(q, k, v, window=0, sinks=None, growth=None, stored=np.float16):
    """Each is [token][head][dim]."""
    k, v = (part.astype(stored).astype(float).repeat(q.shape[1] // part.shape[1], 1) for part in (k, v))
    position = np.arange(len(q))[:, None]
    scale = 0.3 * (1 + growth.rate * np.log1p(position // growth.period_tokens) if growth else 1)
    age, scores = position - position.T, q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    scores = np.where((age >= 0) & (age < (window or len(q))), scores, -np.inf)
    sinks = np.full((len(scores), 1, 1), -np.inf) if sinks is None else sinks[:, None, None]
    tops = np.maximum(scores.max(-1, keepdims=True), sinks)
    weights = np.exp(scores - tops)
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - tops)
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


def heads_of(x, widths, dim):
    return [part.reshape(len(x), -1, dim) for part in np.split(x, np.cumsum(widths)[:-1], axis=1)]


def latent_attended(x, widths, growth=None, stored=np.float16):
    q, q_rope, latent, k_rope = np.split(x, np.cumsum(widths)[:-1], axis=1)
    queries = np.concatenate([part.reshape(len(x), widths[0] // widths[2], -1) for part in (q, q_rope)], -1)
    return attended(queries, np.hstack([latent, k_rope])[:, None], latent[:, None], growth=growth, stored=stored)
