"""Calls in which each argument stands between tags: a string as it is, and any other value as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.text.calls.shared.format import CallFormat, Wanted
from baton.text.calls.shared.literals import literal_as_json
from baton.text.calls.shared.reader import Reader
from baton.text.calls.shared.shapes import KEYWORDS, Shape
from baton.text.calls.shared.strings import unescaped
from baton.text.calls.shared.types import BEGINNINGS, JSON_SPACES, ArgumentTypes, ValueType, quoted
from baton.text.calls.shared.values import Values
from baton.text.conversation import Tool
from baton.text.lark import Lark, literal
from baton.text.scanner import Reading, Take

# Longer than any word that is not a string.
_UNDECIDED_CHARACTERS = 8


@dataclass(frozen=True)
class TaggedCalls(CallFormat):
    """A call is `call_opener NAME name_closer`, its arguments and `call_closer`, with `spacing` between them all.

    An argument is `key_opener KEY key_closer value_opener VALUE value_closer`.
    """

    arguments_are_json = False

    call_opener: str = ""
    name_closer: str = ""
    key_opener: str = ""
    key_closer: str = ""
    value_opener: str = ""
    value_closer: str = ""
    call_closer: str = ""
    spacing: str = "\n"
    # On either side of a value, and no part of it.
    padding: str = ""

    @property
    def run_ending(self) -> str:
        """It ends a value too, because models forget the last one's closer."""
        return self.call_closer and self.spacing + self.call_closer + self.after + self.closer

    def read_call(self, reader: Reader) -> Reading[bool]:
        if (yield from reader.skip_after_spaces(self.call_opener)) != self.call_opener:
            return False
        followers = (self.name_closer,) if self.name_closer else ("\n", self.key_opener, self.closer)
        name = yield from reader.name(*followers)
        if not name or (yield from reader.skip_after_spaces(self.name_closer)) != self.name_closer:
            return False
        # A call is told from talk of one by what follows its name.
        yield from reader.spaces()
        look = reader.nearly_ahead if self.name_closer else reader.ahead
        if not (yield from look(self.key_opener, self.call_closer, self.closer)):
            return False
        types, separator = reader.begin_call(name), ""
        reader.arguments("{")
        while (yield from reader.skip_after_spaces(self.key_opener)):
            key = yield from reader.text_until(self.key_closer)
            if not (yield from reader.skip(self.key_closer)):
                break
            reader.arguments(f"{separator}{quoted(key)}: ")
            if self.value_opener:
                yield from reader.skip_ending(self.value_opener)
            yield from reader.skip(self.padding)
            yield from self._read_value(reader, types.of(key))
            separator = ", "
        is_closed = yield from reader.ahead(self.call_closer, self.closer)
        if not is_closed and (yield from reader.nearly_ahead(self.key_opener, self.call_closer, self.closer)):
            yield from reader.text_until()
        yield from reader.skip(self.call_closer)
        if is_closed or not (yield from reader.is_cut_within(0)):
            reader.arguments("}")
        return True

    def call_rule(self, lark: Lark, tool: Tool, wanted: Wanted) -> str:
        return f"{lark.text(self.call_opener)} {self.named_rule(lark, tool)}"

    def named_rule(self, lark: Lark, tool: Tool) -> str:
        values = _TaggedValues(lark, tool, self)
        head = lark.text(tool.name + self.name_closer + self.spacing)
        return f"{head} {values.arguments(values.argument, '')} {lark.text(self.call_closer)}"

    def _read_value(self, reader: Reader, kind: ValueType) -> Reading[None]:
        value = _Value(kind, reader.arguments)
        closers = self.padding + self.value_closer, self.value_closer
        while (yield from reader.until((*closers, self.run_ending), value.add)):
            if not (closer := (yield from reader.skip(*closers))):
                break
            # Nothing is escaped, so a closer counts only where something may follow it.
            spaces = yield from reader.spaces()
            if (yield from reader.nearly_ahead(self.key_opener, self.call_closer, self.closer)):
                break
            value.add(closer + spaces)
        else:
            if reader.cut_short:
                return
        value.close()


class _Value:
    """Passes a string on as it comes, from when it is known to be one."""

    def __init__(self, kind: ValueType, take: Take) -> None:
        self._kind, self._take = kind, take
        self._held: list[str] | None = []
        self._head = ""

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
            self._head = (self._head + text).lstrip(JSON_SPACES)[:_UNDECIDED_CHARACTERS]
            rivals = self._kind.other_beginnings
            if "string" not in self._kind.types or any(one.startswith(self._head[: len(one)]) for one in rivals):
                return
            text, self._held = "".join(self._held), None
            self._take('"')
        self._take(quoted(text)[1:-1])

    def close(self) -> None:
        if self._held is None:
            self._take('"')
            return
        text = "".join(self._held)
        written = self._kind.as_json(text)
        if written is None and "string" not in self._kind.types:
            written = literal_as_json(text)
        self._take(written or quoted(text))


class _TaggedValues(Values):
    def __init__(self, lark: Lark, tool: Tool, tags: TaggedCalls) -> None:
        super().__init__(lark, tool)
        self._tags, self._types = tags, ArgumentTypes(tool.parameters or {})

    def argument(self, name: str | None, key: str, schemas: list[Any]) -> str | None:
        tags, lark = self._tags, self.lark
        if name is not None and tags.key_closer in name:
            raise self.refusal(f"the name of its argument {name!r} has {tags.key_closer!r} in it")
        values = list(self._closed_values(self.shapes(schemas), self._types.of(name)))
        opening = (tags.value_opener and tags.spacing + tags.value_opener) + tags.padding
        head = f"{lark.enclosed(tags.key_opener, key, tags.key_closer)} {lark.text(opening)}"
        return f"{head} {lark.either(values)} {lark.text(tags.spacing)}" if values else None

    def _closed_values(self, found: list[Shape], read_as: ValueType) -> Iterator[str]:
        tags, lark = self._tags, self.lark
        closer = tags.padding + tags.value_closer
        markers = tuple(filter(None, (tags.value_closer, tags.run_ending.strip())))
        # A string must not be read as a value of another type, unless any value of that type will do.
        unrestricted = {kind for shape in found for kind in shape.types if _allows_any(shape, kind)}
        rivals = {one for kind in read_as.types - unrestricted - {"string"} for one in BEGINNINGS[kind]}
        free_text = lark.text_without(*markers)
        if rivals:
            free_text += rf" & ~(/[ \t\r\n]*/ ({' | '.join(map(literal, sorted(rivals)))}) TEXT)"
        for shape in found:
            for kind in sorted(shape.types):
                if kind in ("string", "null", "boolean"):
                    text = unescaped(shape, free_text, *markers) if kind == "string" else self.words(shape, kind, True)
                    yield from [lark.enclosed("", text, closer)] if text else []
                elif value := self.of_type(shape, kind):
                    yield f"{value} {lark.text(closer)}"


def _allows_any(shape: Shape, kind: str) -> bool:
    return kind == "null" or (shape.constants is None and not any(map(shape.every, KEYWORDS[kind])))
