"""From a model, a workload and some workers to a prediction for each layout."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from baton.backends.choose import choose_backend
from baton.backends.torch.backend import TorchBackend
from baton.bench.trace import TraceEntry
from baton.bench.workloads import Targets, poisson_times_s
from baton.core.errors import StartupError
from baton.deploy.options import Options
from baton.deploy.sizing import context_tokens
from baton.models.loader import load_model
from baton.plan.costs import Work
from baton.plan.layouts import CELL_WORKERS, Machines, Prediction, predict_all
from baton.plan.machines import DataSheet, local_machines, stated_machines
from baton.plan.traffic import Traffic, sample_of

# Arrivals go on for this many times a lone request's length, so that queues have time to build.
_LIFETIMES, _LEAST_REQUESTS = 8, 200
# What keeps one simulation to a few seconds. A prompt token costs it far less than an output token.
_MOST_TOKENS, _PROMPT_TOKEN_WEIGHT, _REQUEST_WEIGHT = 150_000, 0.02, 20


class Workload(NamedTuple):
    # Either a rate with lengths, or a trace.
    rate_per_s: float | None
    input_tokens: int
    output_tokens: int
    trace: list[TraceEntry]
    requests: int | None


def make_plan(
    model_name: str,
    options: Options,
    workers: int,
    sheet: DataSheet | None,
    link_bytes_per_s: float | None,
    workload: Workload,
    targets: Targets,
) -> list[Prediction]:
    backend = TorchBackend("triton") if sheet else choose_backend(options.device, options.backend)
    model = load_model(
        model_name,
        options.weight_type,
        backend.quantization(options.quantization),
        weights=False,
        revision=options.revision,
        served_tokens=options.max_model_len,
    )
    graph = backend.paged(model.graph, options.page_type, options.weight_type)
    context = context_tokens(options, model.max_length)
    lengths = [(one.input_length, max(1, one.output_length)) for one in workload.trace]
    lengths = lengths or [(workload.input_tokens, workload.output_tokens)]
    _check_fit(lengths, context, "the model's context (--max-model-len)")
    if sheet:
        rivals = [stated_machines(graph, options, context, workers, sheet, link_bytes_per_s or 25e9)]
    else:
        rivals = local_machines(graph, backend, options, context, workers, link_bytes_per_s)
    _check_fit(lengths, rivals[0].config.max_length, "a worker's cache")
    source = partial(_traffic, workload, workload.requests or _enough_requests(rivals[0], workload, lengths))
    processes = min(len(os.sched_getaffinity(0)), workers, CELL_WORKERS)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return [one for machines in rivals for one in predict_all(machines, source, targets, pool)]


def _check_fit(lengths: list[tuple[int, int]], limit: int, what: str) -> None:
    if (longest := max(map(sum, lengths))) > limit:
        raise StartupError(f"a request has {longest} tokens, but {what} holds {limit}")


def _enough_requests(machines: Machines, workload: Workload, lengths: list[tuple[int, int]]) -> int:
    prompt, output = (sum(column) / len(lengths) for column in zip(*lengths, strict=True))
    affordable = _MOST_TOKENS / (output + _PROMPT_TOKEN_WEIGHT * prompt + _REQUEST_WEIGHT)
    if workload.rate_per_s is None:
        return math.ceil(affordable)
    seconds, rows = machines.hardware.costs.seconds, machines.config.step_tokens
    lifetime_s = output * seconds(Work(1, 1, 1, 0, 0)) + prompt / rows * seconds(Work(rows, 0, 1, 0, 0))
    wanted = _LIFETIMES * lifetime_s * workload.rate_per_s * min(1, CELL_WORKERS / machines.workers)
    return math.ceil(min(affordable, max(_LEAST_REQUESTS, wanted)))


def _traffic(workload: Workload, requests: int, share: float) -> Traffic:
    if workload.rate_per_s is None:
        return sample_of(workload.trace, share, requests)
    times_s = poisson_times_s(workload.rate_per_s * share, requests)
    entries = [TraceEntry(1000 * at_s, workload.input_tokens, workload.output_tokens) for at_s in times_s]
    return Traffic(entries, workload.rate_per_s * share, goes_on=True)
