"""Gives a graph's keys and values another type than the fp16 that it is built with."""

from msgspec.structs import replace

from baton.backends.graph import Attention, Graph, LatentAttention, Op
from baton.backends.state import LayerState, PageType, StateBytes, declare_bytes

# The values in a cell, its bytes, and the bytes of scales for each token and head.
_FORMATS = {"float32": (1, 4, 0), "float16": (1, 2, 0), "int16": (2, 4, 4), "int8": (2, 2, 4)}


def with_page_type(graph: Graph, page_type: PageType) -> Graph:
    state_bytes: StateBytes = {kind: size if kind == "state" else 0 for kind, size in graph.state_bytes.items()}
    moved: dict[LayerState, LayerState] = {}

    def retyped(op: Op) -> Op:
        if not isinstance(op, Attention | LatentAttention):
            return op
        if op.state not in moved:
            moved[op.state] = declare_bytes(state_bytes, op.state.kind, _token_bytes(op, page_type))
        return replace(op, state=moved[op.state])

    return replace(graph, body=list(map(retyped, graph.body)), state_bytes=state_bytes, page_type=page_type)


def _token_bytes(op: Attention | LatentAttention, page_type: PageType) -> int:
    """As in cpu/native/kernels/pages.h."""
    if isinstance(op, Attention):
        heads, vectors, width = op.kv_heads, 2, op.head_dim
    else:
        heads, vectors, width = 1, 1, op.latent.width + op.k_rope.width
    cell_values, cell_bytes, scale_bytes = _FORMATS[page_type]
    return heads * (scale_bytes + vectors * -(-width // cell_values) * cell_bytes)
