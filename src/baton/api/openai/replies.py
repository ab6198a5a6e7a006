"""The replies to OpenAI's completion calls, whole and in chunks."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator

from baton.api.errors import Problem
from baton.api.openai.requests import OpenAIBody, StreamOptions
from baton.api.writer import Context, Json, Writer
from baton.core.request import Token
from baton.text.reply import Delta


class _Writer(Writer):
    names_events = False
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, context: Context, body: OpenAIBody) -> None:
        super().__init__(context, body)
        self._choices_per_prompt = body.n or 1
        self._options = body.stream_options or StreamOptions()
        self._with_logprobs = self.generation.replies[0].request.sampling.top_logprobs is not None
        self._header = {"id": f"{self.id_prefix}-{self._uid}", "created": self._created, "model": self._model}

    async def whole(self) -> Json:
        choices = []
        for index, whole in enumerate(await self.generation.collect()):
            choices.append(self._choice(index, whole, streamed=False))
            # With logprobs, all of them at once could stall other streams for seconds.
            await asyncio.sleep(0)
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[Json]:
        header, options = {**self._header, "object": self.chunk_object}, self._options
        async for index, delta in self.generation.deltas():
            chunk = {**header, "choices": [self._choice(index, delta, streamed=True)]}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield chunk
        if options.include_usage:
            yield {**header, "choices": [], "usage": self._usage()}

    def error_event(self, problem: Problem) -> Json:
        return problem.for_openai()

    def _choice(self, index: int, delta: Delta, *, streamed: bool) -> Json:
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        finish = "tool_calls" if delta.finish == "stop" and self.generation.replies[index].calls else delta.finish
        return {"index": index, **self._content(index, delta, streamed), "logprobs": logprobs, "finish_reason": finish}

    def _content(self, index: int, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        replies = self.generation.replies
        first_choices = replies[:: self._choices_per_prompt]
        prompt_tokens = sum(len(reply.request.tokens) for reply in first_choices)
        completion_tokens = sum(reply.output_tokens for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in first_choices)},
            "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in replies)},
        }

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionWriter(_Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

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

    def __init__(self, context: Context, body: OpenAIBody) -> None:
        super().__init__(context, body)
        # For each choice that has begun, how many calls it has sent.
        self._calls_sent: dict[int, int] = {}

    def _content(self, index: int, delta: Delta, streamed: bool) -> Json:
        message: Json = {} if index in self._calls_sent else {"role": "assistant"}
        sent = self._calls_sent.setdefault(index, 0)
        texts: defaultdict[str, list[str]] = defaultdict(list)
        calls: dict[int, Json] = {}
        arguments: defaultdict[int, list[str]] = defaultdict(list)
        for kind, text, call_id in delta.parts:
            if kind == "call":
                calls[sent] = {"id": call_id, "type": "function", "function": {"name": text, "arguments": ""}}
                sent += 1
            elif kind == "arguments":
                arguments[sent - 1].append(text)
            else:
                texts[kind].append(text)
        for place, pieces in arguments.items():
            calls.setdefault(place, {"function": {}})["function"]["arguments"] = "".join(pieces)
        self._calls_sent[index] = sent
        message["content"] = "".join(texts["content"]) or (None if calls else "")
        if texts["reasoning"]:
            # Clients look for it under either name.
            message["reasoning_content"] = message["reasoning"] = "".join(texts["reasoning"])
        if calls:
            message["tool_calls"] = [
                {"index": place, **call} if streamed else call for place, call in sorted(calls.items())
            ]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            {**self._entry(token.id, token.logprob), "top_logprobs": [self._entry(*top) for top in token.top_logprobs]}
            for token, _ in delta.tokens
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}
