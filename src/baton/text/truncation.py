"""Makes a prompt fit: by cutting its tokens, or by dropping a chat's oldest turns."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Literal

import msgspec

from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.text.abandoning import stop_if_abandoned
from baton.text.conversation import Conversation, Message
from baton.text.prompts import Prompt, Prompter
from baton.text.reasoning import Start
from baton.text.tokenizer import Tokenizer

Source = str | list[int] | Conversation
# A longer text is tokenised only as far as needed, since that takes over 100 bytes of memory a character.
_FIRST_CHARACTERS = 1 << 16
_MAX_MESSAGES = 65_536
_INSTRUCTING, _RESULTS = ("system", "developer"), ("tool", "function")


def prompt_for(prompter: Prompter, source: Source, params: SamplingParams, add_special_tokens: bool = True) -> Prompt:
    """With no more tokens than `truncate_prompt_tokens`."""
    if params.truncate_prompt_tokens is None:
        if isinstance(source, Conversation):
            return prompter.chat_prompt(source)
        return prompter.prompt(source, add_special_tokens)
    most, side = _most_tokens(prompter, params), params.truncation_side or "left"
    if isinstance(source, list):
        return prompter.prompt(_cut(source, most, side))
    if isinstance(source, str):
        before, after = prompter.tokenizer.frame() if add_special_tokens else ([], [])
        tokens, is_whole = _encode_some(prompter.tokenizer, source, most - len(before + after), side)
        return prompter.prompt((before + tokens + after)[:most])._replace(text=source if is_whole else None)
    _check_message_count(source)
    text, layout, calling = prompter.render(source)
    tokens, is_whole = _encode_some(prompter.tokenizer, text, most, side)
    if is_whole:
        return prompter.chat_prompt(source)
    if side == "right":
        layout = dataclasses.replace(layout, start=Start(layout.start.reasoning))
    return prompter.prompt(tokens)._replace(layout=layout, calling=calling)


def newest_turns(prompter: Prompter, conversation: Conversation, reply_tokens: int) -> Prompt:
    """Drops the oldest turns until there is room for the reply. The last turn stays, whether or not it fits."""
    _check_message_count(conversation)
    messages, most = conversation.messages, min(prompter.context_tokens, prompter.cache_tokens) - reply_tokens
    cuts = _cuts(messages)

    @functools.lru_cache(2)
    def prompt_from(place: int) -> Prompt:
        stop_if_abandoned()
        return prompter.chat_prompt(msgspec.structs.replace(conversation, messages=_kept(messages, cuts[place])))

    def fits(place: int) -> bool:
        try:
            return len(prompt_from(place).tokens) <= most
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    if len(cuts) == 1 or fits(0):
        return prompt_from(0)
    # From the end in growing steps, so that what is tried goes by the context, and not by the history.
    last, step = len(cuts) - 1, 1
    while step < last and fits(last - step):
        step *= 2
    first = bisect.bisect_left(range(last), True, max(1, last - step + 1), last - step // 2, key=fits)
    steady = _steady(messages, cuts, first)
    return prompt_from(steady if fits(steady) else first)


def _most_tokens(prompter: Prompter, params: SamplingParams) -> int:
    most, context = params.truncate_prompt_tokens or -1, prompter.context_tokens
    if most > context:
        problem = f"truncate_prompt_tokens is {most}, but the context has only {context} tokens (--max-model-len)"
        raise InvalidRequestError(problem, "truncate_prompt_tokens")
    reply_tokens = max(1, params.min_tokens) if params.max_tokens is None else params.max_tokens
    return most if most > 0 else max(1, min(context, prompter.cache_tokens) - reply_tokens)


def _cut(tokens: list[int], most: int, side: Literal["left", "right"]) -> list[int]:
    return tokens[max(0, len(tokens) - most) :] if side == "left" else tokens[: max(0, most)]


def _encode_some(tokenizer: Tokenizer, text: str, most: int, side: Literal["left", "right"]) -> tuple[list[int], bool]:
    """Also says whether that is all of it. Where the text is cut, its tokens change, so half of them are to spare."""
    characters = _FIRST_CHARACTERS
    while True:
        stop_if_abandoned()
        tokens = tokenizer.encode(text[-characters:] if side == "left" else text[:characters], False)
        if characters >= len(text) or len(tokens) > 2 * most:
            return _cut(tokens, most, side), characters >= len(text) and len(tokens) <= most
        characters *= 2


def _check_message_count(conversation: Conversation) -> None:
    if len(conversation.messages) > _MAX_MESSAGES:
        raise InvalidRequestError(f"there are more messages than the limit of {_MAX_MESSAGES}", "messages")


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Where the part that is kept may begin: never between a call and its result."""
    callers: dict[str | None, int] = {}
    # For each message, the last that must stay with it.
    reach, caller = list(range(len(messages))), 0
    for index, message in enumerate(messages):
        if message.tool_calls or message.function_call:
            caller = index
            callers |= {call.id: index for call in message.tool_calls or () if call.id}
        elif message.role in _RESULTS:
            reach[callers.get(message.tool_call_id, caller)] = index
    reached = itertools.accumulate(reach, max)
    later = enumerate(zip(messages[1:], reached, strict=False), 1)
    return [0, *(index for index, (one, last) in later if last < index and one.role not in _INSTRUCTING)]


def _kept(messages: list[Message], cut: int) -> list[Message]:
    """Instructions stay, and so does what the user last asked, if the part that is kept goes on with it."""
    if cut == 0:
        return messages
    asked = next((index for index in range(cut, -1, -1) if messages[index].role == "user"), None)
    older = (one for index, one in enumerate(messages[:cut]) if one.role in _INSTRUCTING or index == asked)
    return [*older, *messages[cut:]]


def _steady(messages: list[Message], cuts: list[int], first: int) -> int:
    """Each move of the cut loses the cached prefix. So it goes on to a mark that later turns will find again."""
    starts = [0, *itertools.accumulate(map(_size_bytes, messages))]
    # The marks lie a power of two apart, which is from an eighth to a quarter of what fits.
    shift = max(0, (starts[-1] - starts[cuts[first]]).bit_length() - 3)
    strides = [starts[cut] >> shift for cut in cuts]
    return next((place for place in range(first, len(cuts) - 1) if strides[place] < strides[place + 1]), first)


def _size_bytes(message: Message) -> int:
    return len(msgspec.msgpack.encode([field for field in msgspec.structs.astuple(message) if field]))
