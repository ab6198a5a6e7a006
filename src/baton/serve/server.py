"""The HTTP server around an engine, from the open port to the last reply."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import uvicorn

from baton.api.app import create_app
from baton.api.cors import Cors
from baton.api.engine import Survey
from baton.api.guard import Keys
from baton.core.errors import StartupError
from baton.engine.base import RouterEngine
from baton.engine.cluster import ClusterEngine
from baton.serve.connection import Connection, Stopping
from baton.transport.sockets import is_loopback

# The kernel drops a client that has taken no data for this long, which cancels its request like any hang-up.
STALLED_CLIENT_S = 30
_SEND_BUFFER_BYTES = 256 << 10
_BACKLOG = 4096
_logger = logging.getLogger("baton")


def claim_port(host: str, port: int) -> socket.socket:
    """Binds now, so that a taken port is reported before the model loads. Connections are refused until it has."""
    with _port_errors(host, port):
        candidates = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = candidates[0]
        sock = socket.socket(family)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)
    # Accepted connections inherit these.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_S * 1000)
    return sock


@contextlib.contextmanager
def _port_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from error


@dataclass(frozen=True)
class HttpSettings:
    names: Sequence[str]
    keys: Keys
    shutdown_timeout_s: float
    keep_alive_s: float
    cors: Cors | None
    started_at: float = field(default_factory=time.time)


def open_port(sock: socket.socket, settings: HttpSettings, banner: list[str]) -> None:
    host, port = sock.getsockname()[:2]
    with _port_errors(host, port):
        sock.listen(_BACKLOG)
    # The libraries' objects live for good. Without this, each full collection would stall all streams to scan them.
    gc.freeze()
    for line in banner:
        _logger.info(line)
    if not settings.keys.api and not is_loopback(host):
        _logger.warning("anyone who can reach %s may use this server; set --api-key", host)
    _logger.info("serving %s at http://%s:%d", settings.names[0], f"[{host}]" if ":" in host else host, port)


def stop_on_signals(settings: HttpSettings, stop: Callable[[], object], stop_now: Callable[[], object]) -> None:
    def on_first() -> None:
        notice = "stopping: running requests have %g s to finish; a second Ctrl-C ends them now"
        _logger.info(notice, settings.shutdown_timeout_s)
        handle(stop_now)
        stop()

    def handle(handler: Callable[[], object]) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, handler)

    handle(on_first)


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        engine: RouterEngine,
        settings: HttpSettings,
        admit: Callable[[socket.socket, int], object] | None,
        fronts: int = 1,
        survey: Survey | None = None,
    ) -> None:
        class ClientOrWorker(Connection):
            admit_worker = staticmethod(admit) if admit else None

        ClientOrWorker.fronts = fronts
        config = uvicorn.Config(
            create_app(
                engine, settings.names, settings.keys, settings.keep_alive_s, settings.cors, survey, settings.started_at
            ),
            http=ClientOrWorker,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            # Longer than clients keep an idle connection, so that the server never closes one that is being reused.
            timeout_keep_alive=75,
        )
        super().__init__(config)
        self._engine, self._settings, self._connection_class = engine, settings, ClientOrWorker
        self._new_connection = partial(ClientOrWorker, config, self.server_state, {})

    async def adopt(self, sock: socket.socket) -> None:
        """Serves a connection that another process has accepted."""
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(self._new_connection, sock)

    def stop(self, welcome_s: float = 0) -> None:
        """Connections that are made within `welcome_s` are still served. A second call extends nothing."""
        loop, timeout_s = asyncio.get_running_loop(), self._settings.shutdown_timeout_s
        welcomes_until, deadline = loop.time() + welcome_s, loop.time() + timeout_s
        if earlier := self._connection_class.stopping:
            welcomes_until, deadline = min(welcomes_until, earlier.welcomes_until), earlier.deadline
        self._connection_class.stopping = Stopping(welcomes_until, deadline)
        self._engine.is_stopping = True
        self._wind_down()
        loop.call_later(timeout_s, self.stop_now)

    def stop_now(self) -> None:
        self.should_exit = True
        self._engine.abort_requests()
        # Time for the error events to go out. A client that reads nothing is not waited for.
        asyncio.get_running_loop().call_later(1, self._drop_connections)

    async def on_tick(self, counter: int) -> bool:
        """In a stop, the port stays open until it is done, to refuse new requests and to answer scrapers."""
        if self._engine.is_stopping:
            self._wind_down()
        return await super().on_tick(counter) or self._is_done()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handling raises the signal again at the end, so a clean stop would look like a crash."""
        yield

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))

    def _wind_down(self) -> None:
        for connection in self._connections():
            connection.wind_down()

    def _is_done(self) -> bool:
        """It is stopping, and has no request and no connection left to wait for."""
        if not self._engine.is_stopping or self._engine.load():
            return False
        return not any(connection.is_welcome for connection in self._connections())

    def _drop_connections(self) -> None:
        for connection in self._connections():
            connection.transport.abort()


async def serve_http(engine: RouterEngine, sock: socket.socket, settings: HttpSettings) -> None:
    admit = (lambda worker, _: engine.admit(worker)) if isinstance(engine, ClusterEngine) else None
    server = HttpServer(engine, settings, admit)
    async with engine:
        stop_on_signals(settings, server.stop, server.stop_now)
        open_port(sock, settings, engine.describe())
        await server.serve([sock])
