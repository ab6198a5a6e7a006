"""What every block works with: the config, the checkpoint, the graph, and the norms and products between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from baton.backends.builder import GraphBuilder
from baton.backends.graph import Activation, Rows
from baton.backends.weight import Weight
from baton.models.checkpoints.checkpoint import Checkpoint
from baton.models.config import MOST_TOKENS, Config
from baton.models.rope import context_length, rope_frequencies, rope_settings

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
# Where the text model's tensors lie depends on which class saved them, and in which release of transformers.
_ROOTS = "model.", "backbone.", "model.language_model.", "language_model.model.", "language_model.", ""
FULL, SLIDING = "full_attention", "sliding_attention"


Arrange = Callable[[list[Weight]], list[Weight]]


class AdapterSite(NamedTuple):
    """Linear layers that an adapter may add to, by their names and outputs, and how those are put in order."""

    widths: dict[str, int]
    inputs: int
    arrange: Arrange = list


class ModelBlocks:
    """A family sets the attributes in which it differs, such as `epsilon`, before it uses the blocks."""

    def __init__(
        self, checkpoint: Checkpoint, graph: GraphBuilder, served_tokens: int | None = None, *, adapts: bool = False
    ) -> None:
        """`served_tokens` is the context that was asked for, if any. LongRoPE's frequencies depend on it."""
        self.checkpoint = checkpoint
        self.graph = graph
        self.adapter_sites: list[AdapterSite] | None = [] if adapts else None
        self.epsilon = 1e-6
        # Added to the stored weights of every RMS norm.
        self.norm_offset = 0.0
        # Multiplies what a block adds to the residual stream.
        self.residual_scale = 1.0
        self._served_tokens = served_tokens
        self._head_name = checkpoint.first_name("lm_head.weight", "language_model.lm_head.weight")
        self._head_is_table = False
        self._angles: dict[tuple[str, int], Rows] = {}
        self.configure(checkpoint.config)

    def configure(self, config: Config) -> Config:
        self.config = config
        has_length = config.fields.get("max_position_embeddings") is not None
        # None if the model has no length of its own.
        self.max_length = config.size("max_position_embeddings") if has_length else None
        return config

    def defaults(self, **fields: Any) -> Config:
        """Gives the family's values to the fields that the config leaves out."""
        return self.configure(self.config.with_defaults(**fields))

    @property
    def layers(self) -> int:
        return self.config.layer_count()

    def activation(self, field: str = "hidden_act", default: str = "silu") -> Activation:
        name = self.config.get(field, str, default)
        if name not in _ACTIVATIONS:
            raise self.config.error(f"{field}={name!r} is not supported; supported are {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def layer_types(self, default: Sequence[str], known: Sequence[str], field: str = "layer_types") -> list[str]:
        types = self.config.get(field, list[str], list(default))
        if len(types) != len(default):
            raise self.config.error(f"{field} has {len(types)} entries for {len(default)} layers")
        if unknown := sorted(set(types) - set(known)):
            raise self.config.error(f"layer type {unknown[0]!r} is not supported; supported are {', '.join(known)}")
        return types

    def windows(self, slides_by_default: Sequence[bool], default_tokens: int = 4096) -> list[int]:
        """Each layer's window, or 0 for full attention."""
        types = self.layer_types([SLIDING if slides else FULL for slides in slides_by_default], (FULL, SLIDING))
        tokens = self.config.size("sliding_window", default_tokens, most=MOST_TOKENS) if SLIDING in types else 0
        return [tokens if name == SLIDING else 0 for name in types]

    def root(self, final_norm: str = "norm") -> str:
        """The prefix of the text model's tensors."""
        return self.checkpoint.first_prefix(f"{final_norm}.weight", *_ROOTS)

    def embedding_table(self, name: str, width_field: str = "hidden_size") -> Weight:
        """Of two tied tensors, a checkpoint may store either."""
        if self._is_tied() and name not in self.checkpoint and self._head_name in self.checkpoint:
            name = self._head_name
        self._head_is_table = name == self._head_name
        return self.checkpoint.weight(name, self.config.size("vocab_size"), self.config.size(width_field))

    def rope_angles(self, head_dim: int, layer_type: str = FULL, *, partial: bool = False) -> Rows:
        """Computed once for all the layers that share them. Only with `partial` may they cover a part of a head."""
        if (layer_type, head_dim) not in self._angles:
            settings = rope_settings(self.config, layer_type, served_tokens=self._served_tokens)
            self._angles[layer_type, head_dim] = self.graph.rope_angles(*rope_frequencies(settings, head_dim, partial))
            self.max_length = context_length(settings, self.max_length)
        return self._angles[layer_type, head_dim]

    def norm_weight(self, name: str, width: int, repeats: int = 1) -> Weight:
        stored, offset = self.checkpoint.weight(f"{name}.weight", width), self.norm_offset
        return stored.map(lambda values: np.tile(values + offset, repeats), (width * repeats,))

    def rms_norm(self, x: Rows, name: str, *, add_to: Rows | None = None) -> Rows:
        return self.graph.norm(x, self.norm_weight(name, x.width), self.epsilon, add_to=add_to)

    def project(
        self,
        x: Rows,
        widths: dict[str, int],
        bias: bool = False,
        *,
        activation: Activation = "none",
        gated: bool = False,
        arrange: Arrange = list,
        add_to: Rows | None = None,
    ) -> Rows:
        """The named linear layers as one product, with their outputs side by side unless `arrange` reorders them."""

        def stacked(suffix: str, *inputs: int) -> Weight:
            stored = [self.checkpoint.weight(f"{name}.{suffix}", width, *inputs) for name, width in widths.items()]
            return Weight.stack(arrange(stored))

        matrix, biases = stacked("weight", x.width), stacked("bias") if bias else None
        mixed = [widths] if arrange is not list else [{name: width} for name, width in widths.items()]
        sites = [AdapterSite(some, x.width, arrange) for some in mixed]
        return self.adaptable(x, matrix, biases, sites, activation=activation, gated=gated, add_to=add_to)

    def adaptable(
        self,
        x: Rows,
        matrix: Weight,
        biases: Weight | None,
        sites: Sequence[AdapterSite],
        *,
        activation: Activation = "none",
        gated: bool = False,
        add_to: Rows | None = None,
    ) -> Rows:
        """A product whose outputs are those of these sites, side by side."""
        graph, scale = self.graph, self.residual_scale if add_to else 1.0
        if self.adapter_sites is None:
            return graph.linear(x, matrix, biases, activation=activation, gated=gated, scale=scale, add_to=add_to)
        if gated or activation != "none":
            # An adapter's part comes before the activation, which therefore cannot be fused.
            out = self.adaptable(x, matrix, biases, sites)
            halves = out.split(*[out.width // 2] * 2) if gated else [out]
            return graph.elementwise(*halves, activation=activation, scale=scale, add_to=add_to)
        out = graph.linear(x, matrix, biases, scale=scale, add_to=add_to)
        for site, columns in zip(sites, out.split(*(sum(site.widths.values()) for site in sites)), strict=True):
            graph.adapt(x, len(self.adapter_sites), scale=scale, add_to=columns)
            self.adapter_sites.append(site)
        return out

    def head(self, table: Weight) -> Weight:
        """A stored head is used even when the config ties it, since fine-tuning can leave the two different."""
        if self._head_is_table or (self._is_tied() and self._head_name not in self.checkpoint):
            return table
        return self.checkpoint.weight(self._head_name, *table.shape)

    def _is_tied(self) -> bool:
        return self.config.get("tie_word_embeddings", bool, False)


# Takes a normalised input and its layer's name. Its result is added to the last argument, if there is one.
Block = Callable[[ModelBlocks, Rows, str, Rows | None], Rows]
