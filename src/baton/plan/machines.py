"""The workers that a plan is made for: this machine's, or ones of which only figures are known."""

from typing import NamedTuple

from baton.backends.choose import AnyBackend
from baton.backends.graph import Graph
from baton.core.errors import StartupError
from baton.deploy import host
from baton.deploy.deployment import worker_config
from baton.deploy.options import Options
from baton.deploy.sizing import GPU_MEMORY, gpu_model_bytes, size_all_pools, size_pools, with_room_for
from baton.plan.calibration import calibrate
from baton.plan.costs import Work, weight_bytes_read
from baton.plan.estimates import stated_costs
from baton.plan.fleet import Hardware
from baton.plan.layouts import Machines

# Of copies between workers on one host.
_LOCAL_LINK_BYTES_PER_S = 4e9


class DataSheet(NamedTuple):
    """For one worker."""

    flops: float
    memory_bytes_per_s: float
    memory_bytes: int


def stated_machines(
    graph: Graph, options: Options, context: int, count: int, sheet: DataSheet, link_bytes_per_s: float
) -> Machines:
    spec, model_bytes = graph.state_spec(options.block_size), gpu_model_bytes(graph, options)
    (pools,) = size_pools(spec, [(options, context)], model_bytes, sheet.memory_bytes, GPU_MEMORY)
    hardware = Hardware(stated_costs(graph, sheet.flops, sheet.memory_bytes_per_s), link_bytes_per_s)
    return Machines(count, worker_config(options, graph, {}, pools, context, on_gpu=True), hardware)


def local_machines(
    graph: Graph, backend: AnyBackend, options: Options, context: int, count: int, link_bytes_per_s: float | None
) -> list[Machines]:
    """Without --threads they share this machine's cores, and then one worker with all the cores is a rival too."""
    backend = with_room_for(backend, graph)
    backend.check(graph)
    cores, on_gpu = int(min(len(host.physical_cores()), host.cpu_quota())) or 1, bool(backend.gpus)
    shares_cores = not on_gpu and options.threads is None
    if shares_cores and count > cores:
        raise StartupError(f"{count} workers cannot share {cores} cores: give --threads for workers on hosts like this")
    spec = graph.state_spec(options.block_size)

    def machines(count: int) -> Machines:
        pools = size_all_pools(spec, [(options, context)] * (count if shares_cores else 1), graph, backend, 1)[0]
        config = worker_config(options, graph, {}, pools, context, on_gpu)
        costs = calibrate(graph, backend, options.threads or max(1, cores // count), config, context)
        return Machines(count, config, Hardware(costs, link_bytes_per_s or _LOCAL_LINK_BYTES_PER_S))

    if not shares_cores or count == 1:
        return [machines(count)]
    several, one, weight_bytes = machines(count), machines(1), weight_bytes_read(graph)
    # One row on all cores is bound by memory, so it shows what the workers have to share.
    bytes_per_s = weight_bytes / one.hardware.costs.seconds(Work(1, 1, 0, 0, 0))
    hardware = several.hardware._replace(weight_bytes=weight_bytes, shared_bytes_per_s=bytes_per_s)
    return [several._replace(hardware=hardware), one]
