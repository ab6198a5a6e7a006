"""The routes."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.anthropic_replies import MessagesWriter
from baton.api.anthropic_requests import CountTokensBody, MessagesBody
from baton.api.bodies import Body, Call, GeneratingBody, read_body
from baton.api.engine import Engine
from baton.api.generation import Generation
from baton.api.guard import Guard
from baton.api.http import GeneratedResponse, json_response
from baton.api.openai_replies import ChatWriter, CompletionWriter
from baton.api.openai_requests import ChatBody, CompletionBody
from baton.api.openapi import describe_api
from baton.api.operations import Operations
from baton.api.responses_replies import ResponsesWriter
from baton.api.responses_requests import ResponsesBody
from baton.api.tokens import DetokenizeBody, TokenizeBody
from baton.api.writer import Context, Json, Writer
from baton.core.errors import InvalidRequestError
from baton.text.conversation import Conversation
from baton.text.reply import Reply

TextBody = TokenizeBody | DetokenizeBody | CountTokensBody
_GENERATING: dict[str, tuple[type[GeneratingBody], type[Writer]]] = {
    "/v1/completions": (CompletionBody, CompletionWriter),
    "/v1/chat/completions": (ChatBody, ChatWriter),
    "/v1/responses": (ResponsesBody, ResponsesWriter),
    "/v1/messages": (MessagesBody, MessagesWriter),
}
_TEXT_ONLY: dict[str, type[TextBody]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/messages/count_tokens": CountTokensBody,
}


class _Api:
    """Text is worked on in threads, so that a long prompt or a large grammar stalls no stream."""

    def __init__(self, engine: Engine, model_names: Sequence[str]) -> None:
        self._engine = engine
        self._model_names = model_names
        self._started = int(time.time())

    async def generate(self, body_type: type[GeneratingBody], writer_type: type[Writer], request: Request) -> Response:
        body = await read_body(request, body_type)
        model = self._known_model(body.model)
        call = await asyncio.to_thread(body.call)
        replies = await asyncio.to_thread(self._replies, call)
        generation = Generation(self._engine, replies, request.scope["request_id"], call.ticket)
        writer = writer_type(Context(generation, self._engine.prompter.tokenizer, model), body)

        def with_ticket() -> Json:
            ticket = self._engine.issue_ticket(replies[0].request, replies[0].cached_tokens, request.scope["server"][0])
            return {
                "kv_transfer_params": {"do_remote_prefill": True, "do_remote_decode": False, "baton_ticket": ticket}
            }

        return GeneratedResponse(
            writer, streamed=bool(body.stream), last_fields=with_ticket if call.wants_ticket else dict
        )

    async def work_on_text(self, body_type: type[TextBody], request: Request) -> Response:
        body = await read_body(request, body_type)
        self._known_model(body.model)
        return json_response(await asyncio.to_thread(body.answer, self._engine.prompter))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_card(name) for name in self._model_names]})

    async def model(self, request: Request) -> Response:
        return json_response(self._model_card(self._known_model(request.path_params["name"])))

    async def openapi(self, request: Request) -> Response:
        bodies: dict[str, type[Body]] = {path: body for path, (body, _) in _GENERATING.items()}
        return json_response(describe_api({**bodies, **_TEXT_ONLY}, ["/v1/models", "/health", "/status"]))

    def _replies(self, call: Call) -> list[Reply]:
        prompter, params = self._engine.prompter, call.params
        prompts = [
            prompter.chat_prompt(one)
            if isinstance(one, Conversation)
            else prompter.prompt(one, call.add_special_tokens)
            for one in call.prompts
        ]
        if call.fit_to_context and params.max_tokens:
            room = max(1, prompter.context_tokens - len(prompts[0].tokens))
            params = dataclasses.replace(params, max_tokens=min(params.max_tokens, room))
        return prompter.replies(prompts, params, call.choices)

    def _known_model(self, name: str | None) -> str:
        if name and name not in self._model_names:
            problem = f"the model {name[:200]!r} does not exist; this server has {self._model_names[0]!r}"
            raise InvalidRequestError(problem, "model", "model_not_found")
        return name or self._model_names[0]

    def _model_card(self, name: str) -> dict[str, object]:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "baton"}
        return {**card, "max_model_len": self._engine.prompter.cache_tokens}


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404)


def create_app(engine: Engine, model_names: Sequence[str], api_keys: Sequence[str]) -> ASGIApp:
    api = _Api(engine, model_names)
    routes = [
        *(Route(path, partial(api.generate, *types), methods=["POST"]) for path, types in _GENERATING.items()),
        *(Route(path, partial(api.work_on_text, body), methods=["POST"]) for path, body in _TEXT_ONLY.items()),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        *Operations(engine, model_names[0]).routes(),
        Route("/openapi.json", api.openapi),
    ]
    return Guard(Router(routes, default=_not_found), api_keys)
