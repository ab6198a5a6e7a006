"""The activations of `graph.py`. Each passes a NaN on, which `tl.minimum` and `tl.maximum` by themselves do not."""

import triton
import triton.language as tl


@triton.jit
def _one_over_sigmoid(x):
    # The bound only keeps the exponential finite: the sigmoid is as good as zero long before.
    return 1 + tl.exp(tl.minimum(-x, 88.0, tl.PropagateNan.ALL))


@triton.jit
def softplus(x):
    # For a small argument, the logarithm of one more would lose it.
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, limit=None):
    if ACTIVATION == "silu":
        x /= _one_over_sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        x /= _one_over_sigmoid(2 * 0.7978845608 * x * (1 + 0.044715 * x * x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / _one_over_sigmoid(x)
    elif ACTIVATION == "soft_cap":
        small = tl.exp(-2 / limit * tl.abs(x))
        x = tl.where(x < 0, -limit, limit) * (1 - small) / (1 + small)
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit
def activate_gated(gate, up, ACTIVATION: tl.constexpr, limit):
    if ACTIVATION == "clamped_swiglu":
        gate, up = tl.minimum(gate, limit, tl.PropagateNan.ALL), tl.clamp(up, -limit, limit, tl.PropagateNan.ALL) + 1
        gate /= _one_over_sigmoid(1.702 * gate)
    else:
        gate = activate(gate, ACTIVATION, limit)
    return gate * up
