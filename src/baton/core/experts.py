"""How the weights that a step reads grow with its rows, in a model whose tokens each choose a few experts."""

from msgspec import Struct


class Sparsity(Struct, frozen=True):
    """The defaults are a dense model's."""

    # Of a layer's experts, the part that one token chooses.
    chosen_share: float = 1.0
    # All the weights, as a multiple of those that one token reads.
    all_reads: float = 1.0

    def reads(self, rows: float) -> float:
        """As a multiple of what one row reads, if the rows choose evenly and each by itself."""
        return float(self.all_reads - (self.all_reads - 1) * (1 - self.chosen_share) ** max(0, rows - 1))
