"""Reads a trace in Mooncake's format: JSON Lines, with times in milliseconds."""

import json
from pathlib import Path
from typing import Annotated

import msgspec

from baton.bench.client import BenchError
from baton.bench.prompts import Prompts

# Each hash id stands for this many tokens, and equal ids for equal text.
BLOCK_TOKENS = 512


class TraceEntry(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(le=10_000_000, ge=1)]
    output_length: Annotated[int, msgspec.Meta(le=10_000_000, ge=0)]
    hash_ids: list[int] | None = None

    def prompt(self, prompts: Prompts, blocks: dict[int, list[int]]) -> list[int]:
        tokens: list[int] = []
        for hash_id in (self.hash_ids or [])[: -(-self.input_length // BLOCK_TOKENS)]:
            if hash_id not in blocks:
                blocks[hash_id] = prompts.fresh(BLOCK_TOKENS)
            tokens += blocks[hash_id]
        return (tokens + prompts.fresh(max(0, self.input_length - len(tokens))))[: self.input_length]


def read_trace(path: Path) -> list[TraceEntry]:
    """In order of time."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    # Only numbers matter here, so text in another encoding does no harm.
    text = data.decode(json.detect_encoding(data), "replace")
    entries = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        # Files that were joined end to end keep a byte-order mark each.
        if line := line.strip().lstrip("\ufeff"):
            try:
                entries.append(msgspec.json.decode(line, type=TraceEntry, strict=False))
            except (msgspec.DecodeError, RecursionError) as error:
                raise BenchError(f"{path}, line {number}: {error}") from error
    if not entries:
        raise BenchError(f"{path} has no requests")
    return sorted(entries, key=lambda entry: entry.timestamp)
