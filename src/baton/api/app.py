"""The routes."""

import asyncio
import time
from collections.abc import Callable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from baton.api.generation import Engine, Generation
from baton.api.http import EventStream, WholeResponse, error_response, json_response, read_body
from baton.api.openai_replies import ChatWriter, CompletionWriter
from baton.api.openai_requests import Body, ChatBody, CompletionBody
from baton.core.errors import BatonError, InvalidRequestError, UnavailableError
from baton.core.params import SamplingParams
from baton.text.prompts import Prompt, Prompter
from baton.text.reply import Reply


class _Api:
    def __init__(self, engine: Engine, prompter: Prompter, model_names: Sequence[str]) -> None:
        self._engine = engine
        self._prompter = prompter
        self._model_names = model_names
        self._started = int(time.time())

    async def completions(self, request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return await self._answer(
            body, body.params(), lambda: [self._prompter.prompt(prompt) for prompt in body.prompts()], CompletionWriter
        )

    async def chat(self, request: Request) -> Response:
        body = await read_body(request, ChatBody)

        def prompts() -> list[Prompt]:
            messages = [message.for_template() for message in body.messages]
            return [self._prompter.chat_prompt(messages, body.add_generation_prompt is not False)]

        return await self._answer(body, body.params(), prompts, ChatWriter)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_card(name) for name in self._model_names]})

    async def model(self, request: Request) -> Response:
        return json_response(self._model_card(self._known_model(request.path_params["name"])))

    async def health(self, request: Request) -> Response:
        if not self._engine.healthy():
            raise UnavailableError("no worker is making progress")
        return json_response({"status": "ok"})

    async def status(self, request: Request) -> Response:
        return json_response({"model": self._model_names[0], **self._engine.status()})

    async def _answer(
        self,
        body: Body,
        params: SamplingParams,
        prompts: Callable[[], list[Prompt]],
        writer_type: type[CompletionWriter | ChatWriter],
    ) -> Response:
        model, choices = self._known_model(body.model), body.n or 1
        body.check()

        def prepare() -> list[Reply]:
            return [self._prompter.reply(prompt, params, choice) for prompt in prompts() for choice in range(choices)]

        # In a thread, so that tokenising a long prompt stalls no stream.
        generation = Generation(self._engine, await asyncio.to_thread(prepare))
        writer = writer_type(generation, self._prompter.tokenizer, model, choices)
        if not body.stream:
            return WholeResponse(generation, writer.whole)
        return EventStream(generation, writer.chunks(bool(body.stream_options and body.stream_options.include_usage)))

    def _known_model(self, name: str | None) -> str:
        if name and name not in self._model_names:
            problem = f"the model {name[:200]!r} does not exist; this server has {self._model_names[0]!r}"
            raise InvalidRequestError(problem, "model", "model_not_found")
        return name or self._model_names[0]

    def _model_card(self, name: str) -> dict[str, object]:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "baton"}
        return {**card, "max_model_len": self._prompter.cache_tokens}


async def _on_error(request: Request, error: Exception) -> Response:
    return Response(status_code=400) if isinstance(error, ClientDisconnect) else error_response(error)


def create_app(engine: Engine, prompter: Prompter, model_names: Sequence[str]) -> Starlette:
    api = _Api(engine, prompter, model_names)
    routes = [
        Route("/v1/completions", api.completions, methods=["POST"]),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/health", api.health),
        Route("/status", api.status),
    ]
    handled = BatonError, HTTPException, ClientDisconnect, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _on_error))
