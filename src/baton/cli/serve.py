"""Serve a model over HTTP."""

import argparse
import os
import signal
import sys
from typing import Any

from baton.core.errors import StartupError
from baton.serve.options import Options, add_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    parser.add_argument(
        "--api-key", nargs="+", metavar="KEY", help="keys, of which a request needs one (default: $BATON_API_KEY)"
    )
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="what clients call it (default: MODEL)")
    parser.add_argument(
        "--shutdown-timeout",
        type=float,
        default=25,
        metavar="S",
        help="how long running requests may take after SIGTERM (default: %(default)s)",
    )
    add_options(parser)


def run(
    model: str,
    host: str,
    port: int,
    api_key: list[str] | None,
    served_model_name: list[str] | None,
    shutdown_timeout: float,
    **options: Any,
) -> None:
    if not 0 <= port <= 65535:
        raise StartupError(f"--port must be from 0 to 65535, not {port}")
    if not 0 <= shutdown_timeout <= 86_400:
        raise StartupError(f"--shutdown-timeout must be from 0 to 86400, not {shutdown_timeout}")
    api_keys = api_key or ([os.environ["BATON_API_KEY"]] if "BATON_API_KEY" in os.environ else [])
    # An unset shell variable must not leave a server open that was meant to be guarded.
    if not all(key and key == key.strip() for key in api_keys):
        raise StartupError("an API key cannot be empty, or begin or end with a space")
    settings = Options(**options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # This process needs only tokenizers. Where PyTorch is installed, transformers would spend seconds importing it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]

    import uvloop

    from baton.serve.engine import LocalEngine
    from baton.serve.server import claim_port, serve_http

    with claim_port(host, port) as sock:
        engine = LocalEngine(model, settings)
        uvloop.run(serve_http(engine, sock, served_model_name or [model], api_keys, shutdown_timeout))
