"""Chat with a server's model. Ctrl-C cancels a reply, and Ctrl-D ends the chat."""

import argparse
import contextlib
import importlib
import math
import sys
from typing import Any

from baton.cli.client import Client, ServerError, printable
from baton.cli.flags import add_server, positive
from baton.core.errors import StartupError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_server(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--temperature", type=float, metavar="X", help="(default: the model's)")
    parser.add_argument("--max-tokens", type=positive(int), metavar="N", help="in a reply (default: the model's)")


def run(url: str, api_key: str | None, system: str | None, **settings: Any) -> None:
    client, interactive = Client(url, api_key), sys.stdin.isatty()
    if not math.isfinite(settings["temperature"] or 0):
        raise StartupError("--temperature must be a finite number")
    try:
        model = str(client.call("GET", "/v1/models")["data"][0]["id"])
    except (LookupError, TypeError) as error:
        raise ServerError(f"{url} lists no model") from error
    for stream in (sys.stdin, sys.stdout):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    if interactive:
        # Importing it gives `input` its line editing.
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")
        print(f"{printable(model)}. Ctrl-C cancels a reply, /new forgets the chat, and Ctrl-D ends it.")
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    with contextlib.suppress(EOFError):
        while True:
            if (line := _read_line(interactive)) == "/new":
                messages = list(opening)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    reply = _show_reply(client, {"model": model, "messages": asked, "stream": True, **settings})
                    messages = [*asked, {"role": "assistant", "content": reply}]
                except ServerError as error:
                    if not interactive:
                        raise
                    print(f"baton: error: {error}", file=sys.stderr)


def _read_line(interactive: bool) -> str:
    try:
        return input("> " if interactive else "").strip()
    except KeyboardInterrupt:
        if not interactive:
            raise
        print()
        return ""


def _show_reply(client: Client, body: dict[str, Any]) -> str:
    """As far as it got."""
    pieces: list[str] = []
    events = client.events("/v1/chat/completions", body)
    try:
        for event in events:
            for choice in event["choices"]:
                print(printable(choice["delta"].get("reasoning_content") or ""), end="", file=sys.stderr, flush=True)
                pieces.append(choice["delta"].get("content") or "")
                print(printable(pieces[-1]), end="", flush=True)
                if choice.get("finish_reason") == "length":
                    print(" [out of length]", end="", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        print(" [cancelled]", end="")
    finally:
        events.close()
        print(flush=True)
    return "".join(pieces)
