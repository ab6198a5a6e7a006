"""Turns what a user asks into requests, and refuses what can never run before the engine sees it."""

import functools
import hashlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.core.request import Request
from baton.text.abandoning import stop_if_abandoned
from baton.text.calls.shared.format import Chat
from baton.text.calls.shared.types import ArgumentTypes
from baton.text.constraints import Compiler
from baton.text.conversation import Conversation, listed
from baton.text.grammars import Calling, write_grammar
from baton.text.message import Layout
from baton.text.reasoning import start_after
from baton.text.rendering import render_all_text
from baton.text.reply import Reply
from baton.text.restricting import Restrictor
from baton.text.shaping import sampling_for, settle_sampling
from baton.text.templates import ChatTemplate
from baton.text.tokenizer import Tokenizer

# For texts that are only counted, and so need not fit the context.
MAX_COUNTED_CHARACTERS = 4 << 20
_MAX_COUNTED_MESSAGES = 65_536
# Long texts are first counted in pieces of this size. Tokenising takes over 100 bytes of memory a character.
_PIECE_CHARACTERS = 1 << 16
_USUAL_TOKEN_CHARACTERS = 4


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None = None
    # For a chat.
    layout: Layout | None = None
    calling: Calling = Calling()
    task_tokens: int = 0


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    compiler: Compiler
    # How many ids the model can embed.
    model_vocab_size: int
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    # A request for more than the context is refused. One that only outgrows the cache ends there, with `length`.
    context_tokens: int
    cache_tokens: int
    # For requests that bring no seed.
    seeds: Random = field(default_factory=secrets.SystemRandom)

    def prompt(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        if not isinstance(prompt, str):
            return self._checked(Prompt(list(prompt)), "prompt")
        self._refuse_hopeless(prompt, "prompt")
        return self._checked(Prompt(self.tokenizer.encode(prompt, add_special_tokens), prompt), "prompt")

    def chat_prompt(self, conversation: Conversation) -> Prompt:
        if (count := len(conversation.messages)) > self.context_tokens:
            raise _too_long(count, f"there are {count} messages", self._context_limit, "messages")
        text, layout, calling = self.render(conversation)
        self._refuse_hopeless(text, "messages")
        # The template has already written the BOS.
        prompt = self._checked(Prompt(self.tokenizer.encode(text, False), None, layout, calling), "messages")
        return prompt._replace(task_tokens=self._task_tokens(conversation))

    def tokenize(self, source: str | Conversation, add_special_tokens: bool) -> list[int]:
        if not isinstance(source, str) and len(source.messages) > _MAX_COUNTED_MESSAGES:
            raise InvalidRequestError(f"there are more messages than the limit of {_MAX_COUNTED_MESSAGES}", "messages")
        text = source if isinstance(source, str) else self.render(source)[0]
        if len(text) > MAX_COUNTED_CHARACTERS:
            raise InvalidRequestError(f"the text has {len(text)} characters; the limit is {MAX_COUNTED_CHARACTERS}")
        return self.tokenizer.encode(text, add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        if len(tokens) > MAX_COUNTED_CHARACTERS:
            raise InvalidRequestError(
                f"there are {len(tokens)} tokens; the limit is {MAX_COUNTED_CHARACTERS}", "tokens"
            )
        self._check_ids(tokens, "tokens")
        return self.tokenizer.decode(tokens)

    def replies(self, prompts: Sequence[Prompt], params: SamplingParams, adapter: str = "") -> list[Reply]:
        """Each prompt's choices in turn. This may compile a grammar, so it belongs on a thread."""
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        self._check_ids(params.logit_bias or (), "logit_bias")
        replies, restrictor = [], Restrictor(params, self.tokenizer, self.model_vocab_size, self.eos_token_ids)
        for (layout, calling), alike in itertools.groupby(prompts, lambda prompt: (prompt.layout, prompt.calling)):
            limited = [(prompt, self.max_length(len(prompt.tokens), params)) for prompt in alike]
            grammar = write_grammar(params, layout or Layout(), calling, self.tokenizer.added_token, self.compiler)
            shared = self._shared_request(params, grammar, layout.calls.ends if layout else ())
            shared = replace(shared, adapter=adapter)
            for prompt, max_length in limited:
                seed = self.seeds.getrandbits(63) if params.seed is None else params.seed
                first = restrictor.restrict(_request_for(prompt, max_length, shared, params, seed), layout)
                for choice in range(params.n):
                    stop_if_abandoned()
                    request = replace(first, sampling=replace(first.sampling, choice=choice))
                    replies.append(Reply(self.tokenizer, request, params, prompt.text, layout))
        return replies

    def render(self, conversation: Conversation) -> tuple[str, Layout, Calling]:
        if not conversation.messages:
            raise InvalidRequestError("messages is empty", "messages")
        tools, callable_tools = conversation.parsed_tools()
        template = self.tokenizer.template(with_tools=bool(tools))
        messages = [message.for_template() for message in conversation.messages]
        given = Chat(messages, listed(tools), conversation.template_variables)
        calls, chat = self._chat_template(template).fit(given, may_call=bool(callable_tools))
        render = functools.partial(
            self.tokenizer.render,
            template,
            variables=chat.variables,
            tools=chat.tools or None,
            add_generation_prompt=conversation.ending == "prompt",
            continue_final_message=conversation.ending == "open",
        )
        text = render_all_text(render, chat.messages)
        if conversation.ending == "prompt":
            text = calls.complete_prompt(text)
        layout = Layout(
            start_after(template, text, messages[-1]["content"] if conversation.ending == "open" else ""),
            calls,
            {tool.name: ArgumentTypes(tool.parameters or {}) for tool in callable_tools},
            conversation.parallel_calls,
            sum(len(message.get("tool_calls", ())) for message in messages),
        )
        return text, layout, Calling(callable_tools, conversation.tool_choice == "required")

    def _task_tokens(self, conversation: Conversation) -> int:
        """Within a tool loop, the length of the loop's first prompt. 0 unless the loop's reasoning will be dropped."""
        roles = [message.role for message in conversation.messages]
        asked = max((index for index, role in enumerate(roles) if role == "user"), default=len(roles))
        if not conversation.tools or "assistant" not in roles[asked:]:
            return 0
        if not self._chat_template(self.tokenizer.template(with_tools=True)).drops_past_reasoning:
            return 0
        first = replace(
            conversation, messages=conversation.messages[: roles.index("assistant", asked)], ending="prompt"
        )
        try:
            return len(self.tokenizer.encode(self.render(first)[0], False))
        except InvalidRequestError:
            return 0

    def max_length(self, length: int, params: SamplingParams) -> int:
        wanted = max(1, params.min_tokens) if params.max_tokens is None else params.max_tokens
        if length + wanted > self.context_tokens:
            size = f"the prompt has {length} tokens and asks for {wanted} more"
            raise _too_long(length + wanted, size, self._context_limit)
        if (least := length + min(wanted, 1)) > self.cache_tokens:
            raise _too_long(least, f"the prompt has {length} tokens and asks for more", self._cache_limit)
        if params.max_tokens is None:
            wanted = max(wanted, self.sampling_defaults.get("max_tokens", self.cache_tokens))
        return min(self.cache_tokens, length + wanted)

    def _shared_request(self, params: SamplingParams, grammar: str, end_markers: Iterable[str]) -> Request:
        """All that does not depend on the prompt, so that it is worked out and held once."""
        if grammar and not self.eos_token_ids:
            raise InvalidRequestError("this model has no EOS token with which a grammar could end a reply")
        # Nothing but EOS can follow the end of a grammar.
        ends = {token for token in map(self.tokenizer.added_token, end_markers) if token is not None}
        eos = frozenset() if params.ignore_eos and not grammar else self.eos_token_ids | ends
        stops, salt = eos | frozenset(params.stop_token_ids), (params.cache_salt or "").encode(errors="surrogatepass")
        sampling = settle_sampling(params, self.sampling_defaults, stops, grammar)
        return Request([], 0, 0, sampling, stops, cache_salt=salt and hashlib.sha256(salt).digest())

    @functools.cached_property
    def _chat_template(self) -> Callable[[str], ChatTemplate]:
        """By its source, so that each is tried once."""
        return functools.cache(functools.partial(ChatTemplate, self.tokenizer))

    @property
    def _context_limit(self) -> tuple[int, str]:
        return self.context_tokens, "--max-model-len"

    @property
    def _cache_limit(self) -> tuple[int, str]:
        return self.cache_tokens, "--kv-cache-tokens"

    def _refuse_hopeless(self, text: str, param: str) -> None:
        """So that the work on a text that is far too long goes by the context, and not by the text."""
        least = len(text) // self.tokenizer.longest_token_characters
        may_be_far_too_long = len(text) > max(_PIECE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * self.context_tokens)
        if least <= self.context_tokens and may_be_far_too_long:
            least = self._least_tokens(text)
        if least > self.context_tokens:
            size = f"the prompt has {len(text)} characters, so {least} tokens or more"
            raise _too_long(least, size, self._context_limit, param)

    def _least_tokens(self, text: str) -> int:
        """Counts only until the context is passed. Half is left off, which is far more than the cuts can have added."""
        counted = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            stop_if_abandoned()
            counted += len(self.tokenizer.encode(text[start : start + _PIECE_CHARACTERS], False))
            if counted // 2 > self.context_tokens:
                break
        return counted // 2

    def _checked(self, prompt: Prompt, param: str) -> Prompt:
        if not prompt.tokens:
            raise InvalidRequestError("the prompt is empty", param)
        if (length := len(prompt.tokens)) > self.context_tokens:
            raise _too_long(length, f"the prompt has {length} tokens", self._context_limit, param)
        self._check_ids(prompt.tokens, param)
        return prompt

    def _check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.model_vocab_size:
                problem = f"{token!r} in {param} is not a token id: they are integers below {self.model_vocab_size}"
                raise InvalidRequestError(problem, param)


def _request_for(prompt: Prompt, max_length: int, shared: Request, params: SamplingParams, seed: int) -> Request:
    tokens, scored = prompt.tokens, params.scores_prompt
    return replace(
        shared,
        tokens=tokens,
        report_from=1 if scored else len(tokens),
        max_length=max_length,
        sampling=sampling_for(len(tokens), shared.sampling, seed),
        # A snapshot has no logits, so each choice scores its own prompt.
        family=secrets.token_hex(8) if params.n > 1 and not scored else "",
        task_tokens=prompt.task_tokens,
    )


def _too_long(tokens: int, size: str, limit: tuple[int, str], param: str = "prompt") -> InvalidRequestError:
    """Agents shorten their history only on Anthropic's words or on OpenAI's, so it has both."""
    most, source = limit
    problem = (
        f"prompt is too long: {tokens} tokens > {most} maximum. "
        f"This model's maximum context length is {most} tokens ({source}), and {size}"
    )
    return InvalidRequestError(problem, param, "context_length_exceeded")
