"""What the bodies of all APIs share. A null is the same as an absent field, and unknown fields are ignored."""

import asyncio
import codecs
import dataclasses
import gc
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.text.abandoning import stop_if_abandoned
from baton.text.conversation import Conversation, unsupported
from baton.text.prompts import Prompt, Prompter
from baton.text.truncation import newest_turns, prompt_for

MAX_BODY_BYTES = 32 << 20
# Decoding holds the GIL for a time that goes by the number of values, and each needs one of these characters.
MAX_BODY_PUNCTUATION = 1 << 21
# For a schema, the tools or any other field but those that hold the prompt. It is checked before a field is decoded.
MAX_FIELD_BYTES = 4 << 20
_PROMPT_FIELDS = (
    "prompt",
    "messages",
    "input",
    "system",
    "instructions",
    "tokens",
    "chat_template_kwargs",
    "prompts",
    "token_ids",
)
# The router and the worker each hold every choice's prompt.
MAX_CALL_TOKENS = 1 << 22
_BODY_DEADLINE_S = 60


class Call(NamedTuple):
    """What every API's request to generate comes down to."""

    prompts: Sequence[str | list[int] | Conversation]
    params: SamplingParams
    add_special_tokens: bool = True
    # Cuts `max_tokens` to what the context has left, where otherwise the request would be refused.
    fit_to_context: bool = False
    # Drops a chat's oldest turns, where otherwise the context would have no room for the reply.
    drop_oldest_turns: bool = False

    def prompts_by(self, prompter: Prompter) -> list[Prompt]:
        prompts, tokens = [], 0
        for given in self.prompts:
            stop_if_abandoned()
            prompts.append(
                newest_turns(prompter, given, self._reply_tokens(prompter.context_tokens))
                if self.drop_oldest_turns and isinstance(given, Conversation)
                else prompt_for(prompter, given, self._truncating_params(prompter), self.add_special_tokens)
            )
            if (tokens := tokens + self.params.n * len(prompts[-1].tokens)) > MAX_CALL_TOKENS:
                problem = f"the prompts, counted once for each choice, pass the limit of {MAX_CALL_TOKENS} tokens"
                raise InvalidRequestError(problem, "n" if self.params.n > 1 else "prompt")
        return prompts

    def fitted_params(self, prompt: Prompt, prompter: Prompter) -> SamplingParams:
        if not (self.fit_to_context and self.params.max_tokens):
            return self.params
        room = max(1, prompter.context_tokens - len(prompt.tokens))
        return dataclasses.replace(self.params, max_tokens=min(self.params.max_tokens, room))

    def _reply_tokens(self, context_tokens: int) -> int:
        """The room that a shortened prompt leaves."""
        if (wanted := self.params.max_tokens) is None:
            return max(1, context_tokens // 8)
        return min(wanted, context_tokens // 2) if self.fit_to_context else wanted

    def _truncating_params(self, prompter: Prompter) -> SamplingParams:
        if self.fit_to_context and self.params.max_tokens and self.params.truncate_prompt_tokens == -1:
            return dataclasses.replace(self.params, max_tokens=self._reply_tokens(prompter.context_tokens))
        return self.params


class TransferParams(msgspec.Struct):
    """vLLM's convention for routers that call a prefill server and then a decode server."""

    # This is the prefill server.
    do_remote_decode: bool | None = None
    # From the server that has prefilled the prompt.
    baton_ticket: str | None = None


class Body(msgspec.Struct, kw_only=True):
    # Fields that Baton lacks, with the values that ask for nothing. Any other value is refused, never ignored.
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    model: str | None = None


class GeneratingBody(Body, kw_only=True):
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    kv_transfer_params: TransferParams | None = None

    def call(self) -> Call:
        raise NotImplementedError

    def _params(self, **fields: Any) -> SamplingParams:
        """A dialect's own word for a field counts before the shared one."""
        shared = {
            name: value
            for name in _SHARED_PARAMS
            if fields.get(name) is None and (value := getattr(self, name)) is not None
        }
        return SamplingParams(**fields | shared)


_SHARED_PARAMS = {field.name for field in dataclasses.fields(SamplingParams)} & {*GeneratingBody.__struct_fields__}


def template_variables(given: dict[str, Any] | None, thinking: bool | None, effort: str | None) -> dict[str, Any]:
    """Each API has its own switch for reasoning. Templates know these two."""
    implied = {
        "enable_thinking": effort != "none" if thinking is None and effort else thinking,
        "reasoning_effort": effort,
    }
    return {name: value for name, value in implied.items() if value is not None} | (given or {})


AnyBody = TypeVar("AnyBody", bound=Body)


async def read_body(request: Request, on_bytes: Callable[[int], None]) -> bytearray:
    """`on_bytes` is told the size of each piece, and may raise."""
    too_large = HTTPException(413, f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data, punctuation = bytearray(), 0
    try:
        async with asyncio.timeout(_BODY_DEADLINE_S):
            async for chunk in request.stream():
                on_bytes(len(chunk))
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
                if (punctuation := punctuation + sum(map(chunk.count, (b",", b"[", b"{")))) > MAX_BODY_PUNCTUATION:
                    raise HTTPException(413, f"the request body has over {MAX_BODY_PUNCTUATION} commas and brackets")
    except TimeoutError:
        raise HTTPException(408, f"the request body did not arrive within {_BODY_DEADLINE_S} s") from None
    return data


def decode_body(data: bytearray, expected: type[AnyBody]) -> AnyBody:
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    # Each few hundred new lists would start a collection that can free none of them.
    gc.disable()
    try:
        return _decode(data, expected)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(\w+)|required field `(\w+)`$", str(error))
        raise InvalidRequestError(f"invalid request: {str(error)[:500]}", field and (field[1] or field[2])) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"the request body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise InvalidRequestError("the request body is nested too deeply") from error
    finally:
        gc.enable()


def _decode(data: bytearray, expected: type[AnyBody]) -> AnyBody:
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    for name in (*expected.__struct_fields__, *expected.UNSUPPORTED):
        if name not in _PROMPT_FIELDS and (size := len(fields.get(name, b""))) > MAX_FIELD_BYTES:
            raise InvalidRequestError(f"{name} has {size} bytes; the limit is {MAX_FIELD_BYTES}", name)
    for name, harmless in expected.UNSUPPORTED.items():
        if name in fields and msgspec.json.decode(fields[name]) not in (None, *harmless):
            raise unsupported(name, name)
    # Clients that were written against pydantic's servers send "true" and "5".
    return msgspec.json.decode(data, type=expected, strict=False)
