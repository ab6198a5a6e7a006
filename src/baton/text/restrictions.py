"""Joins a sequence's grammar, allowed tokens, bad words and reasoning budget into one mask for each position."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future
from typing import cast

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from baton.core.errors import DeadEndError, GenerationError
from baton.core.request import Request, Restriction
from baton.core.step import Constraint
from baton.text.budget import Meter, Progress
from baton.text.constraints import Compiler, in_background

Mask = NDArray[np.uint8]


def mask_of(tokens: Iterable[int], size_bytes: int) -> Mask:
    mask, ids = np.zeros(size_bytes, np.uint8), np.fromiter(tokens, np.int64)
    np.bitwise_or.at(mask, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
    return mask


def mask_bytes(vocab_size: int) -> int:
    """The kernels read a mask in words of 32 bits."""
    return -(-vocab_size // 32) * 4


def start_constraint(compiler: Compiler, request: Request) -> Future[Constraint]:
    """Only a grammar takes time, so only a grammar waits for other grammars."""
    shaping = request.sampling.shaping
    assert shaping

    def constraint() -> Constraint:
        grammar = compiler.matcher(shaping.grammar, shaping.prompt_length, request.tokens) if shaping.grammar else None
        return (
            grammar
            if grammar and not (shaping.restriction or shaping.budget)
            else Restricted(compiler, request, grammar)
        )

    if shaping.grammar:
        return in_background(constraint)
    ready: Future[Constraint] = Future()
    try:
        ready.set_result(constraint())
    except GenerationError as error:
        ready.set_exception(error)
    return ready


class Restricted:
    def __init__(self, compiler: Compiler, request: Request, grammar: Constraint | None) -> None:
        shaping = request.sampling.shaping
        assert shaping
        self._grammar, self._restriction = grammar, shaping.restriction
        self._output_from = self._position = shaping.prompt_length
        self._vocab_size, self._meter, self._progress = compiler.vocab_size, None, Progress()
        if budget := shaping.budget:
            self._tokenizer = tokenizer = compiler.tokenizer("a reasoning budget")

            def spelling(token: int) -> bytes:
                is_hidden = token not in budget.marker_tokens and tokenizer.is_special_token(token)
                return b"" if is_hidden else tokenizer.decode_bytes([token])

            self._meter = Meter(budget, spelling)
            self._progress = self._meter.start

    def masks(self, history: list[int], drafts: list[int]) -> list[bytes | None]:
        grammar_masks = self._grammar.masks(history, drafts) if self._grammar else [None] * (1 + len(drafts))
        self._progress, self._position = self._after(self._progress, history[self._position :]), len(history)
        longest = self._restriction.longest_word_tokens if self._restriction else 0
        progress, recent = self._progress, history[max(self._output_from, len(history) - longest) :]
        masks: list[bytes | None] = []
        for count, grammar_mask in enumerate(grammar_masks):
            progress = self._after(progress, drafts[:count][-1:])
            mask = self._mask(progress, recent + drafts[:count], grammar_mask)
            if mask is not None and not mask.any():
                # A dead end behind a draft may never be reached. If it is, the next step begins there.
                if masks:
                    break
                rest = " that the response format or the tools allow" if self._grammar else ""
                raise DeadEndError(f"allowed_token_ids and bad_words leave no token{rest}")
            masks.append(None if mask is None else mask.tobytes())
        return masks

    def _after(self, progress: Progress, tokens: list[int]) -> Progress:
        return functools.reduce(self._meter.after, tokens, progress) if self._meter else progress

    def _mask(self, progress: Progress, recent: list[int], grammar_mask: bytes | None) -> Mask | None:
        size = mask_bytes(self._vocab_size)
        possible = None if grammar_mask is None else np.frombuffer(grammar_mask, np.uint8, size)
        if self._meter and (forced := self._meter.forced(progress)):
            # A grammar lets no marker into the middle of a character, so that is finished first.
            for tokens in (forced, _continuing_tokens(self._tokenizer)):
                if (mask := _both(mask_of(tokens, size), possible)).any():
                    return mask
        if self._restriction is None:
            return possible
        allowed = np.frombuffer(self._restriction.allowed, np.uint8)
        return _both(allowed & ~mask_of(_completing(self._restriction, recent), size), possible)


def _both(mask: Mask, other: Mask | None) -> Mask:
    return mask if other is None else mask & other


def _completing(restriction: Restriction, recent: list[int]) -> list[int]:
    """The tokens that would end a bad word."""
    if not (width := restriction.longest_word_tokens):
        return []
    words = np.frombuffer(restriction.bad_words, np.int32).reshape(-1, width)
    starts, before = words[:, :-1], np.array(([-1] * width + recent)[len(recent) + 1 :], np.int32)
    return cast(list[int], words[((starts == before) | (starts < 0)).all(1), -1].tolist())


@functools.lru_cache(1)
def _continuing_tokens(tokenizer: LLTokenizer) -> set[int]:
    """Those that are one byte, from the middle or the end of a character."""
    spelt = ((byte, tokenizer.tokenize_bytes(bytes([byte]))) for byte in range(0x80, 0xC0))
    return {tokens[0] for byte, tokens in spelt if tokenizer.decode_bytes(tokens[:1]) == bytes([byte])}
