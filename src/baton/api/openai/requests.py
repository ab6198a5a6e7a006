"""The bodies of OpenAI's completion calls, with the fields that vLLM adds."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct

from baton.api.bodies import Call, GeneratingBody, template_variables
from baton.core.errors import InvalidRequestError
from baton.core.params import MAX_TOP_LOGPROBS, SamplingParams, check_number
from baton.text.conversation import Conversation, Message, unsupported

MAX_CHOICES = 2048
ANY_OBJECT = {"type": "object"}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    # Where the Responses and Messages APIs put it, and llama.cpp's clients with the type json_object.
    schema: dict[str, Any] | None = None

    def required_schema(self) -> dict[str, Any] | None:
        """A schema is enforced wherever it stands, unless the type is text."""
        nested = self.json_schema.schema if self.json_schema else None
        if self.type == "text":
            return None
        if (schema := self.schema if nested is None else nested) is None and self.type == "json_schema":
            raise InvalidRequestError("a format of type json_schema needs a schema", "response_format")
        return (schema or ANY_OBJECT) if self.type == "json_object" else schema


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: Any = None
    structural_tag: Any = None
    whitespace_pattern: Any = None


class OpenAIBody(GeneratingBody, kw_only=True):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "audio": (),
        "best_of": (1,),
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none",),
        "functions": ([],),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "modalities": (["text"], []),
        "prompt_embeds": (),
        "structural_tag": (),
        "suffix": ("",),
        "use_beam_search": (False,),
        "web_search_options": (),
    }

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    echo: bool | None = None
    n: int | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def _openai_params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        check_number("max_completion_tokens", self.max_completion_tokens, int, 1, 2**31)
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        return self._params(
            n=1 if self.n is None else self.n,
            prompt_logprobs=self.prompt_logprobs,
            max_tokens=self.max_completion_tokens or max_tokens,
            min_tokens=self.min_tokens or 0,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty or 0,
            frequency_penalty=self.frequency_penalty or 0,
            logit_bias=self.logit_bias,
            stop=self.stop or (),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            logprobs=logprobs,
            echo=bool(self.echo),
            **self._structure(),
        )

    def _structure(self) -> dict[str, Any]:
        outputs = self.structured_outputs or StructuredOutputs()
        for name in ("grammar", "structural_tag", "whitespace_pattern"):
            if getattr(outputs, name) is not None:
                raise unsupported(f"structured_outputs.{name}", "structured_outputs")
        spellings: list[tuple[str, Any]] = [
            ("json_schema", self.response_format.required_schema() if self.response_format else None),
            ("json_schema", ANY_OBJECT if outputs.json_object else None),
            *(("json_schema", _parsed(schema)) for schema in (outputs.json, self.guided_json)),
            *(("regex", regex) for regex in (outputs.regex, self.guided_regex)),
            *(("choice", choice) for choice in (outputs.choice, self.guided_choice)),
        ]
        given = [(name, value) for name, value in spellings if value is not None]
        if len(given) > 1:
            raise InvalidRequestError("give only one of a JSON schema, a regex and a choice", "response_format")
        return dict(given)


def _parsed(schema: dict[str, Any] | str | None) -> Any:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the schema is not valid JSON: {error}", "structured_outputs") from error
    if schema is not None and not isinstance(parsed, dict):
        raise InvalidRequestError("the schema must be a JSON object", "structured_outputs")
    return parsed


class CompletionBody(OpenAIBody, kw_only=True):
    UNSUPPORTED = {**OpenAIBody.UNSUPPORTED, "tools": ([],)}  # noqa: RUF012

    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    add_special_tokens: bool | None = None

    def call(self, default_max_tokens: int | None = 16) -> Call:
        max_tokens = default_max_tokens if self.max_tokens is None else self.max_tokens
        params, prompts = self._openai_params(max_tokens, self.logprobs), self._prompts()
        if (total := len(prompts) * params.n) > MAX_CHOICES:
            raise InvalidRequestError(f"the prompts ask for {total} choices; the limit is {MAX_CHOICES}", "prompt")
        return Call(prompts, params, self.add_special_tokens is not False)

    def _prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if not prompts:
            return [[item for item in self.prompt if isinstance(item, int)]]
        if len(prompts) < len(self.prompt):
            raise InvalidRequestError("prompt mixes token ids with whole prompts", "prompt")
        return prompts


class Named(Struct):
    name: str


class ToolReference(Struct):
    """Chat nests the name under `function`, and the Responses API does not."""

    type: Literal["function", "allowed_tools"] | None = None
    function: Named | None = None
    name: str | None = None

    def tool_name(self) -> str:
        if (name := self.function.name if self.function else self.name) is None:
            raise InvalidRequestError("tool_choice needs the name of a function", "tool_choice")
        return name


class AllowedTools(Struct):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = None


class ToolChoice(ToolReference):
    allowed_tools: AllowedTools | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = None


AnyToolChoice = Literal["auto", "none", "required"] | ToolChoice | None


def tool_fields(choice: AnyToolChoice, parallel: bool | None) -> dict[str, Any]:
    """The fields of a `Conversation` that say what may be called."""
    if not isinstance(choice, ToolChoice):
        return {"tool_choice": choice or "auto", "parallel_calls": parallel is not False}
    if choice.type != "allowed_tools":
        return {"tool_choice": "required", "allowed_tools": [choice.tool_name()], "parallel_calls": False}
    allowed = choice.allowed_tools or choice
    return tool_fields(allowed.mode, parallel) | {"allowed_tools": [one.tool_name() for one in allowed.tools or []]}


def ending(
    add_generation_prompt: bool | None, continue_final_message: bool | None
) -> Literal["prompt", "closed", "open"]:
    if add_generation_prompt and continue_final_message:
        raise InvalidRequestError("add_generation_prompt and continue_final_message exclude each other", "messages")
    return "open" if continue_final_message else "closed" if add_generation_prompt is False else "prompt"


class ChatBody(OpenAIBody, kw_only=True):
    UNSUPPORTED = {**OpenAIBody.UNSUPPORTED, "add_special_tokens": (False,)}  # noqa: RUF012

    messages: list[Message]
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: AnyToolChoice = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def call(self) -> Call:
        check_number("max_tokens", self.max_tokens, int, 1, 2**31)
        check_number("top_logprobs", self.top_logprobs, int, 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.echo:
            raise unsupported("echo, in a chat,", "echo")
        params = self._openai_params(self.max_tokens, (self.top_logprobs or 0) if self.logprobs else None)
        return Call([self.conversation()], params)

    def conversation(self) -> Conversation:
        return Conversation(
            messages=self.messages,
            tools=self.tools or [],
            template_variables=template_variables(self.chat_template_kwargs, None, self.reasoning_effort),
            ending=ending(self.add_generation_prompt, self.continue_final_message),
            **tool_fields(self.tool_choice, self.parallel_tool_calls),
        )
