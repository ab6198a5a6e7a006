"""Errors whose message is meant for the user, and is all that they are shown."""


class BatonError(Exception):
    """The base of every error that Baton raises on purpose."""


class StartupError(BatonError):
    """The model, an option or the machine does not allow the engine to start."""


class InvalidRequestError(BatonError, ValueError):
    """The request can never be served as it is."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class OverloadedError(BatonError):
    """Too many requests are waiting. The same request may succeed later."""


class UnavailableError(BatonError):
    """The engine is shutting down or has no worker."""


class GenerationError(BatonError):
    """The request was accepted and then failed."""


class GrammarError(GenerationError):
    """The request's own grammar is at fault. Its argument says how."""

    def __str__(self) -> str:
        return f"the grammar cannot be followed: {self.args[0]}"


class DeadEndError(GrammarError):
    """The request has ruled out every token."""

    def __str__(self) -> str:
        return str(self.args[0])
