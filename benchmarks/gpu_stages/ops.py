"""Every op of a layer of each real shape, against PyTorch's in fp32, and the same bits in steps of every size."""

import math
import os
import shutil
from array import array
from collections.abc import Iterator, Sequence

import torch
from gpu_stages.trial import Trial, fresh_prompt
from msgspec.structs import astuple

from baton.backends.executor import Batch, Capacity
from baton.backends.graph import BundledLinear, Graph, Linear, Op, Rope, Route, Rows
from baton.backends.torch.executor import TorchExecutor
from baton.backends.torch.inputs import buckets
from baton.backends.torch.packing import DecodedLayout, PackedLayout
from baton.backends.torch.tensors import weights_of
from baton.backends.weight import Weight
from baton.core.request import Sampling
from baton.core.step import PageTable, Placement, Span
from baton.models.loader import load_model
from baton.runner.runner import build_batch

# Of an op's largest result. Rounding a result to bf16 costs up to 0.4% of it.
WORST_ERROR = 0.01
# The share of rows in which two experts may be so close that the last bit of a score decides.
NEAR_TIES = 0.002
PAGE_TOKENS = 16


def run(trial: Trial) -> None:
    check_shapes(trial, trial.sizes.op_shapes)


def check_shapes(trial: Trial, shapes: list[str]) -> None:
    for shape in shapes:
        with trial.check(shape):
            folder = trial.checkpoint(shape, thin=True)
            model = load_model(folder, trial.sizes.dtype)
            check_ops(trial, shape, model.graph, model.weights)
            shutil.rmtree(folder)
        trial.release_memory()


def check_ops(trial: Trial, shape: str, graph: Graph, weights: Sequence[Weight]) -> None:
    tokens = fresh_prompt(trial.sizes.op_tokens)
    pages, memory = len(tokens) // PAGE_TOKENS + 1, PackedLayout(graph).store(weights)[0]
    decoded = DecodedLayout(graph).store(weights)[0] if any(one.encoding.groups for one in graph.weights) else memory
    pool_sizes, threads = {"full": pages, "window": pages, "state": 1}, len(os.sched_getaffinity(0))
    capacity = Capacity(len(tokens), 1, len(tokens), PAGE_TOKENS, pool_sizes, graph.logits.width)
    device = "cuda:0" if trial.on_gpu else "cpu"
    ours = TorchExecutor(graph, memory, capacity, device=device, triton=True, threads=threads)
    reference = TorchExecutor(graph, decoded, capacity, device="cpu", triton=False, threads=threads)
    whole = _batch(tokens, 0, len(tokens))
    for executor in (ours, reference):
        executor.inputs.load(whole)
        executor.ops.load(whole, len(tokens))
    for part, rows in (graph.body, len(tokens)), (graph.head, 1):
        ours.tensors.rows(graph.selected, 1).copy_(ours.hidden[-1:])
        for group in _groups(part):
            error, name = _error(ours, reference, group, rows), _describe(graph, group[-1])
            trial.verdict(error <= WORST_ERROR, f"{shape}, {name}: off by at most {error:.1e} of the largest result")
    ours.forward(whole)
    expected = ours.hidden.clone()
    differing = [size for size in buckets(len(tokens))[:-1] if not torch.equal(_in_steps(ours, tokens, size), expected)]
    trial.verdict(
        not differing, f"{shape}: the same bits in steps of every size{f', but {differing}' * any(differing)}"
    )


def _batch(tokens: list[int], start: int, end: int) -> Batch:
    table = PageTable(0, array("i", reversed(range(-(-len(tokens) // PAGE_TOKENS)))))
    placement = Placement({"full": table, "window": table}, 0 if start else -1, 0)
    return build_batch((Span("", start, end - start, tokens[start:end], placement, 0, Sampling()),))


def _groups(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """A rotation goes with the op after it, which may take it over."""
    group: list[Op] = []
    for op in ops:
        group.append(op)
        if not isinstance(op, Rope):
            yield group
            group = []


def _error(ours: TorchExecutor, reference: TorchExecutor, group: list[Op], rows: int) -> float:
    """Both start from the same inputs, so that no error is handed on."""
    for view in (field for op in group for field in astuple(op) if isinstance(field, Rows)):
        reference.tensors.rows(view, rows).copy_(ours.tensors.rows(view, rows))
    for executor in (ours, reference):
        for call in executor.ops.program(group, executor.inputs.step(rows)):
            call()
    result, expected = (one.tensors.rows(group[-1].out, rows).float().cpu() for one in (ours, reference))
    if isinstance(group[-1], Route):
        (choices, result), (expected_choices, expected) = result.chunk(2, 1), expected.chunk(2, 1)
        agree = (choices == expected_choices).all(1)
        if agree.float().mean() < 1 - NEAR_TIES:
            return math.inf
        result, expected = result[agree], expected[agree]
    return float((result - expected).abs().max() / expected.abs().max())


def _describe(graph: Graph, op: Op) -> str:
    size = graph.weights[weights_of(op)[0]].shape if isinstance(op, Linear | BundledLinear) else op.out.width
    return f"{type(op).__name__} {size}{' in a window' * bool(getattr(op, 'window_tokens', 0))}"


def _in_steps(executor: TorchExecutor, tokens: list[int], size: int) -> torch.Tensor:
    parts = []
    for start in range(0, len(tokens), size):
        end = min(start + size, len(tokens))
        executor.forward(_batch(tokens, start, end))
        parts.append(executor.hidden[: end - start].clone())
    return torch.cat(parts)
