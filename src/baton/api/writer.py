"""What the replies of all APIs share."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from baton.api.errors import Problem
from baton.api.generation import Generation
from baton.text.calls.shared.reader import Part
from baton.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Context(NamedTuple):
    generation: Generation
    tokenizer: Tokenizer
    model: str


class Writer:
    # Whether an event is sent under its type's name. Otherwise a stream ends with [DONE].
    names_events = True

    def __init__(self, context: Context, body: Any) -> None:
        self.generation, self._tokenizer, self._model = context
        self._created = int(time.time())
        self._uid = uuid.uuid4().hex

    async def whole(self) -> Json:
        raise NotImplementedError

    def events(self) -> AsyncIterator[Json]:
        raise NotImplementedError

    def error_event(self, problem: Problem) -> Json:
        raise NotImplementedError

    def error_events(self, problem: Problem) -> list[Json]:
        """They end a stream that has failed."""
        return [self.error_event(problem)]

    @staticmethod
    def refusal_events(problem: Problem, body: Any, model: str) -> list[Json]:
        """For a refusal that clients recognise only in a stream. Any other gets its HTTP status."""
        return []

    def keep_alive_event(self) -> Json | None:
        """What a silent stream sends. With None, it sends a comment."""
        return None


@dataclass
class Block:
    """A run of reasoning, a run of content, or one call with its arguments as the text."""

    index: int
    kind: str
    name: str
    call_id: str
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def object(self) -> Json:
        """A call's arguments, where they have to be an object even if the call was cut short."""
        try:
            return msgspec.json.decode(self.text, type=Json)
        except (msgspec.DecodeError, RecursionError):
            return {}


Change = tuple[Literal["open", "grow", "close"], Block]


class Blocks(list[Block]):
    def take(self, parts: Iterable[Part]) -> Iterable[Change]:
        """Lazy, so that each change is seen before the next is made."""
        for part in parts:
            if part.kind == "call" or (part.kind != "arguments" and (not self or self[-1].kind != part.kind)):
                yield from self.close()
                self.append(Block(len(self), part.kind, part.text, part.call_id))
                yield "open", self[-1]
            if part.kind != "call":
                self[-1].pieces.append(part.text)
                yield "grow", self[-1]

    def close(self) -> Iterable[Change]:
        return [("close", self[-1])] if self else []

    @staticmethod
    def of(parts: Iterable[Part]) -> "Blocks":
        blocks = Blocks()
        list(blocks.take(parts))
        return blocks
