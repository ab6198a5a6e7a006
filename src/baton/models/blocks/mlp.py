"""The dense feed-forward block."""

from dataclasses import dataclass

from baton.backends.graph import Activation, Rows
from baton.models.blocks.base import ModelBlocks


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation
    bias: bool = False
    gated: bool = True
    name: str = "mlp"
    # A gated block with one input tensor has the gate's rows and then the up rows in it.
    input_names: tuple[str, ...] = "gate_proj", "up_proj"
    output_name: str = "down_proj"

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        name, rows = f"{layer}.{self.name}", self.width * (2 if self.gated else 1) // len(self.input_names)
        widths = {f"{name}.{part}": rows for part in self.input_names}
        inner = blocks.project(x, widths, self.bias, activation=self.activation, gated=self.gated)
        return blocks.project(inner, {f"{name}.{self.output_name}": x.width}, self.bias, add_to=add_to)


def gated_mlp(blocks: ModelBlocks, *, bias: bool = False) -> Mlp:
    """Llama's, with its fields and names."""
    return Mlp(blocks.config.size("intermediate_size"), blocks.activation(), bias)
