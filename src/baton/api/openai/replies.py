"""The replies to OpenAI's completion calls, whole and in chunks."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator

from baton.api.errors import Problem
from baton.api.openai.requests import OpenAIBody, StreamOptions
from baton.api.writer import Context, Json, Writer
from baton.core.request import Token
from baton.text.reply import Delta, Reply
from baton.text.scores import by_token_id


class OpenAIWriter(Writer):
    names_events = False
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, context: Context, body: OpenAIBody) -> None:
        super().__init__(context, body)
        self._params = self.generation.replies[0].params
        self._gives_ids, self._names_by_id = bool(body.return_token_ids), bool(body.return_tokens_as_token_ids)
        self._options = body.stream_options or StreamOptions()
        self._header = {"id": f"{self.id_prefix}-{self._uid}", "created": self._created, "model": self._model}

    async def whole(self) -> Json:
        choices = []
        for index, whole in enumerate(await self.generation.collect()):
            choices.append(self._choice(index, whole, streamed=False))
            # With logprobs, all of them at once could stall other streams for seconds.
            await asyncio.sleep(0)
        return {
            **self._header,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        } | self._opening()

    async def events(self) -> AsyncIterator[Json]:
        header, options = {**self._header, "object": self.chunk_object}, self._options
        opening = self._opening()
        async for index, delta in self.generation.deltas():
            chunk, opening = {**header, "choices": [self._choice(index, delta, streamed=True)], **opening}, {}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield chunk
        if options.include_usage:
            yield {**header, "choices": [], "usage": self._usage()}

    def error_event(self, problem: Problem) -> Json:
        return problem.for_openai()

    def _opening(self) -> Json:
        """More fields for the whole reply, or for its first chunk."""
        return {}

    def _choice(self, index: int, delta: Delta, *, streamed: bool) -> Json:
        logprobs = self._logprobs(delta) if self._params.logprobs is not None else None
        finish = "tool_calls" if delta.finish == "stop" and self.generation.replies[index].calls else delta.finish
        content = self._content(index, delta, streamed) | ({"token_ids": delta.token_ids} if self._gives_ids else {})
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}

    def _about_prompt(self, reply: Reply) -> Json:
        fields: Json = {"prompt_token_ids": reply.request.tokens} if self._gives_ids else {}
        if reply.prompt_scores:
            fields["prompt_logprobs"] = [by_token_id(token, self._tokenizer) for token in reply.prompt_scores]
        return fields

    def _content(self, index: int, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        replies = self.generation.replies
        first_choices = replies[:: self._params.n]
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
        if self._names_by_id:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, context: Context, body: OpenAIBody) -> None:
        super().__init__(context, body)
        self._begun: set[int] = set()

    def _content(self, index: int, delta: Delta, streamed: bool) -> Json:
        if index in self._begun:
            return {"text": delta.text}
        self._begun.add(index)
        return {"text": delta.text, **self._about_prompt(self.generation.replies[index])}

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


class ChatWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, context: Context, body: OpenAIBody) -> None:
        super().__init__(context, body)
        # For each choice that has begun, how many calls it has sent.
        self._calls_sent: dict[int, int] = {}

    def _opening(self) -> Json:
        return self._about_prompt(self.generation.replies[0])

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
