"""The routes for operators: probes, metrics, the status page, and changes to workers."""

import os
from functools import partial
from importlib.resources import files
from typing import Literal

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from baton.api.bodies import Body
from baton.api.engine import Engine, FrontStatus, Overview, Survey
from baton.api.http import json_response
from baton.api.preparation import Preparation
from baton.api.steering import STEERING_PATHS
from baton.core.errors import InvalidRequestError, UnavailableError

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{
        f"/page/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "server", "dom", "charts", "tables", "chat")
    },
}
# Routes that change the server lie under these, and need the admin key if there is one.
ADMIN_PREFIXES = "/workers/", *STEERING_PATHS
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class WorkerChange(Body, kw_only=True):
    role: Literal["prefill", "decode", "both"] | None = None
    draining: bool | None = None


class Operations:
    def __init__(self, engine: Engine, model_name: str, preparation: Preparation, survey: Survey | None) -> None:
        self._engine, self._model_name, self._preparation = engine, model_name, preparation
        self._survey = survey or self._own_overview

    def routes(self) -> list[Route]:
        return [
            Route("/health", self._health),
            Route("/status", self._status),
            Route("/activity", self._activity),
            Route("/metrics", self._metrics),
            Route("/get_load", self._load),
            Route("/workers/{worker}", self._change_worker, methods=["PATCH"]),
            *(Route(path, partial(_page_file, *file)) for path, file in PAGE_FILES.items()),
        ]

    async def _own_overview(self, *, with_activity: bool = False) -> Overview:
        return self._engine

    async def _health(self, request: Request) -> Response:
        if not self._engine.healthy():
            is_stopping = self._engine.is_stopping
            raise UnavailableError("the server is shutting down" if is_stopping else "no worker is making progress")
        return json_response({"status": "ok"})

    async def _status(self, request: Request) -> Response:
        status = {"model": self._model_name, **(await self._survey()).status()}
        status.setdefault("fronts", [FrontStatus("front-0", os.getpid(), "ready", status["requests"], 0)])
        return json_response(status)

    async def _activity(self, request: Request) -> Response:
        return json_response((await self._survey(with_activity=True)).activity())

    async def _metrics(self, request: Request) -> Response:
        return Response((await self._survey()).metrics(), media_type="text/plain; version=0.0.4")

    async def _load(self, request: Request) -> Response:
        return json_response({"load": (await self._survey()).load()})

    async def _change_worker(self, request: Request) -> Response:
        """PATCH, because no page on another site can make a browser send one."""
        change = await self._preparation.decode(request, WorkerChange)
        if change.role is None and change.draining is None:
            raise InvalidRequestError("give role, draining or both")
        return json_response(self._engine.change_worker(request.path_params["worker"], change.role, change.draining))


async def _page_file(name: str, media_type: str, request: Request) -> Response:
    return Response(files("baton.api").joinpath("page", name).read_bytes(), 200, _PAGE_HEADERS, media_type)
