"""Predict which layout of workers serves a workload best."""

import argparse
import dataclasses
import math
import shlex
import sys
from pathlib import Path
from typing import Any

from baton.cli.flags import add_model, add_targets, check_writable, positive
from baton.core.errors import StartupError
from baton.deploy.host import physical_cores
from baton.deploy.options import Options, add_options, as_flags

_OPTIONS = {
    *("dtype", "quantization", "device", "threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("target_itl_ms", "block_size", "kv_cache_tokens", "state_slots", "enable_prefix_caching", "max_local_prefill"),
    *("revision", "kv_cache_dtype"),
}
_SHOWN_LAYOUTS, _GPUS_PER_HOST = 12, 8
# See docs/planning.md.
_ROUTER_TOKENS_PER_S = 10_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_model(parser)
    add = parser.add_argument
    add("--workers", type=positive(int, 256), default=2, metavar="N", help="(default: %(default)s)")
    add("--rate", type=positive(float), metavar="R", help="Poisson arrivals, in requests/s")
    add("--input-tokens", type=positive(int), default=128, metavar="N", help="with --rate (default: %(default)s)")
    add("--output-tokens", type=positive(int), default=128, metavar="N", help="with --rate (default: %(default)s)")
    add("--trace", type=Path, metavar="FILE", help="a trace in Mooncake's format, in place of --rate")
    add("--requests", type=positive(int, 10**6), metavar="N", help="in each simulation (default: enough to settle)")
    add_targets(parser)
    add("--tflops", type=positive(float), metavar="X", help="a worker's peak; without it, this machine is measured")
    add("--memory-gb-per-s", type=positive(float), metavar="X", help="a worker's memory bandwidth, with --tflops")
    add("--memory-gib", type=positive(float), default=80, metavar="X", help="with --tflops (default: %(default)s)")
    add("--link-gb-per-s", type=positive(float), metavar="X", help="(default: 25 with --tflops, else shared memory)")
    add("--all", action="store_true", help=f"show every layout, not only the best {_SHOWN_LAYOUTS}")
    add("--json", type=Path, metavar="FILE", help="save every prediction")
    add("--plot", type=Path, metavar="FILE", help="draw the layouts that are shown, as SVG")
    add_options(parser, _OPTIONS.__contains__)


def run(**fields: Any) -> None:
    import msgspec
    from rich.console import Console

    from baton.bench.trace import read_trace
    from baton.bench.workloads import Targets
    from baton.plan.estimates import BANDWIDTH_SHARE, FLOPS_SHARE
    from baton.plan.layouts import ranked, recommended
    from baton.plan.machines import DataSheet
    from baton.plan.planner import Workload, make_plan
    from baton.plan.report import describe_layout, draw, table

    given = {name: fields.pop(name) for name in sorted(_OPTIONS & fields.keys())}
    arguments = argparse.Namespace(**fields)
    if (arguments.rate is None) == (arguments.trace is None):
        raise StartupError("give the workload as either --rate or --trace")
    if (arguments.tflops is None) != (arguments.memory_gb_per_s is None):
        raise StartupError("--tflops and --memory-gb-per-s go together")
    check_writable(arguments.json, arguments.plot)
    # A plain worker is a fair rival only with its chunks sized for the target.
    given.setdefault("target_itl_ms", max(1, min(arguments.itl_ms, arguments.gap_ms)))
    sheet = arguments.tflops and DataSheet(
        arguments.tflops * 1e12, arguments.memory_gb_per_s * 1e9, int(arguments.memory_gib * 2**30)
    )
    trace = read_trace(arguments.trace) if arguments.trace else []
    workload = Workload(arguments.rate, arguments.input_tokens, arguments.output_tokens, trace, arguments.requests)
    targets, link = (
        Targets(arguments.ttft_ms, arguments.itl_ms, arguments.gap_ms),
        arguments.link_gb_per_s and arguments.link_gb_per_s * 1e9,
    )
    if not sheet:
        print("measuring this machine; keep it otherwise idle", file=sys.stderr)
    predictions = make_plan(arguments.model, Options(**given), arguments.workers, sheet, link, workload, targets)
    order, best = ranked(predictions, targets), recommended(predictions, targets)
    shown = [one for place, one in enumerate(order) if arguments.all or place < _SHOWN_LAYOUTS or not one.prefill]

    Console(highlight=False).print(table(shown))
    basis = f"{FLOPS_SHARE:.0%} of the stated FLOPS and {BANDWIDTH_SHARE:.0%} of the stated bandwidth"
    print(f"\nThese are estimates, from {basis if sheet else 'step times measured on this machine'}.")
    if not all(one.simulated for one in shown):
        print("~ is inferred from the simulated layouts nearest to it.")
    if any(one.overloaded for one in shown):
        print("Under overload the queue grows without end, so in the long run no request meets the targets.")
    if (taken := max(one.requests for one in predictions)) < len(trace):
        print(f"Each simulation took {taken:,} of the trace's {len(trace):,} requests, from its start (--requests).")
    if not all(one.settled for one in shown if one.simulated):
        print("The requests were too few for queues to settle, so this may be too hopeful. Raise --requests.")
    verdict = "Disaggregate" if best.prefill else "Do not disaggregate"
    print(f"{verdict}: {describe_layout(best)} keeps {best.within_targets:.0%} of requests within the targets.")
    if order[0].prefill and not best.prefill:
        print("Disaggregating would add under 5%, which is within the error.")
    if best.within_targets < 0.9:
        print("No layout reaches 90%: this workload needs more or faster workers, or looser targets.")
    if (routers := math.ceil(best.output_tokens_per_s / _ROUTER_TOKENS_PER_S)) > 1:
        print(f"That is more tokens than one router relays: run the line below as {routers} smaller cells.")
    workers = {"prefill": round(best.prefill), "decode": round(best.decode) if best.prefill + best.decode > 1 else 0}
    per_host = _GPUS_PER_HOST if sheet else len(physical_cores()) // given.get("threads", 1)
    needs_hosts = arguments.workers > max(1, per_host)
    flags = (
        as_flags({name: count for name, count in workers.items() if count} | given) + ["--ray", "auto"] * needs_hosts
    )
    print(f"\n{shlex.join(['baton', 'serve', arguments.model, *flags])}")
    if arguments.json:
        saved = {"format": 1, "layouts": [dataclasses.asdict(one) for one in order], "recommended": order.index(best)}
        arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(saved)) + b"\n")
    if arguments.plot:
        arguments.plot.write_text(draw(shown), "utf-8")
