"""The replies of Anthropic's Messages API, whole and as events."""

from collections.abc import AsyncIterator

from baton.api.anthropic.requests import MessagesBody
from baton.api.errors import Problem
from baton.api.writer import Block, Blocks, Change, Context, Json, Writer

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(Writer):
    def __init__(self, context: Context, body: MessagesBody) -> None:
        super().__init__(context, body)
        self._only_caches = body.max_tokens == 0

    async def whole(self) -> Json:
        (whole,) = await self.generation.collect()
        blocks = Blocks.of([] if self._only_caches else whole.parts)
        return self._message(list(map(_content, blocks))) | self._ending(whole.finish)

    async def events(self) -> AsyncIterator[Json]:
        blocks, begun = Blocks(), False
        async for _, delta in self.generation.deltas():
            # Not before, because the first token tells how much of the prompt was cached.
            if not begun:
                yield {"type": "message_start", "message": self._message([])}
                begun = True
            for change in blocks.take([] if self._only_caches else delta.parts):
                yield _event(change)
            if delta.finish:
                for change in blocks.close():
                    yield _event(change)
                yield {"type": "message_delta", "delta": self._ending(delta.finish), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_event(self, problem: Problem) -> Json:
        return problem.for_anthropic()

    def keep_alive_event(self) -> Json:
        return {"type": "ping"}

    def _message(self, content: list[Json]) -> Json:
        header = {"id": f"msg_{self._uid}", "type": "message", "role": "assistant", "model": self._model}
        return {**header, "content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self, finish: str | None) -> Json:
        if self._only_caches or finish == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if finish == "abort":
            return {"stop_reason": "pause_turn", "stop_sequence": None}
        (reply,) = self.generation.replies
        reason = "stop_sequence" if reply.met_stop_string else "tool_use" if reply.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.met_stop_string}

    def _usage(self) -> Json:
        (reply,) = self.generation.replies
        return {
            "input_tokens": len(reply.request.tokens) - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._only_caches else reply.output_tokens,
            "output_tokens_details": {"thinking_tokens": 0 if self._only_caches else reply.reasoning_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.object}


def _event(change: Change) -> Json:
    what, block = change
    if what == "open":
        return {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
    if what == "close":
        return {"type": "content_block_stop", "index": block.index}
    kind, field = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: block.pieces[-1]}}
