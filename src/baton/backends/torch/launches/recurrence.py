"""The ops with state in a slot."""

import torch
from triton import cdiv, next_power_of_2

from baton.backends import graph as ops
from baton.backends.torch.inputs import Step
from baton.backends.torch.kernels import recurrence
from baton.backends.torch.launches.launch import Launch, Launches

_CONVOLUTION_CHANNELS, _SCAN_CHANNELS = 512, 16
# So few that the 32 heads of one prompt make a warp for each of an H100's schedulers.
_DELTA_CHANNELS = 8


class RecurrenceLaunches(Launches):
    def convolution(self, op: ops.Convolution, step: Step) -> Launch:
        tails = self._tensors.state(op.state)
        return self._chained(
            recurrence.convolution,
            (step.rows, cdiv(op.x.width, _CONVOLUTION_CHANNELS)),
            *self._strided(step, op.x),
            self._weights[op.weight],
            self._tensors.optional(op.bias),
            *self._strided(step, op.out),
            tails,
            tails.stride(0),
            step.spans,
            step.row_spans,
            CHANNELS=op.x.width,
            TAPS=op.taps,
            ACTIVATION=op.activation,
            BLOCK=_CONVOLUTION_CHANNELS,
        )

    def scan(self, op: ops.Scan, step: Step) -> Launch:
        heads, states = op.dt.width, self._tensors.state(op.state)
        return self._chained(
            recurrence.scan,
            (cdiv(op.x.width // heads, _SCAN_CHANNELS), heads, len(step.spans)),
            *self._strided(step, op.x, op.b, op.c, op.dt),
            *(self._weights[one] for one in (op.a, op.d, op.dt_bias)),
            *self._strided(step, op.out),
            states,
            states.stride(0),
            step.spans,
            *(min(limit, torch.finfo(torch.float32).max) for limit in (op.dt_min, op.dt_max)),
            DIM=op.x.width // heads,
            SIZE=op.state_size,
            HEADS_PER_GROUP=heads * op.state_size // op.b.width,
            BLOCK_DIM=_SCAN_CHANNELS,
            BLOCK_SIZE=next_power_of_2(op.state_size),
        )

    def delta_rule(self, op: ops.DeltaRule, step: Step) -> Launch:
        heads, states = op.dt.width, self._tensors.state(op.state)
        # The interpreter's time goes by programs.
        channels = _DELTA_CHANNELS if self._chip.capability else 64
        return self._chained(
            recurrence.delta_rule,
            (cdiv(op.v.width // heads, channels), heads, len(step.spans)),
            *self._strided(step, op.q, op.k, op.v, op.dt, op.beta, op.out),
            self._weights[op.a],
            self._weights[op.dt_bias],
            states,
            states.stride(0),
            step.spans,
            DIM=op.v.width // heads,
            KEY_DIM=op.key_dim,
            HEADS_PER_KEY=heads * op.key_dim // op.k.width,
            BLOCK_DIM=channels,
            BLOCK_KEY=next_power_of_2(op.key_dim),
            num_warps=1,
        )
