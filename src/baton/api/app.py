"""The routes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.anthropic.replies import MessagesWriter
from baton.api.anthropic.requests import CountTokensBody, MessagesBody
from baton.api.bodies import AnyBody, Body, Call, GeneratingBody, TransferParams, decode_body
from baton.api.cors import Cors
from baton.api.engine import Engine, Survey
from baton.api.errors import describe
from baton.api.generation import Generation
from baton.api.guard import Guard, Keys
from baton.api.http import GeneratedResponse, events_response, json_response
from baton.api.openai.replies import ChatWriter, CompletionWriter
from baton.api.openai.requests import ChatBody, CompletionBody
from baton.api.openai.trainers import TokensBody, TokensWriter, TrlBody, TrlWriter
from baton.api.openapi import describe_api
from baton.api.operations import Operations
from baton.api.preparation import Preparation
from baton.api.responses.replies import ResponsesWriter
from baton.api.responses.requests import ResponsesBody
from baton.api.steering import STEERING_BODIES, SteeringRoutes
from baton.api.tokens import DetokenizeBody, TokenizeBody, render
from baton.api.writer import Context, Json, Writer
from baton.core.errors import InvalidRequestError
from baton.text.grammars import needs_grammar
from baton.text.prompts import Prompt, Prompter
from baton.text.reply import Reply

TextBody = TokenizeBody | DetokenizeBody | CountTokensBody
GENERATING: dict[str, tuple[type[GeneratingBody], type[Writer]]] = {
    "/v1/completions": (CompletionBody, CompletionWriter),
    "/v1/chat/completions": (ChatBody, ChatWriter),
    "/v1/responses": (ResponsesBody, ResponsesWriter),
    "/v1/messages": (MessagesBody, MessagesWriter),
    "/inference/v1/generate": (TokensBody, TokensWriter),
    "/generate/": (TrlBody, TrlWriter),
}
_RENDERING: dict[str, type[GeneratingBody]] = {
    "/v1/completions/render": CompletionBody,
    "/v1/chat/completions/render": ChatBody,
}
_TEXT_ONLY: dict[str, type[TextBody]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/messages/count_tokens": CountTokensBody,
}


class _Api:
    def __init__(
        self,
        engine: Engine,
        model_names: Sequence[str],
        preparation: Preparation,
        keep_alive_s: float,
        started_at: float,
    ) -> None:
        self._keep_alive_s = keep_alive_s
        self._engine = engine
        self._model_names = model_names
        self._preparation = preparation
        self._started = int(started_at)

    async def generate(self, body_type: type[GeneratingBody], writer_type: type[Writer], request: Request) -> Response:
        decoded: list[GeneratingBody] = []
        try:
            body, replies = await self._preparation.attend(request, partial(self._prepare, body_type, decoded.append))
        except InvalidRequestError as error:
            if decoded and (
                events := writer_type.refusal_events(describe(error), decoded[0], self._known_model(decoded[0].model))
            ):
                return events_response(events)
            raise
        model = self._known_model(body.model)
        transfer = body.kv_transfer_params or TransferParams()
        generation = Generation(self._engine, replies, request.scope["request_id"], transfer.baton_ticket)
        writer = writer_type(Context(generation, self._engine.prompter.tokenizer, model), body)

        def with_ticket() -> Json:
            ticket = self._engine.issue_ticket(replies[0].request, replies[0].cached_tokens, request.scope["server"][0])
            return {
                "kv_transfer_params": {"do_remote_prefill": True, "do_remote_decode": False, "baton_ticket": ticket}
            }

        return GeneratedResponse(
            writer,
            streamed=bool(body.stream),
            last_fields=with_ticket if transfer.do_remote_decode else dict,
            keep_alive_s=self._keep_alive_s,
        )

    async def work_on_text(
        self, body_type: type[AnyBody], work: Callable[[AnyBody, Prompter], object], request: Request
    ) -> Response:
        def answer(data: bytearray) -> Response:
            body = decode_body(data, body_type)
            self._known_model(body.model)
            return json_response(work(body, self._engine.prompter))

        preparation = self._preparation
        return await preparation.attend(request, lambda data: preparation.run(partial(answer, data), len(data)))

    async def models(self, request: Request) -> Response:
        names = [*self._model_names, *self._engine.steering.adapter_paths]
        return json_response({"object": "list", "data": list(map(self._model_card, names))})

    async def model(self, request: Request) -> Response:
        return json_response(self._model_card(self._known_model(request.path_params["name"])))

    async def openapi(self, request: Request) -> Response:
        return json_response(_description())

    async def _prepare(
        self, body_type: type[GeneratingBody], on_body: Callable[[GeneratingBody], None], data: bytearray
    ) -> tuple[GeneratingBody, list[Reply]]:
        prompter = self._engine.prompter

        def replies_to(body: GeneratingBody, call: Call, prompts: list[Prompt]) -> list[Reply]:
            adapter = body.model if body.model and body.model not in self._model_names else ""
            return prompter.replies(prompts, call.fitted_params(prompts[0], prompter), adapter)

        def read() -> tuple[GeneratingBody, Call, list[Prompt], list[Reply] | None]:
            body = decode_body(data, body_type)
            self._known_model(body.model)
            on_body(body)
            prompts = (call := body.call()).prompts_by(prompter)
            # An echo is spelt out once for each choice.
            is_slow = needs_grammar(call.params, prompts[0].calling) or (call.params.echo and call.params.n > 1)
            return body, call, prompts, None if is_slow else replies_to(body, call, prompts)

        body, call, prompts, replies = await self._preparation.run(read, len(data))
        if replies is None:
            replies = await self._preparation.run(partial(replies_to, body, call, prompts), len(data), slow=True)
        return body, replies

    def _known_model(self, name: str | None) -> str:
        if name and name not in self._model_names and name not in self._engine.steering.adapter_paths:
            problem = f"the model {name[:200]!r} does not exist; this server has {self._model_names[0]!r}"
            raise InvalidRequestError(problem, "model", "model_not_found")
        return name or self._model_names[0]

    def _model_card(self, name: str) -> dict[str, object]:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "baton"}
        if path := self._engine.steering.adapter_paths.get(name):
            card |= {"root": path, "parent": self._model_names[0]}
        return {**card, "max_model_len": self._engine.prompter.cache_tokens}


@cache
def _description() -> Json:
    bodies: dict[str, type[Body]] = {path: body for path, (body, _) in GENERATING.items()}
    return describe_api(
        {**bodies, **_RENDERING, **_TEXT_ONLY, **STEERING_BODIES}, ["/v1/models", "/health", "/status", "/is_paused"]
    )


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404)


def create_app(
    engine: Engine,
    model_names: Sequence[str],
    keys: Keys,
    keep_alive_s: float = 0,
    cors: Cors | None = None,
    survey: Survey | None = None,
    started_at: float | None = None,
) -> ASGIApp:
    preparation = Preparation(engine.closed)
    api = _Api(engine, model_names, preparation, keep_alive_s, started_at or time.time())

    def post(path: str, handler: Callable[..., Awaitable[Response]], *arguments: object) -> Route:
        return Route(path, partial(handler, *arguments), methods=["POST"])

    routes = [
        *(post(path, api.generate, *types) for path, types in GENERATING.items()),
        *(post(path, api.work_on_text, body, body.answer) for path, body in _TEXT_ONLY.items()),
        *(post(path, api.work_on_text, body, render) for path, body in _RENDERING.items()),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        *Operations(engine, model_names[0], preparation, survey).routes(),
        *SteeringRoutes(engine.steering, model_names, preparation).routes(),
        Route("/openapi.json", api.openapi),
    ]
    app = Guard(Router(routes, default=_not_found), keys)
    return cors.around(app) if cors else app
