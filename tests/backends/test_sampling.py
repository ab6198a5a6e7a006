import numpy as np
import pytest
import torch

from baton.backends.cpu import _native
from baton.backends.executor import Adjustment, Pick
from baton.backends.torch import triton_ops
from baton.backends.torch.plain_ops import PlainOps
from baton.backends.torch.sampling import as_picked, pick_tokens
from support import DEVICE, ON_GPU
from support.executors import speed_up_the_interpreter

pytestmark = pytest.mark.parametrize("kernels", [*_native.instruction_sets(), "torch", "triton"])
LOGITS = (np.random.default_rng(0).standard_normal(203) * 2).astype(np.float32)
GREEDY = Pick(-1, 0.0, 0, 1.0, 0.0, -1)


def pick(*arguments):
    return [picked[:3] for picked in pick_with_ranks(*arguments)]


def pick_with_ranks(kernels, logits, picks, vocab_size=None):
    rows, vocab_size = np.tile(logits, (len(picks), 1)), vocab_size or len(logits)
    if kernels not in ("torch", "triton"):
        return _native.Machine(kernels, 2).pick(rows, vocab_size, picks)
    if kernels == "triton":
        speed_up_the_interpreter()
    top_count = max(0, *(one.top_logprobs for one in picks))
    draw, device = (PlainOps.draw, "cpu") if kernels == "torch" else (triton_ops.TritonOps.draw, DEVICE)
    picked = pick_tokens(draw, torch.tensor(rows, device=device), vocab_size, picks, top_count)
    return as_picked(picked.tolist(), picks, top_count)


def at_most(kernels, count, interpreted):
    """The interpreter takes a program at a time."""
    return interpreted if kernels == "triton" and not ON_GPU else count


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (1, 7, 1), (1.5, 0, 0.8), (2, 30, 0.6), (1, 0, 0), (1, 999, 1)],
)
def test_evenly_spread_noise_gives_the_exact_distribution(kernels, temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp(LOGITS[order] / temperature)
    kept = order[: 1 + np.searchsorted(np.cumsum(weights) / weights.sum(), top_p)]
    expected = np.zeros(len(LOGITS))
    expected[kept] = weights[: len(kept)] / weights[: len(kept)].sum()
    draws = at_most(kernels, 10_000, 12)
    picked = pick(kernels, LOGITS, [Pick(-1, temperature, top_k, top_p, (i + 0.5) / draws, -1) for i in range(draws)])
    shares = np.bincount([token for token, _, _ in picked], minlength=len(LOGITS)) / draws
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=1.5 / draws)


def test_min_p_keeps_what_is_likely_beside_the_best(kernels):
    weights = np.exp((LOGITS - LOGITS.max()) / 2)
    # Enough for a draw to fall on each token that is kept.
    draws = int(weights[weights >= 0.3].sum() / 0.3) + 1
    picked = pick(kernels, LOGITS, [Pick(-1, 2, 0, 1, (i + 0.5) / draws, -1, min_p=0.3) for i in range(draws)])
    assert {token for token, _, _ in picked} == set(np.flatnonzero(weights >= 0.3))


def test_adjustments(kernels):
    rng = np.random.default_rng(1)
    for _ in range(at_most(kernels, 200, 3)):
        history, biased = rng.integers(0, 203, 300, np.int32), rng.integers(0, 203, 9, np.int32)
        biases, allowed = rng.standard_normal(9, np.float32), rng.random(224) < 0.2
        expected = np.where(np.isin(range(203), history), np.where(LOGITS > 0, LOGITS / 1.5, LOGITS * 1.5), LOGITS)
        counts = np.bincount(history[100:], minlength=203)
        expected = expected - 0.7 * (counts > 0) - 0.4 * counts + np.bincount(biased, biases, 203)
        mask = np.packbits(allowed, bitorder="little").view(np.int32)
        change = Adjustment(history, 100, 1.5, 0.7, 0.4, biased, biases, mask)
        best, drawn = pick(kernels, LOGITS, [Pick(-1, heat, 0, 0.99, rng.random(), -1, 0, change) for heat in (0, 9)])
        assert best[0] == np.where(allowed[:203], expected, -np.inf).argmax()
        assert allowed[drawn[0]]


def test_logprobs_are_the_models_own_whatever_the_sampling(kernels):
    expected = LOGITS - np.log(np.exp(LOGITS.astype(float)).sum())
    for token, logprob, top in pick(kernels, LOGITS, [Pick(17, 0, 0, 1, 0, 5), Pick(-1, 3, 4, 0.5, 0.7, 5)]):
        assert logprob == pytest.approx(expected[token], abs=1e-5)
        assert [token for token, _ in top] == list(np.argsort(-LOGITS)[:5])
        assert [logprob for _, logprob in top] == pytest.approx(np.sort(expected)[::-1][:5], abs=1e-5)


def test_ties_go_to_the_lower_id(kernels):
    logits = np.array([0, 5, 5, 5], np.float32)
    assert [token for token, _, _ in pick(kernels, logits, [GREEDY, Pick(-1, 1, 1, 1, 0.99, -1)])] == [1, 1]


@pytest.mark.parametrize("seed", range(8))
def test_a_cut_keeps_exactly_the_best_among_ties_and_across_blocks(kernels, seed, monkeypatch):
    rng, size = np.random.default_rng(seed), at_most(kernels, 20_000, 100)
    monkeypatch.setattr(triton_ops, "_PICKED_LOGITS", at_most(kernels, triton_ops._PICKED_LOGITS, 32))
    logits, top_k, top_p = rng.integers(-9, 0, size).astype(np.float32), [0, 5, 7][seed % 3], [1, 0.83][seed % 2]
    logits[rng.choice(size, 9, replace=False)] = 12 + rng.integers(0, 3, 9) / 4
    order = np.argsort(-logits, kind="stable")[: top_k or 9]
    weights = np.exp(logits[order].astype(float))
    kept = order[: 1 + np.searchsorted(np.cumsum(weights) / weights.sum(), top_p)]
    picked = pick(kernels, logits, [Pick(-1, 1, top_k, top_p, (i + 0.5) / 14, -1) for i in range(14)])
    assert {token for token, _, _ in picked} == set(kept)


def test_padding_is_never_picked(kernels):
    logits = np.concatenate([LOGITS, np.full(9, 30, np.float32)])
    for token, _, top in pick(
        kernels, logits, [GREEDY, *(Pick(-1, 1, 0, 1, u / 50, 3) for u in range(50))], len(LOGITS)
    ):
        assert max([token, *dict(top)]) < len(LOGITS)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_logits_give_no_token(kernels, bad):
    logits = LOGITS.copy()
    logits[201] = bad
    assert pick(kernels, logits, [GREEDY])[0][0] == -1


def test_a_rank_is_a_place_among_the_tokens_with_ties_to_the_lower_id(kernels):
    logits = np.round(LOGITS)
    tokens = np.argsort(-logits[:200], stable=True)[::25].tolist()
    picked = pick_with_ranks(kernels, logits, [Pick(token, 0.0, 0, 1.0, 0.0, 0) for token in tokens], 200)
    assert [rank for *_, rank in picked] == list(range(1, 200, 25))
