"""Tokens in and tokens out: vLLM's `/inference/v1/generate`, which prime-rl calls, and TRL's `/generate/`.

Each is a completion in another shape.
"""

import asyncio
from typing import Any

import msgspec

from baton.api.bodies import Call, GeneratingBody
from baton.api.openai.replies import ChatWriter
from baton.api.openai.requests import CompletionBody, StreamOptions
from baton.api.writer import Context, Json, Writer
from baton.core.errors import InvalidRequestError, UnavailableError
from baton.text.conversation import unsupported
from baton.text.reply import Delta
from baton.text.scores import by_token_id


def _as_completion(fields: dict[str, Any], param: str) -> CompletionBody:
    for name, harmless in CompletionBody.UNSUPPORTED.items():
        if fields.get(name) not in (None, *harmless):
            raise unsupported(f"{param}.{name}", param)
    try:
        return msgspec.convert(fields, CompletionBody, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"invalid {param}: {str(error)[:500]}", param) from error


class TokensBody(GeneratingBody, kw_only=True):
    UNSUPPORTED = {"features": ()}  # noqa: RUF012

    token_ids: list[int]
    sampling_params: dict[str, Any] | None = None
    stream_options: StreamOptions | None = None

    def completion(self) -> CompletionBody:
        own = {name: value for name in GeneratingBody.__struct_fields__ if (value := getattr(self, name)) is not None}
        fixed = {"prompt": [], "echo": False, "return_token_ids": True, "return_tokens_as_token_ids": True}
        body = _as_completion(own | (self.sampling_params or {}) | fixed, "sampling_params")
        body.prompt, body.stream, body.stream_options = [self.token_ids], self.stream, self.stream_options
        return body

    def call(self) -> Call:
        """Without `max_tokens`, a rollout runs to the end of the context."""
        return self.completion().call(default_max_tokens=None)


class TokensWriter(ChatWriter):
    id_prefix, whole_object, chunk_object = "gen", "tokens", "tokens.chunk"

    def __init__(self, context: Context, body: TokensBody) -> None:
        super().__init__(context, body.completion())
        self._header["request_id"] = self._header["id"]

    def _content(self, index: int, delta: Delta, streamed: bool) -> Json:
        return {}


class TrlBody(GeneratingBody, kw_only=True):
    UNSUPPORTED = {"images": ([],), "stream": (False,)}  # noqa: RUF012

    prompts: list[str | list[int]]
    n: int | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None
    max_tokens: int | None = None
    # Here a null asks for none.
    logprobs: int | None = 0
    structured_outputs_regex: str | None = None
    generation_kwargs: dict[str, Any] | None = None

    def call(self) -> Call:
        """A trainer's own numbers count, and never the model's generation config."""
        plain = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
        own = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        fixed = {"prompt": self.prompts, "echo": False, "guided_regex": self.structured_outputs_regex}
        return _as_completion(plain | own | (self.generation_kwargs or {}) | fixed, "generation_kwargs").call()


class TrlWriter(Writer):
    async def whole(self) -> Json:
        wholes, replies = await self.generation.collect(), self.generation.replies
        if any(whole.finish == "abort" for whole in wholes):
            raise UnavailableError("a pause cut the replies short, which this route has no field to tell; ask again")
        params = replies[0].params
        answer: Json = {
            "prompt_ids": [reply.request.tokens for reply in replies[:: params.n]],
            "completion_ids": [whole.token_ids for whole in wholes],
        }
        if params.logprobs is None:
            return answer | {"logprobs": None, "logprob_token_ids": None}
        answer |= {"logprobs": [], "logprob_token_ids": []}
        for whole in wholes:
            scores = (by_token_id(one.token, self._tokenizer) or {} for one in whole.tokens)
            ranked = [sorted(one.items(), key=lambda item: item[1].rank) for one in scores]
            answer["logprobs"].append([[score.logprob for _, score in one] for one in ranked])
            answer["logprob_token_ids"].append([[token for token, _ in one] for one in ranked])
            # A rollout has millions of scores, and other streams go on meanwhile.
            await asyncio.sleep(0)
        return answer
