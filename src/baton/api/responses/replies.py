"""The replies of OpenAI's Responses API, whole and as events."""

import itertools
from collections.abc import AsyncIterator, Iterator

import msgspec

from baton.api.errors import Problem
from baton.api.responses.requests import ResponsesBody
from baton.api.writer import Block, Blocks, Change, Context, Json, Writer

_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}
_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ResponsesWriter(Writer):
    def __init__(self, context: Context, body: ResponsesBody) -> None:
        super().__init__(context, body)
        self._body = body
        self._numbers = itertools.count()

    async def whole(self) -> Json:
        (whole,) = await self.generation.collect()
        return self._response(Blocks.of(whole.parts), _status(whole.finish))

    async def events(self) -> AsyncIterator[Json]:
        blocks = Blocks()
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response(blocks, "in_progress"))
        async for _, delta in self.generation.deltas():
            for change in blocks.take(delta.parts):
                for event in self._events_of(change, "completed"):
                    yield event
            if delta.finish:
                status = _status(delta.finish)
                for event in (event for change in blocks.close() for event in self._events_of(change, status)):
                    yield event
                yield self._event(status, response=self._response(blocks, status))

    def error_event(self, problem: Problem) -> Json:
        # The SDK raises only on the nested form.
        nested = problem.for_openai()
        return {**nested["error"], **nested, "type": "error", "sequence_number": next(self._numbers)}

    def keep_alive_event(self) -> Json:
        # Codex counts only events as signs of life, and clients that validate events know no other that says nothing.
        return self._event("in_progress", response=self._response(Blocks(), "in_progress"))

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _events_of(self, change: Change, status: str) -> Iterator[Json]:
        what, block = change
        text_type, is_call = _TEXT_TYPES[block.kind], block.kind == "call"
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        scores: Json = {"logprobs": []} if block.kind == "content" else {}
        if what == "open":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        elif what == "grow":
            yield self._event(f"{text_type}.delta", **place, **scores, delta=block.pieces[-1])
        else:
            whole = {"arguments": block.text, "name": block.name} if is_call else {"text": block.text}
            yield self._event(f"{text_type}.done", **place, **scores, **whole)
            if not is_call:
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, status))

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._uid}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return {
                **item,
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        content = [_part(block)] if block.pieces else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _response(self, blocks: Blocks, status: str) -> Json:
        body, sampling = self._body, self.generation.replies[0].request.sampling
        choice = msgspec.to_builtins(body.tool_choice or "auto")
        return {
            "id": f"resp_{self._uid}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, status if block is blocks[-1] else "completed") for block in blocks],
            "usage": None if status == "in_progress" else self._usage(),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": _without_nulls(choice),
            "tools": body.tools or [],
        }

    def _usage(self) -> Json:
        (reply,) = self.generation.replies
        return {
            "input_tokens": len(reply.request.tokens),
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": len(reply.request.tokens) + reply.output_tokens,
        }


def _status(finish: str | None) -> str:
    return "incomplete" if finish == "length" else "completed"


def _part(block: Block) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
    return {"type": _TEXT_TYPES[block.kind], "text": block.text, **extras}


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
