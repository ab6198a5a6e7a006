"""The requests that a plan is made for."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from baton.bench.trace import BLOCK_TOKENS, TraceEntry


@dataclass(frozen=True)
class Traffic:
    entries: list[TraceEntry]
    # What the entries stand for, over the whole fleet.
    rate_per_s: float

    def prompts(self) -> Iterator[list[int]]:
        """Only their likeness matters, so a block of text is one token over and over."""
        names, fresh = dict[int, int](), itertools.count(2)
        for entry in self.entries:
            tokens: list[int] = []
            for hash_id in (entry.hash_ids or [])[: -(-entry.input_length // BLOCK_TOKENS)]:
                tokens += [names.setdefault(hash_id, next(fresh))] * BLOCK_TOKENS
            yield (tokens + [next(fresh)] * (entry.input_length - len(tokens)))[: entry.input_length]


def sample_of(trace: list[TraceEntry], share: float, most: int) -> list[TraceEntry]:
    """Conversations stay whole. The first block is often a system prompt, so the second tells them apart."""
    chance, kept = random.Random(0), dict[object, bool]()
    names = (
        tuple(entry.hash_ids[:2]) if len(entry.hash_ids or []) > 1 and entry.hash_ids else object() for entry in trace
    )
    sample = [entry for entry, name in zip(trace, names, strict=True) if kept.setdefault(name, chance.random() < share)]
    return (sample or trace[:1])[:most]
