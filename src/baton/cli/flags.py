"""Flags that several commands have."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

from baton.core.errors import StartupError

DEFAULT_URL = "http://127.0.0.1:8000"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, as NAME:Q4_K_M for GGUF; a folder; or a GGUF file")


def add_server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", nargs="?", default=DEFAULT_URL, type=server_url, help="(default: %(default)s)"
    )
    key = os.environ.get("BATON_API_KEY")
    parser.add_argument("--api-key", default=key, metavar="KEY", help="(default: $BATON_API_KEY)")


def add_targets(parser: argparse.ArgumentParser) -> None:
    for flag, default, what in (("--ttft-ms", 1000, "first-token"), ("--itl-ms", 100, "mean inter-token")):
        text = f"goodput's {what} target (default: {default})"
        parser.add_argument(flag, type=positive(float), default=default, metavar="MS", help=text)
    text = "goodput's target for a reply's longest pause (default: none)"
    parser.add_argument("--gap-ms", type=positive(float), default=math.inf, metavar="MS", help=text)


def check_writable(*paths: Path | None) -> None:
    """Before the work, so that none is lost."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise StartupError(f"cannot write {path}")


def positive(kind: type[float], most: float = 1e9) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 1e-9 <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {most:,.0f}, not {text}")
        return value

    return number


def server_url(text: str) -> str:
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
