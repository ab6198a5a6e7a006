"""Turns one request's tokens into text, as they arrive."""

import codecs
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.core.params import SamplingParams
from baton.core.request import FinishReason, Request, Token
from baton.text.calls.shared.reader import Part
from baton.text.message import Layout, MessageParser
from baton.text.stops import StopFilter
from baton.text.tokenizer import Tokenizer

# A character is four bytes at most, so no more tokens than this can hold the start of an unfinished one.
_CARRY_TOKENS = 3
Finish = Literal["stop", "length", "abort"]


class PlacedToken(Struct, frozen=True):
    token: Token
    # In characters, from the start of the reply.
    text_offset: int


class Delta(Struct):
    text: str = ""
    tokens: list[PlacedToken] = []
    finish: Finish | None = None
    # For a chat, the same text as reasoning, content and calls.
    parts: list[Part] = []
    # Of the reply alone, whereas an echo's `tokens` begin with the prompt's.
    token_ids: list[int] = []


class Reply:
    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        params: SamplingParams,
        prompt_text: str | None,
        layout: Layout | None = None,
    ) -> None:
        self.request, self.params = request, params
        # With `prompt_logprobs`. The first has no logprob.
        self.prompt_scores = [] if params.prompt_logprobs is None else [Token(request.tokens[0])]
        self.output_tokens = self.reasoning_tokens = self.cached_tokens = 0
        self._tokenizer = tokenizer
        # The bytes of a character that is not whole yet.
        self._carry = b""
        # Those that are tokens are among the request's stop tokens.
        ends = layout.calls.ends if layout and not params.ignore_eos else ()
        self._end_markers = [end for end in ends if tokenizer.added_token(end) is None and end not in params.stops]
        self._shows_stop, self._shows_special = params.include_stop_str_in_output, not params.skip_special_tokens
        self._stops = StopFilter([*params.stops, *self._end_markers], params.stops if self._shows_stop else ())
        self._min_tokens = params.min_tokens
        self._parser = MessageParser(layout) if layout else None
        self._markers = {tokenizer.added_token(marker) for marker in layout.markers} if layout else set()
        self._position = request.report_from
        self._characters, self._has_decoded = 0, False
        self._prompt_offsets: list[int] = []
        self._opening: Delta | None = None
        if params.echo:
            self._echo(prompt_text)
        else:
            for token in request.tokens[-_CARRY_TOKENS:]:
                self._text_of(tokenizer.token_bytes(token))

    @property
    def needs_engine(self) -> bool:
        return self.request.report_from < self.request.max_length

    @property
    def stopped_in_text(self) -> bool:
        """The engine sees only tokens, so it has yet to be told."""
        return self._stops.met is not None

    @property
    def met_stop_string(self) -> str | None:
        return None if self._stops.met in self._end_markers else self._stops.met

    @property
    def is_chat(self) -> bool:
        return self._parser is not None

    @property
    def calls(self) -> int:
        return self._parser.calls if self._parser else 0

    def take(self, tokens: list[Token], *, ended: bool, cause: FinishReason | None = None) -> Delta:
        """Tokens after a stop string are dropped: they were computed before the worker could be told."""
        delta, self._opening = self._opening or Delta(), None
        stop_token = False
        for token in tokens:
            if self._stops.met is not None:
                break
            if self._position < len(self.request.tokens):
                self._add_prompt_token(delta, token)
            else:
                stop_token = token.id in self.request.stop_token_ids
                listed = _listing(token, self.params.logprobs) if token.top_logprobs else token
                delta.tokens.append(PlacedToken(listed, self._characters))
                delta.token_ids.append(token.id)
                self.output_tokens += 1
                if not stop_token or self._shows_stop:
                    self._add_token(delta, token.id)
            self._position += 1
        if ended:
            if not (self._has_decoded or self.params.echo):
                self._carry = b""
            rest = "" if self.stopped_in_text else self._stops.feed(self._carry.decode(errors="replace"))
            delta.finish = "stop" if stop_token or self.stopped_in_text else "abort" if cause == "abort" else "length"
            self._add(delta, rest + self._stops.flush(), ended=True)
        return delta

    def _add_prompt_token(self, delta: Delta, token: Token) -> None:
        params = self.params
        if params.prompt_logprobs is not None:
            self.prompt_scores.append(_listing(token, params.prompt_logprobs))
        if params.echo and params.logprobs is not None:
            delta.tokens.append(PlacedToken(_listing(token, params.logprobs), self._prompt_offsets[self._position]))

    def _add_token(self, delta: Delta, token: int) -> None:
        may_stop = self.output_tokens > self._min_tokens
        is_marker = token in self._markers
        is_special = self._tokenizer.is_special(token) and (is_marker or not self._shows_special)
        if is_marker or not is_special:
            text, feed = self._decode(token), self._stops.feed_marker if is_special else self._stops.feed
            self._add(delta, feed(text) if may_stop else text)
        elif may_stop and (released := self._stops.feed_special(self._tokenizer.piece(token))):
            self._add(delta, released)

    def _add(self, delta: Delta, text: str, *, ended: bool = False) -> None:
        delta.text += text
        if parser := self._parser:
            was_reasoning = parser.in_reasoning
            may_be_cut = ended or self._stops.met is not None
            cut_short = may_be_cut and (delta.finish in ("length", "abort") or bool(self.met_stop_string))
            delta.parts += parser.feed(text, ended=ended, cut_short=cut_short)
            self.reasoning_tokens += not ended and (was_reasoning or parser.in_reasoning)

    def _decode(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        # A character that the prompt began and the reply does not go on with is no part of the reply.
        if self.output_tokens == 1 and not b"\x80" <= data[:1] <= b"\xbf":
            self._carry = b""
        text, self._has_decoded = self._text_of(data), True
        self._characters += len(text)
        return text

    def _text_of(self, data: bytes) -> str:
        data = self._carry + data
        text, used_bytes = codecs.utf_8_decode(data, "replace", False)
        self._carry = data[used_bytes:]
        return text

    def _echo(self, prompt_text: str | None) -> None:
        offsets, pieces = [], []
        for token in self.request.tokens:
            offsets.append(self._characters)
            pieces.append(self._decode(token))
        text = "".join(pieces) if prompt_text is None else prompt_text
        # A text prompt comes back as it was sent, without the BOS or the space that the tokenizer put before it.
        added, self._characters = self._characters - len(text), len(text)
        self._prompt_offsets = [max(0, offset - added) for offset in offsets]
        self._opening = Delta(text)
        if self.params.logprobs is not None:
            self._opening.tokens.append(PlacedToken(Token(self.request.tokens[0]), 0))


def _listing(token: Token, count: int | None) -> Token:
    """The engine lists as many alternatives for the prompt as for the reply."""
    return replace(token, top_logprobs=token.top_logprobs[:count]) if len(token.top_logprobs) > (count or 0) else token
