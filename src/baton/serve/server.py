"""The HTTP server around an engine, from the open port to the last reply."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Iterator, Sequence

import uvicorn

from baton.api.app import create_app
from baton.api.cors import Cors
from baton.api.guard import Keys
from baton.core.errors import StartupError
from baton.engine.base import RouterEngine
from baton.engine.cluster import ClusterEngine
from baton.serve.connection import Connection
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


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: RouterEngine) -> None:
        super().__init__(config)
        self._engine = engine

    async def on_tick(self, counter: int) -> bool:
        """The port stays open until the last running request has ended, to refuse new ones and to answer scrapers."""
        return await super().on_tick(counter) or not (self._engine.accepting or self._engine.load())

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handling raises the signal again at the end, so a clean stop would look like a crash."""
        yield


async def serve_http(
    engine: RouterEngine,
    sock: socket.socket,
    names: Sequence[str],
    keys: Keys,
    shutdown_timeout_s: float,
    keep_alive_s: float,
    cors: Cors | None,
) -> None:
    loop = asyncio.get_running_loop()

    class ClientOrWorker(Connection):
        admit_worker = engine.admit if isinstance(engine, ClusterEngine) else None

    config = uvicorn.Config(
        create_app(engine, names, keys, keep_alive_s, cors),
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
    server = _Server(config, engine)

    def stop_now() -> None:
        server.should_exit = True
        engine.abort_requests()
        # Time for the error events to go out. A client that reads nothing is not waited for.
        loop.call_later(1, drop_connections)

    def drop_connections() -> None:
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    def on_signal() -> None:
        if not engine.accepting:
            stop_now()
            return
        _logger.info(
            "stopping: running requests have %g s to finish; a second Ctrl-C ends them now", shutdown_timeout_s
        )
        engine.closing.set()
        loop.call_later(shutdown_timeout_s, stop_now)

    async with engine:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signal_number, on_signal)
        host, port = sock.getsockname()[:2]
        with _port_errors(host, port):
            sock.listen(_BACKLOG)
        # The libraries' objects live for good. Without this, each full collection would stall all streams to scan them.
        gc.freeze()
        for line in engine.describe():
            _logger.info(line)
        if not keys.api and not is_loopback(host):
            _logger.warning("anyone who can reach %s may use this server; set --api-key", host)
        _logger.info("serving %s at http://%s:%d", names[0], f"[{host}]" if ":" in host else host, port)
        await server.serve([sock])
