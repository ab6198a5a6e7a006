from collections.abc import Sequence
from enum import Enum

from baton.backends.executor import Pick, Picked
from baton.backends.weight import Array

def instruction_sets() -> list[str]: ...

class WeightType(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3

class Activation(Enum):
    none = 0
    silu = 1
    gelu_tanh = 2

class Matrix:
    def __init__(self, type: WeightType, outputs: int, inputs: int, gated: bool, /) -> None: ...

class Machine:
    interrupted: bool
    @property
    def ops_done(self) -> int: ...
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def packed_bytes(self, matrix: Matrix, /) -> int: ...
    def pack(self, matrix: Matrix, source: Array, memory: Array, /) -> None: ...
    def pick(self, logits: Array, vocab_size: int, picks: Sequence[Pick], /) -> list[Picked]: ...

class Program:
    def __init__(self, machine: Machine, /) -> None: ...
    def embed(
        self, out: Array, table: Matrix, memory: Array, by_position: bool, accumulate: bool, scale: float, /
    ) -> None: ...
    def norm(
        self,
        x: Array,
        out: Array,
        gate: Array | None,
        weight: Array,
        bias: Array | None,
        group_width: int,
        epsilon: float,
        centered: bool,
        accumulate: bool,
    ) -> None: ...
    def linear(
        self,
        x: Array,
        out: Array,
        matrix: Matrix,
        memory: Array,
        bias: Array | None,
        activation: Activation,
        accumulate: bool,
        scale: float,
    ) -> None: ...
    def rope_angles(self, out: Array, frequencies: Array, scale: float, /) -> None: ...
    def rope(self, x: Array, angles: Array, /) -> None: ...
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        pages: Array,
        head_dim: int,
        page_tokens: int,
        window_tokens: int,
        scale: float,
        /,
    ) -> None: ...
    def convolution(self, x: Array, out: Array, slots: Array, weight: Array, bias: Array | None) -> None: ...
    def scan(
        self,
        x: Array,
        b: Array,
        c: Array,
        dt: Array,
        out: Array,
        slots: Array,
        a: Array,
        d: Array,
        dt_bias: Array,
        state_size: int,
        dt_min: float,
        dt_max: float,
        /,
    ) -> None: ...
    def run(self, tokens: Array, positions: Array, spans: Array, pages: Array, /) -> None: ...
    def run_rows(self, count: int, /) -> None: ...
