"""How a model marks its reasoning, and where in its reply a prompt leaves it."""

from typing import NamedTuple


class ReasoningMarkers(NamedTuple):
    opener: str
    closer: str


class Start(NamedTuple):
    # None if the reply cannot reason, or no longer can.
    reasoning: ReasoningMarkers | None = None
    # The prompt has already opened the reasoning.
    in_reasoning: bool = False
    # The prompt holds the first words of the content.
    in_content: bool = False


_KNOWN = (
    ReasoningMarkers("<think>", "</think>"),
    ReasoningMarkers("[THINK]", "[/THINK]"),
    ReasoningMarkers("<|channel>thought", "<channel|>"),
)


def markers_in(template: str) -> ReasoningMarkers | None:
    return next((one for one in _KNOWN if one.closer in template), None)


def start_after(template: str, prompt: str, begun: str = "") -> Start:
    """`begun` is the start of the reply, if the prompt ends with it."""
    markers = markers_in(template)
    if prompt.rstrip().endswith(tuple(one.closer for one in _KNOWN)):
        return Start()
    if not begun.strip():
        return Start(markers, markers is not None and prompt.rstrip().endswith(markers.opener))
    inside = markers is not None and begun.rfind(markers.opener) > begun.rfind(markers.closer)
    return Start(markers if inside else None, inside, not inside)
