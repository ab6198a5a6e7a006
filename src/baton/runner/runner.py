"""Turns a step plan into a batch for a backend, and its picks into tokens."""

import numpy as np
import xxhash

from baton.backends.executor import Batch, Executor, Pick
from baton.core.request import Sampling, Token
from baton.core.step import Span, StepPlan, StepResult

# Below this, dividing by the temperature overflows, and only the best token has any weight anyway.
_GREEDY_TEMPERATURE = 1e-5


def run_step(executor: Executor, plan: StepPlan) -> StepResult:
    executor.forward(build_batch(plan))
    rows: list[int] = []
    picks: list[Pick] = []
    owners: list[Span] = []
    first_row = 0
    for span in plan:
        for position in span.reported_positions:
            rows.append(first_row + position - 1 - span.start)
            picks.append(_pick(span, position))
            owners.append(span)
        first_row += span.length
    result = StepResult()
    for span, (token_id, logprob, top) in zip(owners, executor.pick(rows, picks), strict=True):
        if token_id < 0:
            result.errors[span.sequence_id] = "the model's logits are not finite"
        token = Token(token_id) if span.sampling.top_logprobs is None else Token(token_id, logprob, tuple(top))
        result.tokens.setdefault(span.sequence_id, []).append(token)
    return result


def build_batch(plan: StepPlan) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    spans: list[int] = []
    pages = bytearray()
    for span in plan:
        spans += len(tokens), span.start, span.length
        for kind in ("full", "window"):
            table = span.placement.tables.get(kind)
            spans.append(len(pages) // table.ids.itemsize - table.first if table else 0)
            if table:
                pages += table.ids
        spans += span.placement.source_slot, span.placement.target_slot
        tokens += span.tokens[: span.length]
        positions += range(span.start, span.start + span.length)
    return Batch(
        np.array(tokens, np.int32),
        np.array(positions, np.int32),
        np.array(spans, np.int32).reshape(len(plan), -1),
        np.frombuffer(pages, np.int32),
    )


def _pick(span: Span, position: int) -> Pick:
    sampling, known = span.sampling, span.known_token(position)
    known_token = -1 if known is None else known
    top_logprobs = -1 if sampling.top_logprobs is None else sampling.top_logprobs
    if sampling.temperature < _GREEDY_TEMPERATURE:
        return Pick(known_token, 0.0, 0, 1.0, 0.0, top_logprobs)
    uniform = _uniform(sampling, position)
    return Pick(known_token, sampling.temperature, sampling.top_k, sampling.top_p, uniform, top_logprobs)


def _uniform(sampling: Sampling, position: int) -> float:
    bits = xxhash.xxh3_64_intdigest(b"%d %d %d" % (sampling.seed, sampling.choice, position))
    return (bits >> 11) / (1 << 53)
