"""What all formats of tool call have in common: reasoning, then text with runs of calls in it."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, NamedTuple

from baton.text.calls.shared.reader import Reader
from baton.text.conversation import Tool
from baton.text.history import History, without
from baton.text.lark import MARKER, Lark
from baton.text.reasoning import Start
from baton.text.scanner import Reading
from baton.text.schemas import schema_rule

_LONGEST_MARKER_CHARACTERS = 32


class Chat(NamedTuple):
    """What a template is given."""

    messages: History
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


class Wanted(NamedTuple):
    """What a grammar allows."""

    tools: Sequence[Tool]
    required: bool
    parallel: bool
    # The rule for a reply that is no call. Without one, it is any text.
    answer: str | None = None
    answer_is_json: bool = False


@dataclass(frozen=True)
class CallFormat:
    """A run is `opener before CALL between CALL ... after closer`, and runs stand `gap` apart.

    A format keeps every marker in a field, where `markers` finds it.
    """

    arguments_are_json: ClassVar[bool] = True
    # Even an answer is written in it, so no other format can stand in.
    frames_all_replies: ClassVar[bool] = False

    opener: str = ""
    before: str = ""
    # None if a run has just one call.
    between: str | None = None
    after: str = ""
    closer: str = ""
    gap: str = ""
    # What may stand before the first run and after the last.
    margin: str = ""
    # What models write in the opener's place.
    stray_opener: str = ""
    # What a reply may begin with, and is no part of it.
    lead: str = ""
    # These end a reply, whether or not the model's config counts them as EOS.
    ends: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        """Where a run may begin, within the content."""
        return self.opener, self.stray_opener

    def markers(self, *, with_tools: bool) -> set[str]:
        fields = astuple(self) if with_tools else ()
        return {marker for text in fields if isinstance(text, str) for marker in MARKER.findall(text)}

    def new_id(self, name: str, earlier_calls: int) -> str:
        return f"call_{secrets.token_hex(12)}"

    def adapt(self, chat: Chat, template: str) -> Chat:
        """Puts things where this family's templates look for them."""
        return chat

    def with_calls_in_text(self, chat: Chat, spell_call: Callable[[dict[str, Any]], str]) -> Chat:
        """For templates that have no place for past calls, and expect them as the model wrote them."""

        def spelt(message: dict[str, Any]) -> dict[str, Any]:
            calls = [spell_call(call["function"]) for call in message["tool_calls"]]
            runs = calls if self.between is None else [self.between.join(calls)]
            text = self.gap.join(f"{self.opener}{self.before}{run}{self.after}{self.closer}" for run in runs)
            return without(message, "tool_calls") | {"content": message["content"] + text}

        return chat._replace(messages=[spelt(one) if one.get("tool_calls") else one for one in chat.messages])

    def complete_prompt(self, text: str) -> str:
        """For a rendered chat that is to be answered."""
        return text

    def read_call(self, reader: Reader) -> Reading[bool]:
        """Returns whether it began one."""
        raise NotImplementedError

    def call_rule(self, lark: Lark, tool: Tool, wanted: Wanted) -> str:
        raise NotImplementedError

    def read_reply(self, reader: Reader, start: Start) -> Reading[None]:
        yield from reader.skip("" if start.in_content else self.lead)
        if start.reasoning:
            spaces = yield from reader.spaces()
            if (yield from reader.skip(start.reasoning.opener)) or start.in_reasoning:
                reader.in_reasoning = True
                yield from reader.spaces()
                yield from reader.trimmed_until((start.reasoning.closer,), reader.reasoning)
                yield from reader.skip(start.reasoning.closer)
                reader.in_reasoning = False
                yield from reader.spaces()
            else:
                reader.put_back(spaces)
        if reader.tools and not self.opener:
            yield from self._read_run(reader, "")
        openers = self.openers if reader.tools else ()
        while (held := (yield from reader.trimmed_until(openers, reader.content))) is not None:
            yield from self._read_run(reader, held)

    def read_opening(self, reader: Reader) -> Reading[None]:
        yield from reader.skip(self.opener, self.stray_opener)
        yield from reader.skip_after_spaces(self.before.strip())

    def read_closing(self, reader: Reader) -> Reading[None]:
        yield from reader.skip_ending(self.after.strip())
        yield from reader.skip_ending(self.closer)

    def another_follows(self, reader: Reader) -> Reading[bool]:
        if self.between is None:
            return False
        yield from reader.skip_after_spaces(self.between.strip())
        yield from reader.spaces()
        return not (yield from reader.nearly_ahead(self.after.strip(), self.closer))

    def reply_rule(self, lark: Lark, start: Start, wanted: Wanted) -> str:
        margin = self.margin and f"{lark.text(self.margin)}?"
        if wanted.required:
            body = f"{margin} {self._runs_rule(lark, wanted)} {margin}"
        elif wanted.answer:
            body = f"{wanted.answer} | {self._runs_rule(lark, wanted)}" if wanted.tools else wanted.answer
        else:
            body = self.text_or_calls_rule(lark, wanted)
        body = lark.rule(body)
        if markers := start.reasoning:
            thought = rf"{lark.text_through(markers.closer)} /\n{{1,2}}/?"
            body = f"{thought} {body}" if start.in_reasoning else f"({lark.text(markers.opener)} {thought})? {body}"
        return f"{lark.text(self.lead)}? {body}" if self.lead and not start.in_content else body

    def text_or_calls_rule(self, lark: Lark, wanted: Wanted) -> str:
        runs = [f"{lark.text_through(self.opener)} {self.run_rule(lark, wanted)}"]
        if self.stray_opener:
            runs.append(f"{lark.text_through(self.stray_opener)} {self.stray_run_rule(lark, wanted)}")
        return f"{lark.either(runs)}* TEXT" if self._repeats(wanted) else f"{lark.either(runs)} | TEXT"

    def run_rule(self, lark: Lark, wanted: Wanted) -> str:
        """From after the opener."""
        call = lark.either(self.call_rule(lark, tool, wanted) for tool in wanted.tools)
        more = f"({lark.text(self.between)} {call})*" if wanted.parallel and self.between is not None else ""
        return lark.rule(f"{self.before_rule(lark)} {call} {more} {lark.text(self.after + self.closer)}")

    def before_rule(self, lark: Lark) -> str:
        return lark.text(self.before)

    def stray_run_rule(self, lark: Lark, wanted: Wanted) -> str:
        return self.run_rule(lark, wanted)

    def _read_run(self, reader: Reader, spaces: str) -> Reading[None]:
        """What only looks like a call is content after all, with the spaces that led up to it."""
        reader.mark()
        yield from self.read_opening(reader)
        while (yield from self.read_call(reader)):
            if not (yield from self.another_follows(reader)):
                yield from self.read_closing(reader)
                yield from reader.spaces()
                return
            reader.mark()
            spaces = ""
        text = reader.unmark()
        # The start of one more call, where the reply was cut, is of no use to anyone.
        if reader.calls and (yield from reader.is_cut_within(_LONGEST_MARKER_CHARACTERS)):
            yield from reader.text_until()
        else:
            reader.content(spaces + text)

    def _runs_rule(self, lark: Lark, wanted: Wanted) -> str:
        run = f"{lark.text(self.opener)} {self.run_rule(lark, wanted)}"
        return f"{run} ({lark.text(self.gap)} {run})*" if self._repeats(wanted) else run

    def _repeats(self, wanted: Wanted) -> bool:
        return wanted.parallel and bool(self.opener) and self.between is None


def json_arguments_rule(lark: Lark, tool: Tool) -> str:
    return lark.rule(schema_rule(tool.argument_schema, "tools", best_effort=not tool.strict))
