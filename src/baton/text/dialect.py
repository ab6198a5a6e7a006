"""How a model writes tool calls and reasoning, as told by its chat template."""

from __future__ import annotations

import hashlib
import re
import secrets
from dataclasses import dataclass
from typing import NamedTuple

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., "arguments": {...}}` between the markers. With no opener, it is the whole reply."""

    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    # All calls stand in one JSON list.
    listed: bool = False
    # If set, a call is its bare name, this marker, and its arguments.
    name_end: str = ""
    # Mistral's templates refuse any id but nine letters and digits.
    short_ids: bool = False

    def new_id(self) -> str:
        return self.spell_id(f"call_{secrets.token_hex(12)}")

    def spell_id(self, given: str) -> str:
        if not self.short_ids or _SHORT_ID.fullmatch(given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


# Any model can be held to this one by a grammar.
PLAIN_JSON = CallFormat()
CALL_ID_MARKER = "[CALL_ID]"
# By what the template must contain. The first match counts.
_CALL_FORMATS = {
    # Calls in XML, which share Hermes' markers.
    "<function=": PLAIN_JSON,
    "<tool_call>": CallFormat("<tool_call>", "</tool_call>"),
    "<|tool_call|>": CallFormat("<|tool_call|>", listed=True),
    "[ARGS]": CallFormat("[TOOL_CALLS]", name_end="[ARGS]", short_ids=True),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", listed=True, short_ids=True),
    '"parameters":': CallFormat(arguments_key="parameters"),
}


class ReasoningMarkers(NamedTuple):
    opener: str
    closer: str


_REASONING_MARKERS = ReasoningMarkers("<think>", "</think>"), ReasoningMarkers("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class Layout:
    """What one reply may be made of, besides its content."""

    reasoning: ReasoningMarkers | None = None
    # The prompt has already opened the reasoning.
    starts_in_reasoning: bool = False
    calls: CallFormat = PLAIN_JSON
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True
    # The prompt holds the first words of the content.
    continues_content: bool = False

    @property
    def markers(self) -> set[str]:
        """The parser must see these, even where they are special tokens."""
        calls = self.calls.opener, self.calls.closer, self.calls.name_end, CALL_ID_MARKER
        return {*(self.reasoning or ()), *(calls if self.tool_names else ())} - {""}


def call_format(template: str) -> CallFormat:
    template = template.replace('\\"', '"')
    return next((found for sign, found in _CALL_FORMATS.items() if sign in template), PLAIN_JSON)


def ends_reasoning(text: str) -> bool:
    return text.rstrip().endswith(tuple(markers.closer for markers in _REASONING_MARKERS))


def reasoning_after(template: str, prompt: str, begun: str = "") -> tuple[ReasoningMarkers | None, bool]:
    """The markers, if the reply to this prompt may reason, and whether it begins inside them.

    `begun` is the start of the reply, if the prompt ends with it.
    """
    markers = next((one for one in _REASONING_MARKERS if one.closer in template), None)
    if markers is None or ends_reasoning(prompt):
        return None, False
    if not begun.strip():
        return markers, prompt.rstrip().endswith(markers.opener)
    inside = begun.rfind(markers.opener) > begun.rfind(markers.closer)
    return markers if inside else None, inside
