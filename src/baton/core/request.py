"""A request as the engine sees it, and the tokens that answer it."""

from typing import Literal

from msgspec import Struct

# "cancelled" is at the client's own wish, and "abort" by a pause.
FinishReason = Literal["stop", "length", "cancelled", "abort", "error"]


class Restriction(Struct, frozen=True):
    """Tokens that are never picked."""

    # A bit for each token that may be.
    allowed: bytes
    # Packed int32: a row for each word, with -1 before its tokens. The last of them never follows the others.
    bad_words: bytes = b""
    longest_word_tokens: int = 0


class ReasoningBudget(Struct, frozen=True, kw_only=True):
    """After so many tokens of reasoning, one of the endings is forced."""

    tokens: int
    # Patterns: for the start of a message that reasons, and for the end of a message.
    opener: bytes
    closer: bytes
    # Whether a later message may reason too.
    repeats: bool
    # The start of the first message, if the prompt holds it.
    begun: bytes
    endings: tuple[tuple[int, ...], ...]
    # No other special token counts as text.
    marker_tokens: frozenset[int]


class Shaping(Struct, frozen=True):
    """What changes the logits before a token is picked. It reads the tokens so far, so it resumes with them."""

    # Of the first attempt. The tokens from here on are output.
    prompt_length: int
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # Packed int32 and float32, because they may be many and every step reads them.
    biased_tokens: bytes = b""
    biases: bytes = b""
    # These are not picked at positions before `ban_until`.
    banned_tokens: tuple[int, ...] = ()
    ban_until: int = 0
    # In llguidance's Lark dialect.
    grammar: str = ""
    restriction: Restriction | None = None
    budget: ReasoningBudget | None = None

    @property
    def has_masks(self) -> bool:
        return bool(self.grammar or self.restriction or self.budget)

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Sampling(Struct, frozen=True, array_like=True):
    """How tokens are picked. With the position, it decides a token completely, so there is no sampler state."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    choice: int = 0
    # How many alternatives come with each token's logprob; None for no logprobs.
    top_logprobs: int | None = None
    min_p: float = 0.0
    shaping: Shaping | None = None


class Request(Struct, frozen=True):
    """Asks for the tokens at positions `report_from` up to `max_length`.

    `report_from` is normally `len(tokens)`. Below that, the prompt's own tokens are reported, with their logprobs.
    A resumed request is the same one with the output so far appended to `tokens`.
    """

    tokens: list[int]
    report_from: int
    max_length: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    # Only requests with the same salt share cached state.
    cache_salt: bytes = b""
    # Names the choices of one prompt. They have the same tokens, and compute them once.
    family: str = ""
    # How long the prompt was when the user last spoke, if the template rewrites what follows once they speak again.
    task_tokens: int = 0
    # Its name as far as the router, and its digest from there on. Empty for the model alone.
    adapter: str = ""


class Token(Struct, frozen=True, array_like=True):
    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    # With a logprob, its place among all tokens, from 1.
    rank: int = 0


class Update(Struct, frozen=True):
    """More of a request's answer. Each request gets exactly one with `finish` set, and none after it."""

    request: str
    tokens: list[Token]
    cached_tokens: int
    finish: FinishReason | None = None
    error: str = ""
    # The error was a `GrammarError`.
    bad_grammar: bool = False
