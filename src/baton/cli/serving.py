"""What the commands that run a server share."""

import argparse
import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from baton.core.errors import StartupError
from baton.deploy.options import Options
from baton.node.collecting import collect_rarely
from baton.node.hide_torch import hide_torch
from baton.telemetry.logs import configure_log

if TYPE_CHECKING:
    from baton.deploy.setup import Wiring
    from baton.engine.base import RouterEngine
    from baton.serve.server import HttpSettings

_MOST_FRONTS = 256


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log-format", choices=("text", "json"), default="text", help="(default: %(default)s)")
    parser.add_argument("--enable-log-requests", action="store_true", help="log each request's steps, never its text")


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    text = "processes that serve the API on that port (default: %(default)s)"
    add("--api-server-count", "-asc", type=int, default=1, metavar="N", help=text)
    add("--api-key", nargs="+", metavar="KEY", help="keys, of which a request needs one (default: $BATON_API_KEY)")
    text = "needed to change a worker, which an API key then cannot (default: $BATON_ADMIN_KEY)"
    add("--admin-key", nargs=1, metavar="KEY", help=text)
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call it (default: MODEL)")
    text = "how long after SIGTERM requests are ended (default: %(default)s)"
    add("--shutdown-timeout", type=float, default=25, metavar="S", help=text)
    text = "a stream that is silent for this long gets a keep-alive; 0 for none (default: %(default)s)"
    add("--sse-keep-alive-interval", type=float, default=15, metavar="S", help=text)
    text = """sites whose pages may call the API, as '["https://a.example"]' or '["*"]' (default: none)"""
    add("--allowed-origins", type=_json_strings, metavar="JSON", help=text)
    for what in ("methods", "headers"):
        add(
            f"--allowed-{what}", type=_json_strings, metavar="JSON", help=f"the {what} that they may use (default: all)"
        )
    add("--allow-credentials", action="store_true", help="let them send cookies")


def _json_strings(text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        values = json.loads(text)
        if isinstance(values, list) and all(isinstance(one, str) and re.fullmatch("[!-~]+", one) for one in values):
            return values
    raise argparse.ArgumentTypeError(f"""must be a JSON list of words in ASCII, such as '["*"]', not {text!r}""")


def check_port(flag: str, port: int) -> None:
    if not 0 <= port <= 65535:
        raise StartupError(f"{flag} must be from 0 to 65535, not {port}")


def begin(log_format: str, log_requests: bool, worker: str = "") -> None:
    configure_log(log_format, log_requests, worker)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    hide_torch()
    collect_rarely()


@dataclass(frozen=True)
class Http:
    host: str
    port: int
    fronts: int
    api_keys: list[str]
    admin_keys: list[str]
    names: list[str]
    shutdown_timeout_s: float
    keep_alive_s: float
    # The fields of `Cors` that were given.
    cors: dict[str, Any]

    @staticmethod
    def take_from(arguments: dict[str, Any], model: str) -> "Http":
        check_port("--port", port := arguments.pop("port"))
        if not 1 <= (fronts := arguments.pop("api_server_count")) <= _MOST_FRONTS:
            raise StartupError(f"--api-server-count must be from 1 to {_MOST_FRONTS}, not {fronts}")
        timeout_s = _seconds("--shutdown-timeout", arguments.pop("shutdown_timeout"))
        keep_alive_s = _seconds("--sse-keep-alive-interval", arguments.pop("sse_keep_alive_interval"))
        api_keys = _keys("an API key", arguments.pop("api_key"), "BATON_API_KEY")
        admin_keys = _keys("an admin key", arguments.pop("admin_key"), "BATON_ADMIN_KEY")
        names = arguments.pop("served_model_name") or [model]
        host, cors = arguments.pop("host"), _cors(arguments)
        return Http(host, port, fronts, api_keys, admin_keys, names, timeout_s, keep_alive_s, cors)

    def serve(self, make_engine: Callable[[], "RouterEngine"]) -> None:
        import uvloop

        from baton.serve.server import claim_port, serve_http

        with claim_port(self.host, self.port) as sock:
            uvloop.run(serve_http(make_engine(), sock, self._settings()))

    def serve_fronts(self, model: str, options: Options, wiring: "Wiring", *, has_own_workers: bool) -> None:
        from baton.serve.fronts.parent import serve_fronts
        from baton.serve.fronts.setup import Order
        from baton.serve.server import claim_port

        with claim_port(self.host, self.port) as sock:
            serve_fronts(Order(model, options, wiring, self._settings(), self.fronts, has_own_workers), sock)

    def _settings(self) -> "HttpSettings":
        from baton.api.cors import Cors
        from baton.api.guard import Keys
        from baton.serve.server import HttpSettings

        keys, cors = Keys(self.api_keys, self.admin_keys), Cors(**self.cors) if self.cors else None
        return HttpSettings(self.names, keys, self.shutdown_timeout_s, self.keep_alive_s, cors)


def _seconds(flag: str, seconds: float) -> float:
    if not 0 <= seconds <= 86_400:
        raise StartupError(f"{flag} must be from 0 to 86400, not {seconds}")
    return seconds


def _cors(arguments: dict[str, Any]) -> dict[str, Any]:
    fields = {name: arguments.pop(f"allowed_{name}") for name in ("origins", "methods", "headers")}
    fields["credentials"] = arguments.pop("allow_credentials") or None
    given = {name: value for name, value in fields.items() if value is not None}
    if given and "origins" not in given:
        raise StartupError("no other site may call the API until --allowed-origins names it; give that flag too")
    for origin in given.get("origins", ()):
        # A browser sends it in just this form, so any other would never match.
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*A-Z]+", origin):
            raise StartupError(f"--allowed-origins takes * or SCHEME://HOST[:PORT] in lower case, not {origin!r}")
    return given


def _keys(kind: str, given: list[str] | None, variable: str) -> list[str]:
    keys = given or ([os.environ[variable]] if variable in os.environ else [])
    # An unset shell variable must not leave a server open that was meant to be guarded.
    if not all(key and key == key.strip() for key in keys):
        raise StartupError(f"{kind} cannot be empty, or begin or end with a space")
    return keys
