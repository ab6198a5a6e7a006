"""The replies to OpenAI's completion calls, whole and in chunks."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from baton.api.generation import Generation
from baton.core.request import Token
from baton.text.reply import Delta
from baton.text.tokenizer import Tokenizer

Json = dict[str, Any]


class _Writer:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, tokenizer: Tokenizer, model: str, choices_per_prompt: int) -> None:
        self._generation = generation
        self._tokenizer = tokenizer
        self._choices_per_prompt = choices_per_prompt
        self._with_logprobs = generation.replies[0].request.sampling.top_logprobs is not None
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        wholes = await self._generation.collect()
        choices = [self._choice(index, whole, streamed=False) for index, whole in enumerate(wholes)]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def chunks(self, include_usage: bool) -> AsyncIterator[Json]:
        header = {**self._header, "object": self.chunk_object, **({"usage": None} if include_usage else {})}
        async for index, delta in self._generation.deltas():
            yield {**header, "choices": [self._choice(index, delta, streamed=True)]}
        if include_usage:
            yield {**header, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, delta: Delta, *, streamed: bool) -> Json:
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        content = self._content(index, delta.text, streamed)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": delta.finish}

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        replies = self._generation.replies
        first_choices = replies[:: self._choices_per_prompt]
        prompt_tokens = sum(len(reply.request.tokens) for reply in first_choices)
        completion_tokens = sum(reply.output_tokens for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in first_choices)},
        }

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionWriter(_Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [self._name(token.id) for token, _ in delta.tokens],
            "token_logprobs": [token.logprob for token, _ in delta.tokens],
            "top_logprobs": [self._alternatives(token) for token, _ in delta.tokens],
            "text_offset": [offset for _, offset in delta.tokens],
        }

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        """The chosen token is always listed. Of two that are spelt alike, the likelier one stands."""
        if token.logprob is None:
            return None
        alternatives: dict[str, float] = {}
        for other, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            alternatives.setdefault(self._name(other), logprob)
        return alternatives


class ChatWriter(_Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, generation: Generation, tokenizer: Tokenizer, model: str, choices_per_prompt: int) -> None:
        super().__init__(generation, tokenizer, model, choices_per_prompt)
        self._begun: set[int] = set()

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        message = {"content": text} if index in self._begun else {"role": "assistant", "content": text}
        self._begun.add(index)
        return {"delta" if streamed else "message": message}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            {**self._entry(token.id, token.logprob), "top_logprobs": [self._entry(*top) for top in token.top_logprobs]}
            for token, _ in delta.tokens
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}
