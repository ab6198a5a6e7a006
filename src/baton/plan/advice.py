"""Says what a plan rests on, which layout to run, and how."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from baton.deploy.options import as_flags
from baton.plan.estimates import BANDWIDTH_SHARE, FLOPS_SHARE
from baton.plan.hosts import Layout, on_each_host
from baton.plan.layouts import Prediction
from baton.plan.machines import Machines, Supply
from baton.plan.planner import Plan
from baton.plan.report import describe_layout
from baton.plan.traffic import Workload

# See docs/planning.md.
_ROUTER_TOKENS_PER_S = 10_000


def notes(
    plan: Plan, supply: Supply, workload: Workload, shown: Sequence[Prediction], best: Prediction
) -> Iterator[str]:
    """`shown` has the highest ranked first."""
    basis = f"{FLOPS_SHARE:.0%} of the stated FLOPS and {BANDWIDTH_SHARE:.0%} of the stated bandwidth"
    yield f"These are estimates, from {basis if supply.sheet else 'step times measured on this machine'}."
    yield from _on_widths(plan.machines, supply)
    if not all(one.simulated for one in shown):
        yield "~ is inferred from the simulated layouts nearest to it."
    if any(one.overloaded for one in shown):
        yield "Under overload the queue grows without end, so in the long run no request meets the targets."
    if (taken := max(one.requests for one in plan.predictions)) < (traced := len(workload.trace)):
        yield f"Each simulation took {taken:,} of the trace's {traced:,} requests at most, from its start (--requests)."
    if not all(one.settled for one in shown if one.simulated):
        yield "The requests were too few for queues to settle, so this may be too hopeful. Raise --requests."
    verdict = "Disaggregate" if best.prefill else "Do not disaggregate"
    yield f"{verdict}: {describe_layout(best.layout)} keeps {best.within_targets:.0%} of requests within the targets."
    if shown[0].prefill and shown[0].within_targets and not best.prefill:
        yield "Disaggregating would add under 5%, which is within the error."
    if best.within_targets < 0.9:
        yield "No layout reaches 90%: this workload needs more or faster workers, or looser targets."
    yield from _on_placement(best.layout, plan.machines, supply)
    if (routers := best.output_tokens_per_s / _ROUTER_TOKENS_PER_S) > 1:
        yield (
            f"That is more tokens than one router relays: add --api-server-count {math.ceil(routers)}, "
            "on several hosts with `baton router` and `baton worker` in the place of --ray."
        )


def serve_flags(layout: Layout, machines: Machines, given: dict[str, Any]) -> list[str]:
    """`given` has the options that the plan was made with."""
    own: dict[str, Any] = {"prefill": layout.prefill} if layout.prefill else {}
    if layout.prefill + layout.decode > 1:
        own["decode"] = layout.decode
    if layout.prefill_ranks != layout.decode_ranks:
        own["prefill_args"] = f"--tensor-parallel-size {layout.prefill_ranks}"
        own["decode_args"] = f"--tensor-parallel-size {layout.decode_ranks}"
    elif layout.decode_ranks > 1:
        own["tensor_parallel_size"] = layout.decode_ranks
    return as_flags(own | given) + ["--ray", "auto"] * (layout.ranks > machines.hosts[0])


def _on_widths(machines: Machines, supply: Supply) -> Iterator[str]:
    if max(machines.by_ranks) == 1:
        return
    yield "(xN) is the ranks in each worker: its --tensor-parallel-size."
    if not machines.gpus_per_host:
        yield "A worker was timed as one process with all its threads. What its ranks exchange is not counted."
        return
    if not supply.sheet:
        yield "One rank of each width was timed alone. The link between ranks was not measured."
    link, handoff = supply.rank_link, next(iter(machines.by_ranks.values())).hardware.link_bytes_per_s / 1e9
    yield (
        f"A host has {machines.gpus_per_host} GPUs, linked at {link.gb_per_s:g} GB/s each way. "
        f"A gather takes {link.latency_us:g} us, and its bytes at {BANDWIDTH_SHARE:.0%} of that speed."
    )
    yield f"Handoffs get {handoff:g} GB/s at each GPU."
    if supply.gpus and not supply.ranks:
        left_out = f" Too small for the model and its longest request: {', '.join(map(str, machines.too_small))}."
        yield f"Widths searched: {', '.join(map(str, machines.by_ranks))}.{left_out * bool(machines.too_small)}"


def _on_placement(layout: Layout, machines: Machines, supply: Supply) -> Iterator[str]:
    if supply.gpus and layout.ranks < supply.gpus:
        yield f"It uses {layout.ranks} of the {supply.gpus} GPUs, because no more such workers fit on the hosts."
    # Placed in another way, the narrow workers may leave no host with room for a wide one.
    if layout.prefill_ranks != layout.decode_ranks and len(machines.hosts) > 1:
        for own, count in Counter(on_each_host(machines.hosts, layout)).items():
            if own.ranks:
                yield f"On {count} host{'s, each' * (count > 1)}: {describe_layout(own, plain='decode')}."
