"""Errors, in the shape that each API's clients expect."""

import logging
import traceback
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from baton.core.errors import BatonError, InvalidRequestError, OverloadedError, UnavailableError

CONTEXT_OVERFLOW = "context_length_exceeded"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_logger = logging.getLogger("baton")


class Problem(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def for_openai(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def for_path(self, path: str) -> dict[str, Any]:
        return self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()


def describe(error: Exception) -> Problem:
    if isinstance(error, InvalidRequestError):
        return Problem(
            404 if error.code in ("model_not_found", "not_found") else 400, str(error), error.param, error.code
        )
    if isinstance(error, OverloadedError):
        return Problem(429, str(error), code="rate_limit_exceeded")
    if isinstance(error, BatonError):
        return Problem(503 if isinstance(error, UnavailableError) else 500, str(error))
    if isinstance(error, HTTPException):
        return Problem(error.status_code, error.detail, code="invalid_api_key" if error.status_code == 401 else None)
    # Without the exception's own text, which may quote the prompt.
    stack = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("a request hit a bug in Baton\nTraceback:\n%s%s", stack, type(error).__name__)
    return Problem(500, "an internal error occurred; the server's log has the details")
