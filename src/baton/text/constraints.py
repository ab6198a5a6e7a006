"""Compiles grammars with llguidance, and follows a sequence through one."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.core.errors import GenerationError, GrammarError
from baton.text.sandbox import DEEP_STACK_BYTES, Sandbox

T = TypeVar("T")
_REMEMBERED_GRAMMARS = 16
# Verbose errors quote the output so far. Each optional property or tool adds a few items to a row.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=20_000, step_max_items=500_000)
_stack_lock = threading.Lock()
_compilers = ThreadPoolExecutor(2, "grammars")


class Vocabulary(msgspec.Struct, frozen=True):
    tokenizer_json: str
    # Ids from here on only pad the output head.
    size: int
    eos_token_ids: list[int]


@contextlib.contextmanager
def deep_stacks() -> Iterator[None]:
    """For the threads that are started inside."""
    with _stack_lock:
        usual_bytes = threading.stack_size(DEEP_STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(usual_bytes)


def in_background(work: Callable[[], T]) -> Future[T]:
    with deep_stacks():
        return _compilers.submit(work)


def _summary(error: str) -> str:
    """Without the quotation of the Lark source, which the user did not write."""
    cause = re.split(r"\n +\d+ \| ", error)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[:500]


class Matcher:
    def __init__(self, copy_of_start: Callable[[], LLMatcher], position: int) -> None:
        self._copy_of_start = copy_of_start
        self._position = position

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        """A copy can be as large as its grammar, so requests that are still queued have none."""
        return self._copy_of_start()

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
            raise GrammarError(_summary(self._matcher.get_error()))


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.vocab_size = vocabulary, vocabulary.size
        # For grammars that have not yet been seen to compile. Its work gets a compiler like this one.
        self.sandbox = Sandbox(functools.partial(_indexed_compiler, vocabulary))
        self._compiled = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile)
        self._copying = threading.Lock()
        self._tokenizer: LLTokenizer | str | None = None

    def __reduce__(self) -> tuple[type["Compiler"], tuple[Vocabulary]]:
        return Compiler, (self._vocabulary,)

    def index_vocabulary(self) -> LLTokenizer | str:
        """Text says why it cannot be done. This holds the GIL, so call it before there are streams to stall."""
        if self._tokenizer is None:
            tokenizer_json, size, eos_token_ids = msgspec.structs.astuple(self._vocabulary)
            try:
                self._tokenizer = LLTokenizer(tokenizer_json, size, eos_token_ids or None)
            except ValueError as error:
                self._tokenizer = _summary(str(error))
        return self._tokenizer

    def tokenizer(self, purpose: str) -> LLTokenizer:
        if isinstance(tokenizer := self.index_vocabulary(), str):
            raise GenerationError(f"{purpose} cannot be used with this model's tokenizer: {tokenizer}")
        return tokenizer

    def start(self, grammar: str, prompt_length: int, tokens: list[int]) -> Future[Matcher]:
        """Its result has taken in the output in `tokens`."""
        return in_background(lambda: self.matcher(grammar, prompt_length, tokens))

    def problem(self, grammar: str) -> str:
        """Empty if a reply can begin. Some grammars compile and allow no token. This waits, but without the GIL."""
        try:
            in_background(lambda: self.matcher(grammar, 0, []).masks([], [])).result()
        except GenerationError as error:
            return str(error.args[0])
        return ""

    def matcher(self, grammar: str, prompt_length: int, tokens: list[int]) -> Matcher:
        """It needs a deep stack."""
        compiled = self._compiled(grammar)

        def copy_of_start() -> LLMatcher:
            with self._copying:
                return compiled.deep_copy()

        matcher = Matcher(copy_of_start, prompt_length)
        if len(tokens) > prompt_length:
            matcher.catch_up(tokens)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.tokenizer("grammars"), grammar, log_level=0, limits=_LIMITS)


def _indexed_compiler(vocabulary: Vocabulary) -> Compiler:
    compiler = Compiler(vocabulary)
    compiler.index_vocabulary()
    return compiler
