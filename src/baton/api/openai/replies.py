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
    streamed_field = "text"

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
        # Most chunks differ only in their text. Each is encoded before the next is asked for, so one serves for all.
        choice: Json = {"index": 0, self.streamed_field: None, "logprobs": None, "finish_reason": None}
        usual = {**header, "choices": [choice], **({"usage": None} if options.include_usage else {})}
        is_plain = self._params.logprobs is None and not (self._gives_ids or options.continuous_usage_stats)
        async for index, delta in self.generation.deltas():
            if is_plain and not delta.finish and (text := self._only_text(index, delta)) is not None:
                choice["index"], choice[self.streamed_field] = index, text
                yield usual
                continue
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

    def _only_text(self, index: int, delta: Delta) -> Json | str | None:
        """A quick way to what `_content` would stream, if that is the `streamed_field` alone."""
        return None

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

    def _only_text(self, index: int, delta: Delta) -> str | None:
        return delta.text if index in self._begun else None

    def _logprobs(self, delta: Delta) -> Json:
        tokens = [placed.token for placed in delta.tokens]
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(self._alternatives, tokens)),
            "text_offset": [placed.text_offset for placed in delta.tokens],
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
    streamed_field = "delta"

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

    def _only_text(self, index: int, delta: Delta) -> Json | None:
        if len(delta.parts) != 1 or index not in self._calls_sent:
            return None
        kind, text, _ = delta.parts[0]
        if kind == "reasoning":
            return {"content": "", "reasoning_content": text, "reasoning": text}
        return {"content": text} if kind == "content" else None

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            {**self._entry(token.id, token.logprob), "top_logprobs": [self._entry(*top) for top in token.top_logprobs]}
            for token in (placed.token for placed in delta.tokens)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}
