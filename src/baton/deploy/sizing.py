"""Shares out the host's memory and cores among the workers."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from baton.backends.buffers import row_floats
from baton.backends.choose import AnyBackend
from baton.backends.graph import Graph
from baton.backends.torch.backend import TorchBackend
from baton.core.errors import StartupError
from baton.core.experts import Sparsity
from baton.core.sizes import describe_bytes
from baton.core.state import Kind, StateSpec
from baton.deploy import host
from baton.deploy.options import Options

DEFAULT_CONTEXT_TOKENS = 32_768
# One to run in, and checkpoints for the next turn, at the prompt's end and at the sequence's end.
_SLOTS_PER_SEQUENCE = 4
# Of the pools' memory, what one sequence's slots may take where an equal share is too little.
_MOST_FOR_FIRST_SLOTS = 0.75
_logger = logging.getLogger("baton")


class Memory(NamedTuple):
    on_gpu: bool
    # What a worker needs beside its weights and pools.
    worker_bytes: int
    # Of what is left, the part that the pools get by default.
    cache_share: float

    @property
    def name(self) -> str:
        return "GPU memory" if self.on_gpu else "memory"


# The rest is for the other programs on the host.
HOST_MEMORY = Memory(False, 128 << 20, 0.5)
# CUDA's context, the activations of a large step, and sampling's scratch.
GPU_MEMORY = Memory(True, 2 << 30, 0.9)
# What --enable-lora keeps of a GPU for each worker.
GPU_ADAPTER_BYTES = 2 << 30


class CoreShare(NamedTuple):
    threads: int
    # Empty if the worker is not pinned.
    cpus: list[int]


def context_tokens(options: Options, model_limit: int | None) -> int:
    if model_limit and (options.max_model_len or 0) > model_limit:
        raise StartupError(f"--max-model-len {options.max_model_len} is more than the model's {model_limit} tokens")
    return options.max_model_len or model_limit or DEFAULT_CONTEXT_TOKENS


def sparsity_of(graph: Graph) -> Sparsity:
    products = list(graph.products([*graph.body, *graph.head]))
    all_bytes, row_bytes = sum(one.spec.size_bytes for one in products), sum(one.read_bytes(1) for one in products)
    return Sparsity(min(one.used / one.matrices for one in products), all_bytes / row_bytes)


def cpu_step_bytes(graph: Graph, options: Options) -> int:
    """The activations of a worker's largest step."""
    return 4 * row_floats(graph) * options.limits(False, sparsity_of(graph).chosen_share).max_num_batched_tokens


def gpu_model_bytes(graph: Graph, options: Options) -> int:
    """A worker's copy of the weights, and the activations of its largest step."""
    backend, step_tokens = TorchBackend("triton"), options.limits(on_gpu=True).max_num_batched_tokens
    return (
        backend.layout(graph).total_bytes
        + backend.activation_bytes(graph, step_tokens)
        + graph.adapts * GPU_ADAPTER_BYTES
    )


def with_roomy_gpus(backend: AnyBackend, graph: Graph) -> AnyBackend:
    """The emptiest GPUs first, without those that other programs have filled. One always stays."""
    if not backend.gpus:
        return backend
    need_bytes = gpu_model_bytes(graph, Options()) + GPU_MEMORY.worker_bytes
    # In whole GiB, so that idle GPUs keep their order.
    gpus = sorted(backend.gpus, key=lambda gpu: -(gpu.free_bytes >> 30))
    return replace(backend, gpus=tuple([gpu for gpu in gpus if gpu.free_bytes > need_bytes] or gpus[:1]))


def with_room_for(backend: AnyBackend, graph: Graph) -> AnyBackend:
    """The same, with a warning for each GPU that is left out."""
    roomy = with_roomy_gpus(backend, graph)
    for gpu in backend.gpus:
        if gpu not in roomy.gpus:
            _logger.warning("cuda:%d is left out: only %s of it is free", gpu.ordinal, describe_bytes(gpu.free_bytes))
    return roomy


def size_all_pools(
    spec: StateSpec, demands: list[tuple[Options, int]], graph: Graph, backend: AnyBackend, host_share: float
) -> list[dict[Kind, int]]:
    host_bytes, gpus = backend.host_weight_bytes(graph, len(demands)), len(backend.gpus)
    if not gpus:
        memory = HOST_MEMORY._replace(cache_share=HOST_MEMORY.cache_share * host_share)
        host_bytes += sum(cpu_step_bytes(graph, options) for options, _ in demands)
        return size_pools(spec, demands, host_bytes, host.available_memory_bytes(), memory)
    # The host keeps a copy, from which a restarted worker loads.
    size_pools(spec, [], host_bytes, host.available_memory_bytes())
    pools: list[dict[Kind, int]] = [{}] * len(demands)
    # The host's other workers take the GPUs that these leave, and share these only when there are too few.
    share = min(1, host_share * gpus / min(gpus, len(demands)))
    asked_share = demands[0][0].gpu_memory_utilization
    memory = GPU_MEMORY._replace(cache_share=(1 if asked_share else GPU_MEMORY.cache_share) * share)
    for turn, gpu in enumerate(backend.gpus[: len(demands)]):
        sharing = demands[turn::gpus]
        model_bytes = sum(gpu_model_bytes(graph, options) for options, _ in sharing)
        pools[turn::gpus] = size_pools(spec, sharing, model_bytes, int(gpu.free_bytes * (asked_share or 1)), memory)
    return pools


def size_pools(
    spec: StateSpec,
    workers: Sequence[tuple[Options, int]],
    weight_bytes: int,
    available_bytes: int,
    memory: Memory = HOST_MEMORY,
) -> list[dict[Kind, int]]:
    """`workers` has each one's options and context length."""
    spare_bytes = available_bytes - weight_bytes - len(workers) * memory.worker_bytes
    if spare_bytes <= 0:
        need = describe_bytes(available_bytes - spare_bytes)
        raise StartupError(
            f"the model needs {need} of {memory.name}, but only {describe_bytes(available_bytes)} is available: "
            f"free some, or use {'fewer workers or ' * (len(workers) > 1)}a smaller model"
        )
    asked = [_asked_sizes(spec, options) for options, _ in workers]
    asked_bytes = sum(count * spec.unit_bytes[kind] for sizes in asked for kind, count in sizes.items())
    if asked_bytes > spare_bytes:
        raise StartupError(
            f"the pools need {describe_bytes(asked_bytes)} of {memory.name}, but only {describe_bytes(spare_bytes)} "
            "is left beside the weights: lower --kv-cache-tokens or --state-slots"
        )
    budget_bytes = int((spare_bytes - asked_bytes) * memory.cache_share / max(1, len(workers)))
    return [
        _fit(spec, sizes, options.limits(memory.on_gpu).max_num_seqs, context, budget_bytes)
        for sizes, (options, context) in zip(asked, workers, strict=True)
    ]


def share_cores(wanted_threads: Sequence[int | None], cores: Sequence[list[int]], quota: float) -> list[CoreShare]:
    """Workers get cores of their own when there are enough, so that one's steps cannot stall another's."""
    unset = sum(threads is None for threads in wanted_threads)
    left = int(min(len(cores), quota)) - sum(threads or 0 for threads in wanted_threads)
    counts = []
    for threads in wanted_threads:
        if threads is None:
            threads = max(1, left // unset)
            left, unset = left - threads, unset - 1
        counts.append(threads)
    if len(counts) == 1 or sum(counts) > len(cores):
        return [CoreShare(threads, []) for threads in counts]
    borders = [len(cores) * sum(counts[:index]) // sum(counts) for index in range(len(counts) + 1)]
    return [
        CoreShare(threads, [cpu for core in cores[borders[index] : borders[index + 1]] for cpu in core])
        for index, threads in enumerate(counts)
    ]


def _asked_sizes(spec: StateSpec, options: Options) -> dict[Kind, int]:
    pages = spec.pages_for(options.kv_cache_tokens or 0)
    sizes = {kind: options.state_slots or 0 if kind == "state" else pages for kind in spec.unit_bytes}
    return {kind: count for kind, count in sizes.items() if count}


def _fit(spec: StateSpec, asked: dict[Kind, int], sequences: int, context: int, budget_bytes: int) -> dict[Kind, int]:
    """Equal shares of the budget, with what one kind cannot use passed on to the others."""
    useful = {
        kind: sequences * (_SLOTS_PER_SEQUENCE if kind == "state" else spec.pages_for(context))
        for kind in spec.unit_bytes
        if kind not in asked
    }
    if "state" in useful:
        # A slot can be as large as thousands of tokens, and with too few, no conversation hits the cache.
        slot_bytes = spec.unit_bytes["state"]
        slots = min(_SLOTS_PER_SEQUENCE, int(_MOST_FOR_FIRST_SLOTS * budget_bytes) // slot_bytes)
        if slots * slot_bytes > budget_bytes // len(useful):
            return _fit(spec, asked | {"state": slots}, sequences, context, budget_bytes - slots * slot_bytes)
    sizes = dict(asked)
    for index, kind in enumerate(sorted(useful, key=lambda kind: useful[kind] * spec.unit_bytes[kind])):
        sizes[kind] = min(useful[kind], budget_bytes // (len(useful) - index) // spec.unit_bytes[kind])
        budget_bytes -= sizes[kind] * spec.unit_bytes[kind]
        if not sizes[kind]:
            raise StartupError("the weights leave no memory for a cache: free some, or start fewer workers")
    return sizes
