"""What a user may ask of one generation."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal

from baton.core.errors import InvalidRequestError

MAX_TOP_LOGPROBS = 20
MAX_CHOICES_PER_PROMPT = 128
MAX_STOPS = 64
MAX_STOP_TOKENS = 1024
MAX_STOP_CHARACTERS = 1024
MAX_TEMPERATURE = 100
MAX_BIASES = 65_536
MAX_CHOICE_STRINGS = 10_000
MAX_NESTING = 64
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 1024
MAX_ALLOWED_TOKENS = 1 << 19


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """`temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` default to the model's generation config."""

    # How many choices each prompt gets.
    n: int = 1
    # None runs to the generation config's `max_new_tokens`, or else to the end of the context.
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    # 0 or -1 keeps all tokens.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # How many alternatives to report with each token's logprob. None reports no logprobs.
    logprobs: int | None = None
    # The same for the prompt's own tokens, which are then scored.
    prompt_logprobs: int | None = None
    # Puts the prompt before the output, and with `logprobs`, scores it.
    echo: bool = False
    # The reply must match one of these, if it is given.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    # Only requests with the same salt share cached prefixes.
    cache_salt: str | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    # After so many tokens of reasoning, its end is forced. -1 is the same as None.
    thinking_token_budget: int | None = None
    # How many of the prompt's tokens to keep. -1 keeps as many as leave room for the reply.
    truncate_prompt_tokens: int | None = None
    # The side that is cut. None is "left".
    truncation_side: Literal["left", "right"] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        # vLLM's default.
        if self.stop_token_ids is None:
            object.__setattr__(self, "stop_token_ids", ())
        check_number("n", "" if self.n is None else self.n, int, 1, MAX_CHOICES_PER_PROMPT)
        check_number("prompt_logprobs", self.prompt_logprobs, int, 0, MAX_TOP_LOGPROBS)
        check_number("max_tokens", self.max_tokens, int, 0, 2**31)
        check_number("temperature", self.temperature, float, 0, MAX_TEMPERATURE)
        check_number("top_p", self.top_p, float, 0, 1)
        check_number("top_k", self.top_k, int, -1, 2**31 - 1)
        check_number("min_tokens", self.min_tokens, int, 0, 2**31 if self.max_tokens is None else self.max_tokens)
        check_number("min_p", self.min_p, float, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, float, 0.001, 1000)
        check_number("presence_penalty", self.presence_penalty, float, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, float, -2, 2)
        check_number("seed", self.seed, int, -(2**63), 2**64 - 1)
        check_number("logprobs", self.logprobs, int, 0, MAX_TOP_LOGPROBS)
        for name, values, most in (
            ("stop", self.stop, MAX_STOPS),
            ("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS),
            ("logit_bias", self.logit_bias, MAX_BIASES),
            ("choice", self.choice, MAX_CHOICE_STRINGS),
            ("allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKENS),
            ("bad_words", self.bad_words, MAX_BAD_WORDS),
        ):
            if isinstance(values, Sized) and not isinstance(values, str) and len(values) > most:
                raise InvalidRequestError(f"{name} has {len(values)} entries; the limit is {most}", name)
        if not all(isinstance(stop, str) and len(stop) <= MAX_STOP_CHARACTERS for stop in self.stops):
            raise InvalidRequestError(f"each stop must be a string of at most {MAX_STOP_CHARACTERS} characters", "stop")
        for name, kind in (("logit_bias", Mapping), ("json_schema", Mapping), ("regex", str), ("cache_salt", str)):
            if not isinstance(getattr(self, name), kind | None):
                raise InvalidRequestError(f"{name} must be a {'string' if kind is str else 'mapping'}", name)
        for bias in (self.logit_bias or {}).values():
            check_number("logit_bias", "" if bias is None else bias, float, -100, 100)
        self._check_structure()
        self._check_restrictions()
        self._check_truncation()

    def _check_restrictions(self) -> None:
        check_number("thinking_token_budget", self.thinking_token_budget, int, -1, 2**63 - 1)
        if (allowed := self.allowed_token_ids) is not None and not (isinstance(allowed, Sized) and len(allowed)):
            raise InvalidRequestError("allowed_token_ids must be a list of one or more token ids", "allowed_token_ids")
        if (words := self.bad_words) is not None and (
            isinstance(words, str)
            or not isinstance(words, Sized)
            or not all(isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_CHARACTERS for word in words)
        ):
            problem = f"bad_words must be a list of strings of 1 to {MAX_BAD_WORD_CHARACTERS} characters"
            raise InvalidRequestError(problem, "bad_words")

    def _check_truncation(self) -> None:
        check_number("truncate_prompt_tokens", self.truncate_prompt_tokens, int, -1, 2**63 - 1)
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError("truncate_prompt_tokens must be -1, or 1 or more", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise InvalidRequestError("truncation_side must be 'left' or 'right'", "truncation_side")

    def _check_structure(self) -> None:
        if sum(one is not None for one in (self.json_schema, self.regex, self.choice)) > 1:
            raise InvalidRequestError("give only one of a JSON schema, a regex and a choice", "response_format")
        check_nesting("json_schema", self.json_schema)
        if (choice := self.choice) is not None and (
            isinstance(choice, str) or not choice or not all(isinstance(one, str) for one in choice)
        ):
            raise InvalidRequestError("choice must be a list of one or more strings", "choice")

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or (self.echo and self.logprobs is not None)

    @property
    def stops(self) -> list[str]:
        """Without the empty string, which would end every reply before it began."""
        stops = [self.stop] if isinstance(self.stop, str) or not isinstance(self.stop, Sequence) else self.stop
        return [stop for stop in stops if stop not in ("", None)]


def check_nesting(name: str, value: object) -> None:
    """Templates and schema compilers recurse."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item for item in level if isinstance(item, Mapping | list)]
        if not nested:
            return
        level = [inner for item in nested for inner in (item.values() if isinstance(item, Mapping) else item)]
    raise InvalidRequestError(f"{name} is nested too deeply; the limit is {MAX_NESTING} levels", name)


def check_number(name: str, value: object, kind: type[float], low: float, high: float) -> None:
    """None passes."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or (kind is int and not isinstance(value, int)):
        raise InvalidRequestError(f"{name} must be {'an integer' if kind is int else 'a number'}", name)
    if not low <= value <= high:
        raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}", name)
