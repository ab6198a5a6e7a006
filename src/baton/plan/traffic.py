"""The requests that a plan is made for."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from baton.bench.trace import BLOCK_TOKENS, TraceEntry

_COMMON_SHARE = 0.1


@dataclass(frozen=True)
class Traffic:
    entries: list[TraceEntry]
    rate_per_s: float
    # The entries are the start of a load that never lets up.
    goes_on: bool

    def prompts(self) -> Iterator[list[int]]:
        """Only their likeness matters, so a block of text is one token over and over."""
        names, fresh = dict[int, int](), itertools.count(2)
        for entry in self.entries:
            tokens: list[int] = []
            for hash_id in (entry.hash_ids or [])[: -(-entry.input_length // BLOCK_TOKENS)]:
                tokens += [names.setdefault(hash_id, next(fresh))] * BLOCK_TOKENS
            yield (tokens + [next(fresh)] * (entry.input_length - len(tokens)))[: entry.input_length]


def sample_of(trace: list[TraceEntry], share: float, most: int) -> Traffic:
    """Conversations stay whole. Each is known by its first block that is not one that many requests have."""
    uses = Counter(hash_id for entry in trace for hash_id in entry.hash_ids or [])
    chance, kept, common = random.Random(0), dict[object, bool](), max(2, _COMMON_SHARE * share * len(trace))
    names = (next((one for one in entry.hash_ids or [] if uses[one] <= common), object()) for entry in trace)
    sample = [entry for entry, name in zip(trace, names, strict=True) if kept.setdefault(name, chance.random() < share)]
    sample = (sample or trace[:1])[:most]
    return Traffic(sample, len(sample) / max(1, (sample[-1].timestamp - sample[0].timestamp) / 1000), goes_on=False)
