"""Rewrites a history that the chat template refuses, although the API that it came through allows it."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

History = list[dict[str, Any]]


def rewritings(messages: History) -> Iterator[History]:
    """Each goes further than the one before, and none loses any text or call."""
    for rewrite in (_merge_turns, _fold_into_results, _one_call_per_turn):
        if (rewritten := rewrite(messages)) != messages:
            yield (messages := rewritten)


def _merge_turns(messages: History) -> History:
    """For templates in which roles must alternate."""
    merged: History = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        merged += run if role == "tool" else [_joined(run)]
    return merged


def _fold_into_results(messages: History) -> History:
    """For templates in which only the assistant may speak after a tool."""
    folded: History = []
    for message in messages:
        follows_result = folded and (folded[-1]["role"], message["role"]) == ("tool", "user")
        folded.append(_joined([folded.pop(), message]) if follows_result else message)
    return folded


def _one_call_per_turn(messages: History) -> History:
    """Llama 3's limit. Each call is then followed by its own result."""
    split: History = []
    later_calls: dict[str, list[dict[str, Any]]] = {}

    def turns(calls: list[dict[str, Any]]) -> History:
        return [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]

    for message in messages:
        if message["role"] == "tool":
            split += turns(later_calls.pop(message.get("tool_call_id", ""), []))
        else:
            split += turns([call for calls in later_calls.values() for call in calls])
            later_calls.clear()
        for call in (calls := message.get("tool_calls", []))[1:]:
            later_calls.setdefault(call["id"], []).append(call)
        split.append({**message, "tool_calls": calls[:1]} if calls else message)
    return split + turns([call for calls in later_calls.values() for call in calls])


def _joined(run: History) -> dict[str, Any]:
    joined = dict(run[0])
    for name in ("content", "reasoning_content"):
        if text := "\n\n".join(message[name] for message in run if message.get(name)):
            joined[name] = text
    if calls := [call for message in run for call in message.get("tool_calls", [])]:
        joined["tool_calls"] = calls
    return joined
