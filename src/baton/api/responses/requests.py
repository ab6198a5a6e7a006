"""The body of OpenAI's Responses API, translated into a conversation. Nothing is stored between calls."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct

from baton.api.bodies import Call, GeneratingBody, template_variables
from baton.api.openai.requests import AllowedTools, Named, ResponseFormat
from baton.api.responses.items import InputItem, history
from baton.api.responses.tools import SEARCH, Toolbox, function_name
from baton.core.errors import InvalidRequestError
from baton.core.params import check_number
from baton.text.conversation import Conversation, Message, unsupported


class TextConfig(Struct):
    format: ResponseFormat | None = None


class ReasoningConfig(Struct):
    effort: str | None = None


class ChosenTool(Struct):
    type: str | None = None
    name: str | None = None
    namespace: str | None = None
    # Chat's spelling.
    function: Named | None = None

    def function_name(self) -> str:
        if self.type not in (None, "function", "custom", SEARCH):
            raise unsupported(f"a tool_choice of type {str(self.type)[:100]!r}", "tool_choice")
        if not (name := SEARCH if self.type == SEARCH else self.function.name if self.function else self.name):
            raise InvalidRequestError("tool_choice needs the name of a function", "tool_choice")
        return function_name(self.namespace, name)


class ToolSelection(ChosenTool):
    mode: Literal["auto", "required"] | None = None
    tools: list[ChosenTool] | None = None
    # Chat's spelling.
    allowed_tools: AllowedTools | None = None


class ResponsesBody(GeneratingBody, kw_only=True):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "background": (False,),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: str | list[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolSelection | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def call(self) -> Call:
        check_number("max_output_tokens", self.max_output_tokens, int, 1, 2**31)
        if "message.output_text.logprobs" in (self.include or []):
            raise unsupported("including message.output_text.logprobs", "include")
        messages = [Message("user", self.input)] if isinstance(self.input, str) else history(self.input)
        effort = self.reasoning.effort if self.reasoning else None
        conversation = Conversation(
            messages=[Message("system", self.instructions), *messages] if self.instructions else messages,
            tools=self.toolbox().for_chat(),
            template_variables=template_variables(self.chat_template_kwargs, None, effort),
            **self._what_may_be_called(),
        )
        schema = self.text.format.required_schema() if self.text and self.text.format else None
        params, shortens = (
            self._params(max_tokens=self.max_output_tokens, json_schema=schema),
            self.truncation == "auto",
        )
        return Call([conversation], params, fit_to_context=shortens, drop_oldest_turns=shortens)

    def toolbox(self) -> Toolbox:
        items = [] if isinstance(self.input, str) else [item for item in self.input if item.tools]
        return Toolbox(
            [*(self.tools or []), *(tool for item in items for tool in item.tools_if("additional_tools"))],
            (tool for item in items for tool in item.tools_if("tool_search_output")),
        )

    def _what_may_be_called(self) -> dict[str, Any]:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return {"tool_choice": choice, "parallel_calls": parallel}
        if choice.type != "allowed_tools":
            return {"tool_choice": "required", "allowed_tools": [choice.function_name()], "parallel_calls": False}
        if nested := choice.allowed_tools:
            mode, names = nested.mode, [tool.tool_name() for tool in nested.tools or []]
        else:
            mode, names = choice.mode, [tool.function_name() for tool in choice.tools or []]
        return {"tool_choice": mode or "auto", "allowed_tools": names, "parallel_calls": parallel}
