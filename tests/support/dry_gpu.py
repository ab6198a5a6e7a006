"""Starts the Triton backend for a GPU that is not there, runs steps on it, and prints what it saw as JSON.

usage: dry_gpu.py FOLDER CAPABILITY SHARED_BYTES RANKS LAYOUT KERNEL...

Tensors are on PyTorch's meta device, which has no values to read. Kernels are not launched, and only those that are
named are compiled, or "all". LAYOUT is one of random_quantized.py's, or empty. It has to be a process without the
interpreter. Of several ranks it is the last, and exchanges nothing. Unless DRY_GPU is set, a product is compiled only
if its tile or its form is new.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import weakref
from array import array
from collections import Counter

import torch
import triton
from random_quantized import in_layout
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from baton.backends.executor import Capacity
from baton.backends.memory import SharedMemory
from baton.backends.shards.cutting import shards_of
from baton.backends.torch import collectives
from baton.backends.torch.backend import TorchBackend
from baton.backends.torch.executor import TorchExecutor
from baton.backends.torch.launches.launch import Launch
from baton.backends.torch.tiling import Chip
from baton.backends.torch.triton_ops import TritonOps
from baton.core.request import Sampling, Shaping
from baton.core.step import PageTable, Placement, Span
from baton.models.loader import load_model
from baton.runner.runner import Picking, run_body

FOLDER, CAPABILITY, SHARED_BYTES, RANKS, LAYOUT, *COMPILED = sys.argv[1:]
variants, kernels, launches, syncs = set(), {}, Counter(), []
first_with = {}


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(CAPABILITY), 32)


class Watch(TorchDispatchMode):
    """Counts PyTorch's own kernels, and notes those for which the host would wait."""

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result, keywords = op(*arguments, **keywords or {}), keywords or {}
        tensors = [one for one in tree_leaves((arguments, keywords, result)) if isinstance(one, torch.Tensor)]
        # A lone number on the host goes along as an argument.
        devices = {one.device.type for one in tensors if one.dim() or one.is_meta}
        launches["torch"] += "meta" in devices and not op.is_view and "empty" not in str(op)
        if len(devices) > 1 and not (keywords.get("non_blocking") or arguments[2:] == (True,)):
            syncs.append(str(op))
        return result


class Weigh(TorchDispatchMode):
    """Follows how much of the device's memory is in use."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak_bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and result.is_meta and not op.is_view:
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


def traits_of(fn, variant):
    """A product's tile, and its form: all else that it is compiled from, but for the size of its matrix."""
    constants = {fn.jit_function.arg_names[place[0]]: value for place, value in variant["constants"].items()}
    for side in "OUTPUTS", "INPUTS":
        constants[side] = constants[side] % constants[f"TILE_{side}"] == 0
    tile = [constants.pop(name, None) for name in ("TILE_ROWS", "TILE_OUTPUTS", "TILE_INPUTS", "PERSISTENT")]
    # The type of a tensor that the copy engine reads ends in its tile.
    types = [re.sub(r"\[.*", "", kind) for kind in variant["signature"].values()]
    return str([fn.name, tile, variant["num_warps"], variant["num_stages"]]), str([fn.name, constants, types])


def note_variant(*, key, fn, compile, **_):
    """Whether to skip compiling it."""
    variants.add((fn.name, str(key)))
    if fn.name.rpartition(".")[2] not in COMPILED and COMPILED != ["all"]:
        return True
    if os.environ.get("DRY_GPU") or not fn.name.endswith("matmul"):
        return False
    return key not in [first_with.setdefault(trait, key) for trait in traits_of(fn, compile)]


def compile_largest_first(self, programs, threads, compile=TritonOps.compile):
    """So that each form of product is compiled in its largest tile, which is the shortest of registers."""
    compile(self, programs[::-1], threads)


def launch(self):
    launches["triton"] += 1
    if kernel := self.compile():
        kernels[kernel.hash] = kernel


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    facts = {"registers": registers, "spilled_bytes": stack_bytes, "shared_bytes": kernel.metadata.shared}
    return {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "inputs_side_by_side": sorted(set(map(int, re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])))),
        **facts,
    }


def step(spans, sampling, scored=False):
    """The launches of a step with these starts and lengths."""
    table, before = PageTable(0, array("i", range(4096))), launches.total()
    placement, history = Placement({"full": table, "window": table}, -1, 0), [1] * 40_000
    plan = tuple(
        Span(str(index), start, count, [1] * count, placement, start + (1 if scored else count), sampling, 0, history)
        for index, (start, count) in enumerate(spans)
    )
    with Watch():
        run_body(executor, plan)
        picking = Picking(plan)
        executor.begin_pick(picking.rows, picking.picks)
    return launches.total() - before


triton.runtime.driver.set_active(Driver())
triton.knobs.runtime.jit_cache_hook, Launch.__call__, TritonOps.compile = note_variant, launch, compile_largest_first
Chip.of = lambda _: Chip(int(CAPABILITY), 132, int(SHARED_BYTES))
graph = load_model(FOLDER, weights=False, adapts="down" in COMPILED).graph
graph, backend = in_layout(graph, LAYOUT) if LAYOUT else graph, TorchBackend("triton")
graph = shards_of(graph, int(RANKS))[-1].graph
collectives._all_gather = torch.distributed.all_reduce = lambda *_: None
weights, pools = (
    SharedMemory.create("weights", backend.layout(graph).total_bytes),
    dict.fromkeys(graph.state_bytes, 4096),
)
capacity = Capacity(2048, 256, 65_536, page_tokens=16, pool_sizes=pools, vocab_size=graph.logits.width)
with Weigh() as memory:
    executor = TorchExecutor(graph, weights, capacity, device="meta", triton=True, threads=1)
expected_bytes = len(weights.bytes) + sum(pool.nbytes for pool in executor.tensors.pools.values())
expected_bytes += backend.activation_bytes(graph, capacity.max_rows)
warmed, rng = set(variants), random.Random(0)
greedy, top_p = Sampling(temperature=0), Sampling(temperature=1, top_p=0.9)
kinds = {
    "one stream": step([(300, 1)], greedy),
    "streams with top-p": step([(300, 1)] * 64, top_p),
    "drafts": step([(300, 5)] * 8, greedy, scored=True),
    "mixed": step([(32_000, 1), *[(300, 1)] * 30, (0, 1500)], top_p),
}
manners = greedy, top_p, Sampling(temperature=1, top_k=5, top_logprobs=3, shaping=Shaping(1, repetition_penalty=1.1))
for _ in range(12):
    spans = [(rng.randrange(33_000), 1) for _ in range(rng.choice([0, 1, 3, 17, 200]))]
    step([*spans, (rng.randrange(99), rng.choice([1, 2, 33, 300, 1800]))], rng.choice(manners), rng.random() < 0.3)
seen = {"kernels": list(map(describe, kernels.values())), "late_variants": sorted(variants - warmed)}
launched = {name.rpartition(".")[2] for name, _ in variants}
print(
    json.dumps(
        {
            **seen,
            "launches": kinds,
            "syncs": syncs,
            "launched": sorted(launched),
            "more_bytes": memory.peak_bytes - expected_bytes,
        }
    )
)
