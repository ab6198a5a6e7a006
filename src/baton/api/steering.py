"""The routes that change what is served, as vLLM, SGLang and prime-rl spell them."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from baton.api.bodies import Body
from baton.api.engine import Steering
from baton.api.http import json_response
from baton.api.preparation import Preparation
from baton.core.errors import InvalidRequestError


class PauseQuery(msgspec.Struct):
    mode: Literal["abort", "wait", "keep"] = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class WeightsBody(Body, kw_only=True):
    model_path: str


class WeightsFolderBody(WeightsBody, kw_only=True):
    model_path: str = msgspec.field(name="weight_dir")


class AdapterName(Body, kw_only=True):
    lora_name: str


class AdapterBody(AdapterName, kw_only=True):
    lora_path: str
    load_inplace: bool | None = None


STEERING_BODIES: dict[str, type[Body]] = {
    "/update_weights_from_disk": WeightsBody,
    "/update_weights": WeightsFolderBody,
    "/v1/load_lora_adapter": AdapterBody,
    "/load_lora_adapter": AdapterBody,
    "/v1/unload_lora_adapter": AdapterName,
}
STEERING_PATHS = "/pause", "/resume", "/reset_prefix_cache", *STEERING_BODIES


class SteeringRoutes:
    def __init__(self, steering: Steering, model_names: Sequence[str], preparation: Preparation) -> None:
        self._steering, self._model_names, self._preparation = steering, model_names, preparation

    def routes(self) -> list[Route]:
        post = partial(Route, methods=["POST"])
        return [
            Route("/is_paused", self._is_paused),
            post("/pause", self._pause),
            post("/resume", self._resume),
            post("/reset_prefix_cache", self._reset_prefix_cache),
            post("/update_weights_from_disk", partial(self._update_weights, WeightsBody)),
            post("/update_weights", partial(self._update_weights, WeightsFolderBody)),
            post("/v1/load_lora_adapter", partial(self._load_adapter, False)),
            post("/load_lora_adapter", partial(self._load_adapter, True)),
            post("/v1/unload_lora_adapter", self._unload_adapter),
        ]

    async def _is_paused(self, request: Request) -> Response:
        return json_response({"is_paused": self._steering.paused})

    async def _pause(self, request: Request) -> Response:
        try:
            query = msgspec.convert(dict(request.query_params), PauseQuery, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"invalid query: {str(error)[:500]}") from error
        await self._steering.pause(mode := "wait" if query.wait_for_inflight_requests else query.mode)
        if query.clear_cache and mode != "keep":
            await self._steering.reset_prefix_cache()
        return json_response({"status": "paused"})

    async def _resume(self, request: Request) -> Response:
        await self._steering.resume()
        return json_response({"status": "resumed"})

    async def _reset_prefix_cache(self, request: Request) -> Response:
        await self._steering.reset_prefix_cache()
        return json_response({"success": True})

    async def _update_weights(self, body_type: type[WeightsBody], request: Request) -> Response:
        body = await self._preparation.decode(request, body_type)
        await self._steering.update_weights(body.model_path)
        return json_response({"success": True, "message": "every worker serves the new weights"})

    async def _load_adapter(self, always_in_place: bool, request: Request) -> Response:
        body = await self._preparation.decode(request, AdapterBody)
        if body.lora_name in self._model_names:
            raise InvalidRequestError("an adapter cannot have the name of the model", "lora_name")
        in_place = always_in_place or bool(body.load_inplace)
        await self._steering.load_adapter(body.lora_name, body.lora_path, in_place=in_place)
        return PlainTextResponse(f"Success: loaded the adapter {body.lora_name!r}")

    async def _unload_adapter(self, request: Request) -> Response:
        body = await self._preparation.decode(request, AdapterName)
        await self._steering.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: unloaded the adapter {body.lora_name!r}")
