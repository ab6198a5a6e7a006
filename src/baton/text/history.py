"""Rewrites a history that the API allows, but that the chat template refuses or shows only in part.

No rewrite loses any text or call.
"""

import json
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

History = list[dict[str, Any]]
Rewrite = Callable[[History], History]
_SYSTEM_ROLES = "system", "developer"


def rewritings(messages: History) -> Iterator[History]:
    """For a history that is refused. Each goes further than the one before."""
    for rewrite in (_merge_turns, _later_system_as_user, _fold_into_results, one_call_per_turn, _system_as_user):
        if (rewritten := rewrite(messages)) != messages:
            yield (messages := rewritten)


def repairs() -> list[Rewrite]:
    """For a history of which some text is left out, the mildest first. Each works by itself."""
    return [
        _one_system_turn,
        _later_system_as_user,
        _system_as_user,
        _merge_turns,
        remarks_before_calls,
        _remarks_into_results,
        _tools_as_text,
    ]


def spellings(messages: History) -> Iterator[History]:
    """As it is, and then for templates that take past arguments only as objects, or only as text."""
    yield messages
    for respell in (as_object, as_text):
        respelt = [_with_arguments(message, respell) if message.get("tool_calls") else message for message in messages]
        if respelt != messages:
            yield respelt


def without(message: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name != key}


def with_results_as(role: str, messages: History) -> History:
    return [message | {"role": role} if message["role"] == "tool" else message for message in messages]


def with_system_turn(messages: History) -> History:
    return messages if _leading_system_turns(messages) else [{"role": "system", "content": ""}, *messages]


def with_instructions(messages: History, text: str) -> History:
    system, *rest = with_system_turn(messages)
    return [system | {"content": f"{system['content']}\n\n{text}".lstrip()}, *rest]


def _with_arguments(message: dict[str, Any], respell: Callable[[Any], Any]) -> dict[str, Any]:
    calls = [
        call | {"function": call["function"] | {"arguments": respell(call["function"].get("arguments", {}))}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def as_object(arguments: Any) -> dict[str, Any]:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _merge_turns(messages: History) -> History:
    """For templates in which roles must alternate."""
    merged: History = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        merged += run if role == "tool" else [_joined(run)]
    return merged


def _one_system_turn(messages: History) -> History:
    """For templates that show only the first or the last of the system turns at the start."""
    count = _leading_system_turns(messages)
    return [_joined(messages[:count]) | {"role": "system"}, *messages[count:]] if count > 1 else messages


def _later_system_as_user(messages: History) -> History:
    """The text stays in its place, so that the prefix before it stays cached."""
    count = _leading_system_turns(messages)
    return messages[:count] + _system_as_user(messages[count:])


def later_system_in_place(messages: History) -> History:
    """Each joins the result or the user's text before it. As a turn of the user's, it would end a run of reasoning."""
    count = _leading_system_turns(messages)
    runs = [[message] for message in messages[:count]]
    for message in messages[count:]:
        if message["role"] not in _SYSTEM_ROLES:
            runs.append([message])
        elif runs[-1][0]["role"] in ("user", "tool"):
            runs[-1].append(message)
        else:
            runs.append([message | {"role": "user"}])
    return list(map(_joined, runs))


def _system_as_user(messages: History) -> History:
    if not any(message["role"] in _SYSTEM_ROLES for message in messages):
        return messages
    return _merge_turns([one | {"role": "user"} if one["role"] in _SYSTEM_ROLES else one for one in messages])


def remarks_before_calls(messages: History) -> History:
    """For templates that show a turn's calls in place of its text."""
    split: History = []
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            split.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        split.append(message)
    return split


def _remarks_into_results(messages: History) -> History:
    """For those of them that allow no second turn of the assistant's."""
    moved: History = []
    for message in messages:
        if message["role"] == "tool" and moved and moved[-1].get("tool_calls"):
            message = message | {"content": _joined([moved[-1], message])["content"]}
            moved[-1] = moved[-1] | {"content": ""}
        moved.append(message)
    return moved


def _tools_as_text(messages: History) -> History:
    """For templates that know no results. A call is written as Baton reads it from such a model."""

    def in_text(message: dict[str, Any]) -> dict[str, Any]:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
        role = "user" if message["role"] == "tool" else message["role"]
        return {"role": role, "content": "\n".join(filter(None, [message["content"], *calls]))}

    return _merge_turns([in_text(one) if one["role"] == "tool" or "tool_calls" in one else one for one in messages])


def _leading_system_turns(messages: History) -> int:
    return next((index for index, one in enumerate(messages) if one["role"] not in _SYSTEM_ROLES), len(messages))


def _fold_into_results(messages: History) -> History:
    """For templates in which only the assistant may speak after a tool."""
    folded: History = []
    for message in messages:
        follows_result = folded and (folded[-1]["role"], message["role"]) == ("tool", "user")
        folded.append(_joined([folded.pop(), message]) if follows_result else message)
    return folded


def one_call_per_turn(messages: History) -> History:
    """For templates that take or show only one. Each call is then followed by its own result."""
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
