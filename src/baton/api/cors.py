"""Lets pages on other sites call the API, if the operator names them."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.operations import ADMIN_PREFIXES


class Cors(NamedTuple):
    origins: Sequence[str]
    methods: Sequence[str] = ("*",)
    headers: Sequence[str] = ("*",)
    credentials: bool = False

    def around(self, app: ASGIApp) -> ASGIApp:
        """Outside the check of keys, since a browser asks first without one. No other site may change the server."""
        shared = CORSMiddleware(
            app,
            allow_origins=self.origins,
            allow_methods=self.methods,
            allow_headers=self.headers,
            allow_credentials=self.credentials,
            expose_headers=("X-Request-Id", "Request-Id", "Retry-After"),
        )

        async def route(scope: Scope, receive: Receive, send: Send) -> None:
            await (app if scope["path"].startswith(ADMIN_PREFIXES) else shared)(scope, receive, send)

        return route
