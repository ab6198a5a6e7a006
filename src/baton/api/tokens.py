"""`/tokenize`, `/detokenize` and the render routes, as vLLM has them."""

from typing import Any

from baton.api.bodies import Body, GeneratingBody
from baton.api.openai.requests import CompletionBody, ending
from baton.api.writer import Json
from baton.core.errors import InvalidRequestError
from baton.text.conversation import Conversation, Message
from baton.text.prompts import Prompter


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def answer(self, prompter: Prompter) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("give either prompt or messages", "prompt")
        if self.messages is None:
            tokens = prompter.tokenize(self.prompt or "", self.add_special_tokens is not False)
        else:
            conversation = Conversation(
                messages=self.messages,
                tools=self.tools or [],
                template_variables=self.chat_template_kwargs or {},
                ending=ending(self.add_generation_prompt, self.continue_final_message),
            )
            tokens = prompter.tokenize(conversation, bool(self.add_special_tokens))
        pieces = list(map(prompter.tokenizer.piece, tokens)) if self.return_token_strs else None
        return {"count": len(tokens), "max_model_len": prompter.cache_tokens, "tokens": tokens, "token_strs": pieces}


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]

    def answer(self, prompter: Prompter) -> Json:
        return {"prompt": prompter.detokenize(self.tokens)}


def render(body: GeneratingBody, prompter: Prompter) -> Json | list[Json]:
    """The tokens that the same body would be answered from. A gateway picks a server by them."""
    prompts = body.call().prompts_by(prompter)
    rendered = [{"model": body.model, "token_ids": prompt.tokens, "features": None} for prompt in prompts]
    return rendered if isinstance(body, CompletionBody) else rendered[0]
