"""Compiles grammars with llguidance, and follows a sequence through one."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct

from baton.core.errors import GenerationError

T = TypeVar("T")
# llguidance recurses along a schema's references, and an overflow would end the process. Unused stack takes no memory.
_STACK_BYTES = 256 << 20
_REMEMBERED_GRAMMARS = 16
# Verbose errors quote the output so far.
_LIMITS = LLParserLimits(verbose_errors=False)
_stack_lock = threading.Lock()
_compilers = ThreadPoolExecutor(2, "grammars")


class Vocabulary(Struct, frozen=True):
    tokenizer_json: str
    # Ids from here on only pad the output head.
    size: int
    eos_token_ids: list[int]


@contextlib.contextmanager
def deep_stacks() -> Iterator[None]:
    """For the threads that are started inside."""
    with _stack_lock:
        usual_bytes = threading.stack_size(_STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(usual_bytes)


def _in_background(work: Callable[[], T]) -> Future[T]:
    with deep_stacks():
        return _compilers.submit(work)


def grammar_problem(grammar: str) -> str:
    """Empty if it compiles. This waits, but without the GIL."""
    return _summary(_in_background(lambda: LLMatcher.validate_grammar(grammar, limits=_LIMITS)).result())


def _summary(error: str) -> str:
    """Without the quotation of the Lark source, which the user did not write."""
    cause = re.split(r"\n +\d+ \| ", error)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[:500]


class Matcher:
    def __init__(self, matcher: LLMatcher, position: int) -> None:
        self._matcher = matcher
        self._position = position

    def catch_up(self, history: list[int]) -> None:
        self._matcher.consume_tokens(history[self._position :])
        self._position = len(history)
        self._check()

    def masks(self, history: list[int], drafts: list[int]) -> list[bytes | None]:
        self.catch_up(history)
        masks: list[bytes | None] = [self._matcher.compute_bitmask()]
        # A copy, so that a wrong draft leaves no trace.
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        for draft in drafts:
            if ahead.is_stopped() or not ahead.validate_tokens([draft]):
                break
            ahead.consume_token(draft)
            masks.append(ahead.compute_bitmask())
        self._check()
        return masks + [None] * (1 + len(drafts) - len(masks))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(f"the grammar cannot be followed: {_summary(self._matcher.get_error())}")


class Compiler:
    """Indexing the vocabulary holds the GIL, so it is done at once, before there are streams to stall."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer: LLTokenizer | None = None
        self._problem = ""
        self._compiled = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile)
        self._copying = threading.Lock()
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.eos_token_ids or None)
        except ValueError as error:
            self._problem = _summary(str(error))

    def start(self, grammar: str, prompt_length: int, tokens: list[int]) -> Future[Matcher]:
        """Its result has taken in the output in `tokens`."""

        def work() -> Matcher:
            compiled = self._compiled(grammar)
            with self._copying:
                matcher = Matcher(compiled.deep_copy(), prompt_length)
            matcher.catch_up(tokens)
            return matcher

        return _in_background(work)

    def _compile(self, grammar: str) -> LLMatcher:
        if self._tokenizer is None:
            raise GenerationError(f"grammars cannot be used with this model's tokenizer: {self._problem}")
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
