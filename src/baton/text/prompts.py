"""Turns what a user asks into requests, and refuses what can never run before the engine sees it."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.core.request import Request, Sampling
from baton.text.reply import Reply
from baton.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None = None


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    # How many ids the model can embed.
    model_vocab_size: int
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    # A request for more than the context is refused. One that only outgrows the cache ends there, with `length`.
    context_tokens: int
    cache_tokens: int

    def prompt(self, prompt: str | Sequence[int]) -> Prompt:
        if not isinstance(prompt, str):
            return self._checked(Prompt(list(prompt)), "prompt")
        self._refuse_hopeless(len(prompt), "prompt")
        return self._checked(Prompt(self.tokenizer.encode(prompt), prompt), "prompt")

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True) -> Prompt:
        if not messages:
            raise InvalidRequestError("messages is empty", "messages")
        if len(messages) > self.context_tokens:
            raise _too_long(f"there are {len(messages)} messages", self._context_limit, "messages")
        self._refuse_hopeless(sum(len(str(value)) for message in messages for value in message.values()), "messages")
        return self._checked(Prompt(self.tokenizer.encode_chat(messages, add_generation_prompt)), "messages")

    def reply(self, prompt: Prompt, params: SamplingParams, choice: int = 0) -> Reply:
        length, wanted = len(prompt.tokens), 1 if params.max_tokens is None else params.max_tokens
        if length + wanted > self.context_tokens:
            raise _too_long(f"the prompt has {length} tokens and asks for {wanted} more", self._context_limit)
        if length + min(wanted, 1) > self.cache_tokens:
            raise _too_long(f"the prompt has {length} tokens and asks for more", self._cache_limit)
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        sampling = Sampling(
            temperature=float(self._chosen(params.temperature, "temperature", 1.0)),
            top_p=float(self._chosen(params.top_p, "top_p", 1.0)),
            top_k=max(0, self._chosen(params.top_k, "top_k", 0)),
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            choice=choice,
            top_logprobs=params.logprobs,
        )
        request = Request(
            prompt.tokens,
            report_from=1 if params.echo and params.logprobs is not None else length,
            max_length=self.cache_tokens if params.max_tokens is None else min(self.cache_tokens, length + wanted),
            sampling=sampling,
            stop_token_ids=frozenset(params.stop_token_ids)
            | (frozenset() if params.ignore_eos else self.eos_token_ids),
        )
        return Reply(self.tokenizer, request, params, prompt.text)

    @property
    def _context_limit(self) -> str:
        return f"the maximum context length is {self.context_tokens} tokens (--max-model-len)"

    @property
    def _cache_limit(self) -> str:
        return f"the cache holds a maximum context length of {self.cache_tokens} tokens (--kv-cache-tokens)"

    def _chosen(self, value: Any, name: str, plain: Any) -> Any:
        return self.sampling_defaults.get(name, plain) if value is None else value

    def _refuse_hopeless(self, characters: int, param: str) -> None:
        """Saves tokenising a text that could not fit even if all its tokens were the longest."""
        if characters > self.context_tokens * self.tokenizer.longest_token_characters:
            least = characters // self.tokenizer.longest_token_characters
            raise _too_long(
                f"the prompt has {characters} characters, so {least} tokens or more", self._context_limit, param
            )

    def _checked(self, prompt: Prompt, param: str) -> Prompt:
        if not prompt.tokens:
            raise InvalidRequestError("the prompt is empty", param)
        if len(prompt.tokens) > self.context_tokens:
            raise _too_long(f"the prompt has {len(prompt.tokens)} tokens", self._context_limit, param)
        self._check_ids(prompt.tokens, param)
        return prompt

    def _check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.model_vocab_size:
                problem = f"{token!r} in {param} is not a token id: they are integers below {self.model_vocab_size}"
                raise InvalidRequestError(problem, param)


def _too_long(size: str, limit: str, param: str = "prompt") -> InvalidRequestError:
    return InvalidRequestError(f"{size}, but {limit}", param, "context_length_exceeded")
