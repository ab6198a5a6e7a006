"""What `baton.LLM` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.api.writer import Blocks
from baton.text.reply import Delta, Finish, Reply
from baton.text.scores import Logprob, by_token_id
from baton.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Choice:
    """As vLLM's `CompletionOutput`, and for a chat, with what is split off from the text."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Finish
    # The stop string, or the one of `stop_token_ids`, that ended it.
    stop_reason: str | int | None
    # For each token: itself and its alternatives, by their ids.
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    reasoning: str
    tool_calls: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """Of one prompt. The first fields are its first choice's.

    With `echo`, the prompt comes first in the text and in these lists, and its first token has no logprob.
    """

    text: str
    token_ids: list[int]
    finish_reason: Finish
    prompt_token_ids: list[int]
    cached_tokens: int
    # One entry for each of `token_ids`, if logprobs were asked for. The alternatives are by token id, best first.
    logprobs: list[float | None] | None
    top_logprobs: list[dict[int, float]] | None
    # For a chat, these are split off from the text. A call has the shape that a message's `tool_calls` take.
    reasoning: str
    tool_calls: list[dict[str, Any]]
    # The rest is as in vLLM's `RequestOutput`.
    outputs: list[Choice] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    # None if it was given as token ids.
    prompt: str | None = field(default=None, compare=False)
    # Its place in the call.
    request_id: str = field(default="0", compare=False)
    finished: bool = True

    @property
    def num_cached_tokens(self) -> int:
        return self.cached_tokens


def completion_of(
    index: int, prompt: str | None, replies: Sequence[Reply], wholes: Sequence[Delta], tokenizer: Tokenizer
) -> Completion:
    outputs = [_choice(reply, whole, tokenizer) for reply, whole in zip(replies, wholes, strict=True)]
    first, reply, params = outputs[0], replies[0], replies[0].params
    tokens, scored = [placed.token for placed in wholes[0].tokens], params.logprobs is not None
    return Completion(
        text=first.text,
        reasoning=first.reasoning,
        tool_calls=first.tool_calls,
        token_ids=(reply.request.tokens if params.echo else []) + first.token_ids,
        finish_reason=first.finish_reason,
        prompt_token_ids=reply.request.tokens,
        cached_tokens=reply.cached_tokens,
        logprobs=[token.logprob for token in tokens] if scored else None,
        top_logprobs=[dict(token.top_logprobs) for token in tokens] if scored else None,
        outputs=outputs,
        prompt_logprobs=[by_token_id(token, tokenizer) for token in reply.prompt_scores] or None,
        prompt=prompt,
        request_id=str(index),
    )


def _choice(reply: Reply, whole: Delta, tokenizer: Tokenizer) -> Choice:
    assert whole.finish
    blocks, scored = Blocks.of(whole.parts), reply.params.logprobs is not None
    own = [placed.token for placed in whole.tokens[len(whole.tokens) - len(whole.token_ids) :]]
    stop_token = next((token for token in whole.token_ids[-1:] if token in reply.params.stop_token_ids), None)
    return Choice(
        index=reply.request.sampling.choice,
        text="".join(block.text for block in blocks if block.kind == "content") if reply.is_chat else whole.text,
        token_ids=whole.token_ids,
        finish_reason=whole.finish,
        stop_reason=reply.met_stop_string or stop_token,
        logprobs=[by_token_id(token, tokenizer) or {} for token in own] if scored else None,
        cumulative_logprob=sum(token.logprob or 0.0 for token in own) if scored else None,
        reasoning="".join(block.text for block in blocks if block.kind == "reasoning"),
        tool_calls=[
            {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": block.text}}
            for block in blocks
            if block.kind == "call"
        ],
    )
