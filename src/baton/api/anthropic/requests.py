"""The bodies of Anthropic's Messages API, translated into a conversation."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct

from baton.api.anthropic.tools import ClientTool, Toolbox
from baton.api.anthropic.turns import Turn, history
from baton.api.bodies import Call, GeneratingBody, template_variables
from baton.api.openai.requests import ResponseFormat
from baton.api.writer import Json
from baton.core.params import check_number
from baton.text.conversation import ContentPart, Conversation
from baton.text.prompts import Prompter


class ToolUse(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class OutputConfig(Struct):
    format: ResponseFormat | None = None
    effort: str | None = None


class CountTokensBody(GeneratingBody, kw_only=True):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"container": (), "mcp_servers": ([],), "thread": ()}

    messages: list[Turn]
    system: str | list[ContentPart] | None = None
    tools: list[ClientTool] | None = None
    tool_choice: ToolUse | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def answer(self, prompter: Prompter) -> Json:
        return {"input_tokens": len(prompter.tokenize(self._conversation(), False))}

    def _conversation(self) -> Conversation:
        toolbox, choice = Toolbox(self.tools or []), self.tool_choice or ToolUse("auto")
        messages = history(self.system, self.messages, toolbox)
        if choice.type == "tool":
            toolbox.require(choice.name or "")
        thinking = self.thinking.type != "disabled" if self.thinking else None
        return Conversation(
            messages=messages,
            tools=toolbox.for_chat(),
            tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            allowed_tools=[choice.name or ""] if choice.type == "tool" else toolbox.callable_names(),
            parallel_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
            template_variables=template_variables(self.chat_template_kwargs, thinking, self._effort()),
            # A last turn of the assistant's is the start of the reply.
            ending="open" if messages and messages[-1].role == "assistant" and messages[-1].content else "prompt",
        )

    def _effort(self) -> str | None:
        """A system turn may change it."""
        configs = self.output_config, *(turn.output_config for turn in self.messages)
        return next((config.effort for config in reversed(configs) if config and config.effort), None)


class MessagesBody(CountTokensBody, kw_only=True):
    UNSUPPORTED = {**CountTokensBody.UNSUPPORTED, "compaction": ()}  # noqa: RUF012

    max_tokens: int
    stop_sequences: list[str] | None = None
    output_format: ResponseFormat | None = None

    def call(self) -> Call:
        budget_tokens = self.thinking.budget_tokens if self.thinking else None
        check_number("max_tokens", self.max_tokens, int, 0, 2**31)
        check_number("thinking.budget_tokens", budget_tokens, int, 0, 2**31)
        wanted = (self.output_config.format if self.output_config else None) or self.output_format
        params = self._params(
            # 0 asks only for the prompt to be cached. That takes a step, whose token the writer leaves out.
            max_tokens=self.max_tokens or 1,
            stop=self.stop_sequences or (),
            json_schema=wanted.required_schema() if wanted else None,
            thinking_token_budget=budget_tokens,
        )
        # The field is required, so clients fill it with a ceiling made for far larger models.
        return Call([self._conversation()], params, fit_to_context=True)
