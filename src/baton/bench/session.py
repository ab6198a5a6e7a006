"""Runs the chosen workloads against one server, with a progress bar."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import aiohttp
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.bench.client import Client
from baton.bench.prompts import Prompts
from baton.bench.results import Run
from baton.bench.trace import TraceEntry
from baton.bench.workloads import FIXED_WORKLOADS, Figures, Targets, Workloads

# How long a server may say nothing, queueing included, before a request counts as failed.
_SILENCE_S = 600


@dataclass(frozen=True)
class Plan:
    workloads: list[str]
    rates_per_s: list[float]
    requests_per_rate: int
    prompt_tokens: int
    output_tokens: int
    trace: list[TraceEntry]
    targets: Targets


async def run_plan(
    plan: Plan,
    url: str,
    *,
    model: str | None,
    label: str | None,
    api_key: str | None,
    encoder_for: Callable[[str], Callable[[str], list[int]]],
) -> Run:
    console = Console(stderr=True)
    # Redrawn only when a request ends: a timer would take cycles from a server on the same machine.
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    bar = progress.add_task("warming up")
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        # A connection per request, since some servers close idle ones without warning.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_S),
    ) as session:
        client = Client(session, url, lambda: progress.update(bar, advance=1, refresh=True))
        client.model = model or await client.first_model()
        workloads = Workloads(client, Prompts(encoder_for(client.model)), plan.targets)
        stages: list[tuple[str, int, Callable[[], Awaitable[Figures]]]] = [
            (name, FIXED_WORKLOADS[name], getattr(workloads, name)) for name in plan.workloads
        ]
        for rate in plan.rates_per_s:
            stage = partial(workloads.poisson, rate, plan.requests_per_rate, plan.prompt_tokens, plan.output_tokens)
            stages.append((f"{rate:g} requests/s", plan.requests_per_rate, stage))
        if plan.trace:
            stages.append(("trace", len(plan.trace), partial(workloads.replay, plan.trace)))
        figures = {}
        with progress:
            progress.update(bar, total=1 + sum(requests for _, requests, _ in stages))
            await workloads.ask(workloads.prompts.fresh(64), 4)
            for name, _, run_stage in stages:
                progress.update(bar, description=name, refresh=True)
                figures[name] = await run_stage()
    return Run(label=label or client.model, url=url, model=client.model, figures=figures)
