"""A model made of hashes. It keeps its state in real page and slot ids, so a stale or misplaced one changes tokens."""

from dataclasses import dataclass
from zlib import crc32

from baton.core.request import Request, Sampling, Token
from baton.core.state import Kind, StateSpec
from baton.core.step import Span, StepPlan, StepResult

VOCAB_SIZE = 24
FIRST_WEIGHTS = "first"
# The contents of each page or slot. What was never written reads as zeros.
Memory = dict[tuple[Kind, int], list[int]]


@dataclass
class AnyText:
    """Stands in for a compiled grammar."""

    def masks(self, history: list[int], drafts: list[int]) -> list[bytes | None]:
        return [None] * (1 + len(drafts))


def _model(weights: str, adapter: str) -> int:
    return crc32(f"{weights} {adapter}".encode())


def _history(spec: StateSpec, model: int, token: int, seen: dict[Kind, list[int]]) -> int:
    """Mixes a token with all that it may see: every earlier cell, those in its window, and the recurrent state."""
    window = seen.get("window", [])
    in_window = window[max(0, len(window) + 1 - spec.window_tokens) :]
    return hash((model, token, *seen.get("full", ()), -3, *in_window, -5, *seen.get("state", [0])[-1:]))


def _next_token(history: int, sampling: Sampling, known: int | None) -> Token:
    # Mostly one of two tokens, so that the text repeats itself and drafts are made, of which some are right.
    noise = hash((history, sampling.seed)) % 1000
    token = (noise % VOCAB_SIZE if noise < 200 else 1 + (noise < 350)) if known is None else known
    # The logprob carries the whole hash, so a wrong state cannot go unnoticed by giving the same token.
    return Token(token, float(history % (1 << 40)))


def lone_run(spec: StateSpec, request: Request, weights: str = FIRST_WEIGHTS, adapter: str = "") -> list[Token]:
    """The right answer, computed with no pages, steps or scheduler."""
    tokens, reported, model = list(request.tokens), [], _model(weights, adapter)
    seen: dict[Kind, list[int]] = {kind: [0] if kind == "state" else [] for kind in spec.unit_bytes}
    for position in range(1, request.max_length):
        history = _history(spec, model, tokens[position - 1], seen)
        for cells in seen.values():
            cells.append(history)
        sampled = position >= len(tokens)
        token = _next_token(history, request.sampling, None if sampled else tokens[position])
        if position >= request.report_from:
            reported.append(token)
        if sampled:
            tokens.append(token.id)
            if token.id in request.stop_token_ids:
                break
    return reported


def run_step(spec: StateSpec, memory: Memory, plan: StepPlan, weights: str = FIRST_WEIGHTS) -> StepResult:
    for span in plan:
        for kind, source, destination in span.placement.copies:
            memory[kind, destination] = list(memory[kind, source])
    return StepResult({span.sequence_id: _run_span(spec, memory, span, _model(weights, span.adapter)) for span in plan})


def _run_span(spec: StateSpec, memory: Memory, span: Span, model: int) -> list[Token]:
    tables, source_slot, target_slot, _ = span.placement
    assert bool(span.constraint) == bool(span.sampling.shaping), f"{span.sequence_id} runs without its grammar"
    assert span.tentative < span.length, f"{span.sequence_id} keeps nothing of its span"

    def page(kind: Kind, position: int) -> list[int]:
        index = position // spec.page_tokens - tables[kind].first
        assert index >= 0, f"{span.sequence_id} reads a {kind} page that it has released"
        return memory.setdefault((kind, tables[kind].ids[index]), [0] * spec.page_tokens)

    seen: dict[Kind, list[int]] = {}
    for kind in tables:
        first = 0 if kind == "full" else max(0, span.start + 1 - spec.window_tokens)
        seen[kind] = [page(kind, position)[position % spec.page_tokens] for position in range(first, span.start)]
    if "state" in spec.unit_bytes:
        seen["state"] = list(memory.get(("state", source_slot), [0]))
    reported = []
    for offset in range(span.length):
        position, history = span.start + offset, _history(spec, model, span.tokens[offset], seen)
        for kind, cells in seen.items():
            cells.append(history)
            if kind != "state":
                page(kind, position)[position % spec.page_tokens] = history
            elif offset < span.length - span.tentative:
                assert target_slot >= 0, f"{span.sequence_id} has no slot to write to"
                memory[kind, target_slot] = [history]
        if position + 1 >= span.report_from:
            reported.append(_next_token(history, span.sampling, span.known_token(position + 1)))
    return reported
