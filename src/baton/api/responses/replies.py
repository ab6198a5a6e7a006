"""The replies of OpenAI's Responses API, whole and as events."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator

import msgspec

from baton.api.errors import CONTEXT_OVERFLOW, Problem
from baton.api.responses.requests import ResponsesBody
from baton.api.responses.tools import SEARCH, Tool, free_text, is_hosted
from baton.api.writer import Block, Blocks, Change, Context, Json, Writer

_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "function": "fc", "custom": "ctc", SEARCH: "tsc"}
_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}


class _Response:
    """What does not depend on a generation, since a stream may fail before it has one."""

    def __init__(self, body: ResponsesBody, model: str) -> None:
        self.uid, self._numbers = uuid.uuid4().hex, itertools.count()
        self.fields: Json = {
            "id": f"resp_{self.uid}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "tool_choice": _without_nulls(msgspec.to_builtins(body.tool_choice or "auto")),
            "tools": [tool for tool in body.tools or [] if not is_hosted(tool)],
            "truncation": body.truncation or "disabled",
        }

    def event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def failure(self, problem: Problem) -> list[Json]:
        """The SDK raises only on the first event, and only on its nested form. Codex reads only the second."""
        nested = problem.for_openai()
        error = {"code": problem.code or ("server_error" if problem.status >= 500 else "invalid_prompt")}
        failed = self.fields | {"status": "failed", "error": error | {"message": problem.message}}
        return [
            {**nested["error"], **nested, "type": "error", "sequence_number": next(self._numbers)},
            self.event("failed", response=failed),
        ]


class ResponsesWriter(Writer):
    def __init__(self, context: Context, body: ResponsesBody) -> None:
        super().__init__(context, body)
        sampling = self.generation.replies[0].request.sampling
        self._response, self._tools = _Response(body, self._model), body.toolbox().tools
        self._response.fields |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        self._event = self._response.event

    @staticmethod
    def refusal_events(problem: Problem, body: ResponsesBody, model: str) -> list[Json]:
        if not (body.stream and problem.code == CONTEXT_OVERFLOW):
            return []
        response = _Response(body, model)
        return [response.event("created", response=response.fields), *response.failure(problem)]

    async def whole(self) -> Json:
        (whole,) = await self.generation.collect()
        return self._finished(Blocks.of(whole.parts), _status(whole.finish))

    async def events(self) -> AsyncIterator[Json]:
        blocks = Blocks()
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response.fields)
        async for _, delta in self.generation.deltas():
            for change in blocks.take(delta.parts):
                for event in self._events_of(change, "completed"):
                    yield event
            if delta.finish:
                status = _status(delta.finish)
                for event in (event for change in blocks.close() for event in self._events_of(change, status)):
                    yield event
                yield self._event(status, response=self._finished(blocks, status))

    def error_events(self, problem: Problem) -> list[Json]:
        return self._response.failure(problem)

    def keep_alive_event(self) -> Json:
        # Codex counts only events as signs of life, and clients that validate events know no other that says nothing.
        return self._event("in_progress", response=self._response.fields)

    def _events_of(self, change: Change, status: str) -> Iterator[Json]:
        what, block = change
        if what == "open":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        yield from (self._call_events if block.kind == "call" else self._text_events)(change, place)
        if what == "close":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, status))

    def _text_events(self, change: Change, place: Json) -> Iterator[Json]:
        what, block = change
        text_type, place = _TEXT_TYPES[block.kind], place | {"content_index": 0}
        scores: Json = {"logprobs": []} if block.kind == "content" else {}
        if what == "open":
            yield self._event("content_part.added", **place, part=_part(block))
        elif what == "grow":
            yield self._event(f"{text_type}.delta", **place, **scores, delta=block.pieces[-1])
        else:
            yield self._event(f"{text_type}.done", **place, **scores, text=block.text)
            yield self._event("content_part.done", **place, part=_part(block))

    def _call_events(self, change: Change, place: Json) -> Iterator[Json]:
        what, block = change
        tool = self._tool(block)
        if (tool.kind, what) == ("function", "grow"):
            yield self._event("function_call_arguments.delta", **place, delta=block.pieces[-1])
        elif (tool.kind, what) == ("function", "close"):
            yield self._event("function_call_arguments.done", **place, arguments=block.text, name=tool.name)
        elif (tool.kind, what) == ("custom", "close"):
            yield self._event("custom_tool_call_input.delta", **place, delta=(text := free_text(block.text)))
            yield self._event("custom_tool_call_input.done", **place, input=text)

    def _tool(self, call: Block) -> Tool:
        return self._tools.get(call.name) or Tool("function", call.name, None, {})

    def _item_id(self, block: Block) -> str:
        kind = self._tool(block).kind if block.kind == "call" else block.kind
        return f"{_ID_PREFIXES[kind]}_{self._response.uid}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | _call(block, self._tool(block))
        content = [_part(block)] if block.pieces else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _finished(self, blocks: Blocks, status: str) -> Json:
        return self._response.fields | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, status if block is blocks[-1] else "completed") for block in blocks],
            "usage": self._usage(),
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
    return "incomplete" if finish in ("length", "abort") else "completed"


def _part(block: Block) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
    return {"type": _TEXT_TYPES[block.kind], "text": block.text, **extras}


def _call(block: Block, tool: Tool) -> Json:
    if tool.kind == SEARCH:
        return {"type": "tool_search_call", "call_id": block.call_id, "execution": "client", "arguments": block.object}
    named = {"call_id": block.call_id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": free_text(block.text)}
    return {"type": "function_call", **named, "arguments": block.text}


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
