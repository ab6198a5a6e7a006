"""What the API needs of whatever stands behind it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from baton.core.request import Request, Update
from baton.text.prompts import Prompter


class FrontStatus(Struct, frozen=True):
    """One of the processes that serve the API."""

    id: str
    pid: int | None
    state: Literal["starting", "ready", "stuck", "stopping"]
    requests: int
    restarts: int


class Steering(Protocol):
    @property
    def paused(self) -> bool: ...

    @property
    def adapter_paths(self) -> Mapping[str, str]: ...

    async def pause(self, mode: Literal["abort", "wait", "keep"]) -> None: ...

    async def resume(self) -> None: ...

    async def reset_prefix_cache(self) -> None: ...

    async def update_weights(self, path: str) -> None: ...

    async def load_adapter(self, name: str, path: str, *, in_place: bool = False) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...


class Overview(Protocol):
    """What operators are shown."""

    def status(self) -> dict[str, Any]: ...

    def load(self) -> int: ...

    def metrics(self) -> bytes: ...

    def activity(self) -> dict[str, Any]: ...


class Survey(Protocol):
    """For a server of which the engine is only a part."""

    def __call__(self, *, with_activity: bool = False) -> Awaitable[Overview]: ...


class Engine(Overview, Protocol):
    # Its limits may change as workers come and go.
    prompter: Prompter
    # A stop has begun. It takes requests until `closed` is set.
    is_stopping: bool
    closed: asyncio.Event

    @property
    def steering(self) -> Steering: ...

    def submit(
        self, requests: Sequence[Request], on_update: Callable[[Update], object], label: str, ticket: str | None
    ) -> list[str]:
        """Takes all of them and returns their ids, or raises. `on_update` may be called before this returns."""

    def cancel(self, request_id: str, *, answered: bool = False) -> None: ...

    def issue_ticket(self, request: Request, cached_tokens: int, local_host: str) -> str | None:
        """With it, another server can fetch this prompt's state. `local_host` is an address that reaches this one."""

    def change_worker(
        self, worker: str, role: Literal["prefill", "decode", "both"] | None, draining: bool | None
    ) -> dict[str, Any]: ...

    def healthy(self) -> bool: ...
