"""The memory that a worker's steps take on its device. The server asks before any worker has imported PyTorch."""

from baton.backends.buffers import row_floats
from baton.backends.graph import Attention, Graph, LatentAttention

# Logits are made this many rows at a time, so scoring a whole prompt needs no more memory than one step of decode.
HEAD_ROWS = 256
# Penalties and the likeliest tokens work on whole rows, the latter with keys of 64 bits.
_COPIES_OF_LOGITS = 8


def activation_bytes(graph: Graph, max_rows: int) -> int:
    """If all were in fp32."""
    # Attention works on a copy of its queries.
    queries = max((op.q.width for op in graph.body if isinstance(op, Attention | LatentAttention)), default=0)
    return 4 * (max_rows * (row_floats(graph) + queries) + _COPIES_OF_LOGITS * HEAD_ROWS * graph.logits.width)
