"""Gives a graph's activations memory, reusing each buffer once nothing reads it any more."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import astuple

from baton.backends.graph import Graph, Op, Rows

Form = TypeVar("Form", bound=Hashable)
Buffer = TypeVar("Buffer")


def buffers_of(op: Op) -> list[int]:
    return [field.buffer for field in astuple(op) if isinstance(field, Rows)]


def allocate_buffers(
    ops: Sequence[Op], forms: Sequence[Form], allocate: Callable[[Form], Buffer], kept: Iterable[Rows]
) -> dict[int, Buffer]:
    """Buffers of one form, such as a width, can stand in for each other. Those in `kept` share memory with no other."""
    used = [set(buffers_of(op)) for op in ops]
    last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    arrays = {view.buffer: allocate(forms[view.buffer]) for view in kept}
    last_use.update(dict.fromkeys(arrays, len(ops)))
    spare: defaultdict[Form, list[Buffer]] = defaultdict(list)
    for index, buffers in enumerate(used):
        for buffer in buffers - arrays.keys():
            form = forms[buffer]
            arrays[buffer] = spare[form].pop() if spare[form] else allocate(form)
        for buffer in buffers:
            if last_use[buffer] == index:
                spare[forms[buffer]].append(arrays[buffer])
    return arrays


def row_floats(graph: Graph) -> int:
    """What each row of a step takes in the body's buffers. Experts and latent attention make it many."""
    widths: list[int] = []
    allocate_buffers(graph.body, graph.buffer_widths, widths.append, [graph.hidden])
    return sum(widths)
