"""The bodies of OpenAI's completion calls. A null is the same as an absent field, and unknown fields are ignored."""

from typing import Any, Literal

from msgspec import Struct

from baton.core.errors import InvalidRequestError
from baton.core.params import MAX_TOP_LOGPROBS, SamplingParams, check_number

MAX_CHOICES = 128

# Fields that Baton lacks, with the values that ask for nothing. Any other value is refused, never ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "structured_outputs": ({},),
    "modalities": (["text"], []),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "prompt_logprobs": (),
    "cache_salt": (),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Body(Struct, kw_only=True):
    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    echo: bool | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    min_p: Any = None
    min_tokens: Any = None
    logit_bias: Any = None
    best_of: Any = None
    suffix: Any = None
    tools: Any = None
    functions: Any = None
    tool_choice: Any = None
    response_format: Any = None
    structured_outputs: Any = None
    modalities: Any = None
    chat_template_kwargs: Any = None
    continue_final_message: Any = None
    prompt_logprobs: Any = None
    cache_salt: Any = None

    def check(self) -> None:
        check_number("n", self.n, int, 1, MAX_CHOICES)
        for name, harmless in _UNSUPPORTED.items():
            if (value := getattr(self, name)) is not None and value not in harmless:
                raise InvalidRequestError(f"{name} is not supported", name, "unsupported_parameter")

    def _params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        check_number("max_completion_tokens", self.max_completion_tokens, int, 1, 2**31)
        return SamplingParams(
            max_tokens=self.max_completion_tokens or max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=self.stop or (),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            logprobs=logprobs,
            echo=bool(self.echo),
        )


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None

    def params(self) -> SamplingParams:
        return self._params(16 if self.max_tokens is None else self.max_tokens, self.logprobs)

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if not prompts:
            return [[item for item in self.prompt if isinstance(item, int)]]
        if len(prompts) < len(self.prompt):
            raise InvalidRequestError("prompt mixes token ids with whole prompts", "prompt")
        if (choices := len(prompts) * (self.n or 1)) > MAX_CHOICES:
            raise InvalidRequestError(f"the prompts ask for {choices} choices; the limit is {MAX_CHOICES}", "prompt")
        return prompts


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> dict[str, str]:
        if self.tool_calls:
            raise InvalidRequestError("tool_calls is not supported", "messages", "unsupported_parameter")
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError(f"a {self.role} message needs content", "messages")
        parts = self.content if isinstance(self.content, list) else [Part("text", self.content or "")]
        for part in parts:
            if part.type != "text":
                raise InvalidRequestError(f"content of type {part.type!r} is not supported; send text", "messages")
            if part.text is None:
                raise InvalidRequestError("a text part needs text", "messages")
        content = "\n".join(part.text or "" for part in parts)
        fields = {"role": self.role, "content": content, "name": self.name, "tool_call_id": self.tool_call_id}
        return {name: value for name, value in fields.items() if value is not None}


class ChatBody(Body, kw_only=True):
    messages: list[Message]
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None

    def params(self) -> SamplingParams:
        check_number("max_tokens", self.max_tokens, int, 1, 2**31)
        check_number("top_logprobs", self.top_logprobs, int, 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.echo:
            raise InvalidRequestError("echo is supported only by /v1/completions", "echo", "unsupported_parameter")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self._params(self.max_tokens, logprobs)
