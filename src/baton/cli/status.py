"""Show a server's workers and their pools."""

import argparse
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from baton.cli.client import Client, ServerError, printable
from baton.cli.flags import add_server
from baton.core.state import Kind
from baton.deploy.pools import POOL_NAMES

if TYPE_CHECKING:
    from rich.console import RenderableType


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_server(parser)
    parser.add_argument("--watch", action="store_true", help="again every second, until Ctrl-C")
    parser.add_argument("--json", dest="as_json", action="store_true", help="as GET /status gives it, on one line")


def run(url: str, api_key: str | None, watch: bool, as_json: bool) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    client, console = Client(url, api_key), Console(highlight=False)
    if not console.is_terminal:
        console.width = 200

    def view() -> "RenderableType":
        status = client.call("GET", "/status")
        try:
            return Text(json.dumps(status)) if as_json else _table(status)
        except (LookupError, TypeError) as error:
            raise ServerError(f"{url} does not answer like Baton") from error

    def views() -> Iterator["RenderableType"]:
        """Once it is watching, a server that goes away is only news."""
        yield view()
        while watch:
            time.sleep(1)
            try:
                yield view()
            except ServerError as error:
                yield Text(json.dumps({"error": str(error)}) if as_json else str(error))

    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for latest in views():
                live.update(latest, refresh=True)
    else:
        for latest in views():
            console.print(latest, soft_wrap=as_json)


def _pool(kind: Kind, pool: dict[str, int], page_tokens: int | None) -> str:
    """An older server does not give the size of a page."""
    size, unit = (1, "slots") if kind == "state" else (page_tokens, "tokens") if page_tokens else (1, "pages")
    return f"{POOL_NAMES[kind]} {size * pool['used']:,}/{size * pool['total']:,} {unit}"


def _table(status: dict[str, Any]) -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    counts = (Column(name, justify="right") for name in ("run", "wait", "prefilled", "generated", "in/out"))
    table = Table(
        Column("worker", overflow="fold"),
        "role",
        "state",
        "pools held",
        *counts,
        box=None,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for worker in status["workers"]:
        counters = worker["counters"]
        pools = "\n".join(
            _pool(kind, pool, worker.get("page_tokens")) for kind, pool in sorted(worker["pools"].items())
        )
        if store := worker.get("stored_cache"):
            pools += f"\nstored {store['used_bytes'] / 1e9:,.2f}/{store['limit_bytes'] / 1e9:g} GB, {store['state']}"
        numbers = worker["running"], worker["waiting"], counters["prefill_tokens"], counters["generated_tokens"]
        ranks = len(worker.get("ranks", ()))
        name = worker["id"] + f" ({ranks} ranks)" * (ranks > 1)
        cells = [name, worker["role"], worker["state"], pools, *(f"{number:,}" for number in numbers)]
        table.add_row(
            *(Text(printable(cell)) for cell in cells), f"{counters['handoffs_in']}/{counters['handoffs_out']}"
        )
    notes = "; paused" * status.get("paused", False) + "; the same-answer promise is off" * (not status["same_answer"])
    if len(fronts := status.get("fronts", ())) > 1:
        notes += f"; {sum(front['state'] == 'ready' for front in fronts)} of {len(fronts)} fronts ready"
    return Group(Text(printable(f"{status['model']}: {status['requests']} live requests{notes}")), table)
