"""Spells a request's allowed tokens, bad words and reasoning budget in the terms that a worker follows."""

import contextlib
import re

import numpy as np
from msgspec.structs import replace

from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.core.request import ReasoningBudget, Request, Restriction, Shaping
from baton.text.abandoning import stop_if_abandoned
from baton.text.budget import HEAD_BYTES
from baton.text.calls.known import call_format
from baton.text.message import Layout
from baton.text.reasoning import Start, markers_in
from baton.text.restrictions import mask_bytes, mask_of
from baton.text.tokenizer import Tokenizer

MAX_BAD_WORD_TOKENS = 64
_HARMONY_START, _HARMONY_CHANNEL = "<|start|>", "<|channel|>"


class Restrictor:
    """For the prompts of one call, which share all that may be large."""

    def __init__(
        self, params: SamplingParams, tokenizer: Tokenizer, model_vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._params, self._tokenizer, self._eos_token_ids = params, tokenizer, eos_token_ids
        self._vocab_size = min(model_vocab_size, tokenizer.vocab_size)
        self._restriction: Restriction | None = None

    def restrict(self, request: Request, layout: Layout | None) -> Request:
        shaping = request.sampling.shaping or Shaping(len(request.tokens))
        if self._restriction is None and (self._params.allowed_token_ids is not None or self._params.bad_words):
            self._restriction = Restriction(self._allowed(with_eos=bool(shaping.grammar)), *self._bad_words())
        budget = self._budget(request, layout, has_grammar=bool(shaping.grammar))
        if not (self._restriction or budget):
            return request
        shaping = replace(shaping, restriction=self._restriction, budget=budget)
        return replace(request, sampling=replace(request.sampling, shaping=shaping))

    def _allowed(self, *, with_eos: bool) -> bytes:
        """Nothing but EOS can follow the end of a grammar."""
        size = mask_bytes(self._tokenizer.vocab_size)
        if (tokens := self._params.allowed_token_ids) is None:
            return np.packbits(np.arange(8 * size) < self._vocab_size, bitorder="little").tobytes()
        for token in tokens:
            if type(token) is not int or not 0 <= token < self._vocab_size:
                problem = f"is not a token id: they are integers below {self._vocab_size}"
                raise InvalidRequestError(f"{token!r} in allowed_token_ids {problem}", "allowed_token_ids")
        return mask_of([*tokens, *(self._eos_token_ids if with_eos else ())], size).tobytes()

    def _bad_words(self) -> tuple[bytes, int]:
        """A word has other tokens after a space than at the start of a text."""
        spellings = set()
        for word in self._params.bad_words or ():
            stop_if_abandoned()
            for text in (word.lstrip() or word, f" {word.lstrip()}"):
                tokens = self._tokenizer.encode(text, False)
                if len(tokens) > MAX_BAD_WORD_TOKENS:
                    problem = f"one of bad_words has {len(tokens)} tokens; the limit is {MAX_BAD_WORD_TOKENS}"
                    raise InvalidRequestError(problem, "bad_words")
                if tokens and (text == word or text.strip()):
                    spellings.add(tuple(tokens))
        width = max(map(len, spellings), default=0)
        return np.array([(-1,) * (width - len(one)) + one for one in sorted(spellings)], np.int32).tobytes(), width

    def _budget(self, request: Request, layout: Layout | None, *, has_grammar: bool) -> ReasoningBudget | None:
        tokens = self._params.thinking_token_budget
        if tokens is None or not 0 <= tokens < request.max_length - len(request.tokens):
            return None
        if layout is not None:
            return self._budget_for(tokens, layout, "<|message|>" if layout.start.in_content else "")
        # The grammar of a completion has no place for reasoning, and nor has a model without a template.
        with contextlib.suppress(InvalidRequestError):
            return None if has_grammar else self._completion_budget(tokens, request.tokens)
        return None

    def _completion_budget(self, tokens: int, prompt: list[int]) -> ReasoningBudget | None:
        template, text = self._tokenizer.template(False), self._tokenizer.decode(prompt)
        markers = markers_in(template)
        inside = markers is not None and text.rfind(markers.opener) > text.rfind(markers.closer)
        message = text.rpartition(_HARMONY_START)[2]
        return self._budget_for(tokens, Layout(Start(markers, inside), call_format(template)), message)

    def _budget_for(self, tokens: int, layout: Layout, harmony_message: str) -> ReasoningBudget | None:
        """`harmony_message` is as much of the last one as the prompt holds."""
        if is_harmony := _HARMONY_CHANNEL in layout.markers:
            # A call may use the channel too. After the reasoning comes another message, which must not be more of it.
            within = rf"(?:(?!<\|message\|>{'|to=' if layout.tools else ''}).)*?"
            opener = rf"{within}<\|channel\|>\s*analysis{within}<\|message\|>"
            closer, begun = r"<\|(?:end|start|call|return)\|>", harmony_message
            channels = ("final", "commentary") if layout.tools else ("final",)
            endings = [f"<|end|>{_HARMONY_START}assistant{_HARMONY_CHANNEL}{channel}" for channel in channels]
        elif markers := layout.start.reasoning:
            opener = rf"(?:{re.escape(layout.calls.lead.strip())})?\s*{re.escape(markers.opener)}"
            closer, endings = re.escape(markers.closer), [markers.closer]
            begun = markers.opener if layout.start.in_reasoning else ""
        else:
            return None
        return ReasoningBudget(
            tokens=tokens,
            opener=opener.encode(),
            closer=closer.encode(),
            repeats=is_harmony,
            begun=begun.encode()[:HEAD_BYTES],
            endings=tuple(tuple(self._tokenizer.encode(ending, False)) for ending in endings),
            marker_tokens=frozenset(one for one in map(self._tokenizer.added_token, layout.markers) if one is not None),
        )
