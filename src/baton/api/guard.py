"""What every request passes through: its id, the API key, and errors turned into replies."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.http import error_response
from baton.api.operations import PAGE_FILES

# Probes and scrapers have no key. The page's own files hold no data, and it asks its user for the key.
_OPEN_PATHS = "/health", "/metrics", *PAGE_FILES
_REQUEST_ID = re.compile(rb"[\x21-\x7e]{1,200}")


class Guard:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        # Digests, so that not even a key's length shows in the time that a comparison takes.
        self._digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in api_keys]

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
            if self._digests and scope["path"] not in _OPEN_PATHS and not self._has_key(headers):
                problem = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            await error_response(HTTPException(400), scope)(scope, receive, send)
        except Exception as error:
            await error_response(error, scope)(scope, receive, send_with_id)

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        digests = [hashlib.sha256(key).digest() for key in offered]
        return sum(hmac.compare_digest(digest, known) for digest in digests for known in self._digests) > 0
