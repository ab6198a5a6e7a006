"""Measure an OpenAI-compatible server."""

import argparse
from collections.abc import Callable
from pathlib import Path

from baton.cli.flags import add_server, add_targets, check_writable, positive
from baton.core.errors import StartupError

_WORKLOADS = ["single", "prefill", "batch", "mixed", "chat"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=lambda **fields: run(argparse.Namespace(**fields)))
    add = parser.add_argument
    add_server(parser)
    add("--workloads", nargs="+", choices=_WORKLOADS, help="(default: all, unless --rates or --trace is given)")
    add("--rates", nargs="+", type=positive(float), default=[], metavar="R", help="Poisson rates, in requests/s")
    add("--requests", type=positive(int), default=32, metavar="N", help="at each rate (default: %(default)s)")
    add("--input-tokens", type=positive(int), default=128, metavar="N", help="at each rate (default: %(default)s)")
    add("--output-tokens", type=positive(int), default=128, metavar="N", help="at each rate (default: %(default)s)")
    add("--trace", type=Path, metavar="FILE", help="replay a trace in Mooncake's format")
    add_targets(parser)
    add("--model", help="the model to ask for (default: the server's first)")
    add("--tokenizer", metavar="MODEL", help="a hub name, folder or GGUF file (default: the model's name)")
    add("--revision", help="the tokenizer's branch, tag or commit on the hub (default: main)")
    add("--label", help="names this run in tables and plots (default: the model's name)")
    add("--json", type=Path, metavar="FILE", help="save the run")
    add("--plot", type=Path, metavar="FILE", help="draw the runs as SVG")
    add("--compare", nargs="+", type=Path, default=[], metavar="FILE", help="show saved runs, and measure nothing")


def run(arguments: argparse.Namespace) -> None:
    import msgspec
    import uvloop
    from rich.console import Console

    from baton.bench.plot import plot
    from baton.bench.results import load_run, table
    from baton.bench.session import Plan, run_plan
    from baton.bench.trace import read_trace
    from baton.bench.workloads import Targets

    check_writable(arguments.json, arguments.plot)
    if arguments.compare and (arguments.workloads or arguments.rates or arguments.trace or arguments.json):
        raise StartupError("--compare only shows saved runs: measure first with --json, then compare the files")
    runs = [load_run(path) for path in arguments.compare]
    if not runs:
        plan = Plan(
            workloads=arguments.workloads or ([] if arguments.rates or arguments.trace else _WORKLOADS),
            rates_per_s=arguments.rates,
            requests_per_rate=arguments.requests,
            prompt_tokens=arguments.input_tokens,
            output_tokens=arguments.output_tokens,
            trace=read_trace(arguments.trace) if arguments.trace else [],
            targets=Targets(arguments.ttft_ms, arguments.itl_ms, arguments.gap_ms),
        )
        measuring = run_plan(
            plan,
            arguments.url,
            model=arguments.model,
            label=arguments.label,
            api_key=arguments.api_key,
            encoder_for=lambda model: _encoder(arguments.tokenizer or model, arguments.revision),
        )
        runs = [uvloop.run(measuring)]
    Console().print(table(runs))
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(runs[0])) + b"\n")
    if arguments.plot:
        arguments.plot.write_text(plot(runs), "utf-8")


def _encoder(model: str, revision: str | None) -> Callable[[str], list[int]]:
    from tokenizers import Tokenizer

    from baton.models.hub import describe_model, find_tokenizer
    from baton.models.loader import tokenizer_of
    from baton.text.files import read_text

    try:
        found = tokenizer_of(find_tokenizer(model, revision))
        if isinstance(found, Path):
            tokenizer = Tokenizer.from_str(read_text(found / "tokenizer.json"))
        else:
            tokenizer = found["tokenizer_object"]
    # The library has no narrower base for what it raises.
    except Exception as error:
        name = describe_model(repr(model), revision)
        raise StartupError(f"cannot load a tokenizer.json for {name}: name a model with --tokenizer") from error
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)
