"""What every request passes through: its id, the keys, and errors turned into replies."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.http import error_response
from baton.api.operations import ADMIN_PREFIXES, PAGE_FILES

# Probes and scrapers have no key. The page's own files hold no data, and it asks its user for the key.
_OPEN_PATHS = "/health", "/metrics", *PAGE_FILES
_REQUEST_ID = re.compile(rb"[\x21-\x7e]{1,200}")


class Keys(NamedTuple):
    """An admin key opens every route. Without one, an API key does. Without any of those, they are open."""

    api: Sequence[str] = ()
    admin: Sequence[str] = ()


class Guard:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        # Digests, so that not even a key's length shows in the time that a comparison takes.
        self._api_digests, self._admin_digests = (
            [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in kind] for kind in keys
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With this set, the router raises its refusals, and they get the same shape as all others.
        scope["app"] = self
        headers = dict(scope["headers"])
        # Only a label: the engine names requests itself, so two with one id cannot collide.
        given_id = headers.get(b"x-request-id", b"")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else secrets.token_hex(12).encode()
        scope["request_id"] = request_id.decode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id), (b"request-id", request_id)]
            await send(message)

        try:
            self._check_key(scope["path"], headers)
            # Any page can make its visitor's browser send a POST, which then says where it comes from.
            if scope["method"] == "POST" and b"origin" in headers and scope["path"].startswith(ADMIN_PREFIXES):
                raise HTTPException(403, "this route changes the server, so no web page may call it")
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            response = error_response(HTTPException(400) if isinstance(error, ClientDisconnect) else error, scope)
            # These lead back to the future that holds the error, which would keep the body until the next collection.
            error.__traceback__ = error.__cause__ = error.__context__ = None
            await response(scope, receive, send_with_id)

    def _check_key(self, path: str, headers: dict[bytes, bytes]) -> None:
        if path in _OPEN_PATHS or _has_key(headers, self._admin_digests):
            return
        has_api_key = _has_key(headers, self._api_digests)
        if self._admin_digests and path.startswith(ADMIN_PREFIXES):
            if has_api_key:
                raise HTTPException(403, "this route changes the server, so it needs the admin key (--admin-key)")
            raise _unauthorized("the admin key")
        if self._api_digests and not has_api_key:
            raise _unauthorized("the API key")


def _has_key(headers: dict[bytes, bytes], known_digests: list[bytes]) -> bool:
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    offered = bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    digests = [hashlib.sha256(key).digest() for key in offered]
    return sum(hmac.compare_digest(digest, known) for digest in digests for known in known_digests) > 0


def _unauthorized(key: str) -> HTTPException:
    problem = f"{key} is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    return HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
