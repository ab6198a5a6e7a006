"""Step costs from the figures on a data sheet."""

from collections import Counter

from baton.backends.graph import DeltaRule, Graph, Op, Scan
from baton.plan.costs import Curve, StepCosts, attending_of

# Assumed, not measured: the parts of the peaks that kernels reach, and what a step costs besides.
FLOPS_SHARE, BANDWIDTH_SHARE, _STEP_S = 0.55, 0.75, 0.0005
# Close enough together for a curve's bends, and on to where every product is bound by arithmetic.
_ROWS = sorted({round(2 ** (step / 4)) for step in range(4 * 17)})


def stated_costs(graph: Graph, peak_flops: float, peak_bytes_per_s: float) -> StepCosts:
    flops, bytes_per_s = FLOPS_SHARE * peak_flops, BANDWIDTH_SHARE * peak_bytes_per_s

    def curve(ops: list[Op], fixed_s: float) -> Curve:
        """Each product takes as long as reading its weights or multiplying them, whichever is longer."""
        products, recurrence = Counter(graph.products(ops)), sum(map(_recurrence_multiply_adds, ops))

        def seconds(rows: int) -> float:
            return 2 * rows * recurrence / flops + sum(
                count * max(one.read_bytes(rows) / bytes_per_s, 2 * rows * one.multiply_adds / flops)
                for one, count in products.items()
            )

        return [(rows, fixed_s + seconds(rows)) for rows in _ROWS]

    attending = attending_of(graph)
    # All heads share a latent, so even for one row the arithmetic on it can take longer than reading it.
    flops_per_byte = 2 * sum(one.multiply_adds for one in attending) / max(1, sum(one.read_bytes for one in attending))
    return StepCosts(
        curve(graph.body, _STEP_S),
        curve(graph.head, 0),
        span_s=2 * graph.state_bytes.get("state", 0) / bytes_per_s,
        read_byte_s=max(1 / bytes_per_s, flops_per_byte / flops),
        multiply_add_s=2 / flops,
        attending=attending,
    )


def _recurrence_multiply_adds(op: Op) -> int:
    """For one token. Each value of the state decays, is added to and is read, and the delta rule reads it twice."""
    if isinstance(op, Scan):
        return 3 * op.x.width * op.state_size
    return 4 * op.v.width * op.key_dim if isinstance(op, DeltaRule) else 0
