"""Mixtures of experts: how a token's experts are chosen, and the forms in which their matrices are saved."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from baton.backends.builder import Routes
from baton.backends.graph import Activation, Rows, Scoring
from baton.backends.weight import Weight
from baton.models.blocks.base import ModelBlocks
from baton.models.blocks.mlp import Mlp
from baton.models.checkpoints.checkpoint import Checkpoint
from baton.models.config import Config

_MOST_EXPERTS = 65_536
_ROUTER_NAMES = "gate.weight", "router.weight", "router.layer.weight"
_logger = logging.getLogger("baton")


@dataclass(frozen=True)
class Routing:
    """The fields are those of `graph.Route`."""

    experts: int
    top_k: int
    scoring: Scoring = "softmax"
    normalized: bool = True
    epsilon: float = 1e-20
    groups: int = 1
    kept_groups: int = 1
    # On the sum of the chosen experts.
    scale: float = 1.0
    bias_name: str | None = None

    @staticmethod
    def of(config: Config, count_field: str, top_k_field: str = "num_experts_per_tok") -> Routing:
        experts, top_k = config.size(count_field, most=_MOST_EXPERTS), config.size(top_k_field)
        if top_k > experts:
            raise config.error(f"{top_k_field}={top_k} is more than {count_field}={experts}")
        return Routing(experts, top_k)

    @staticmethod
    def grouped(config: Config) -> Routing:
        """DeepSeek V3's, whose fields several other families have taken over."""
        routing = replace(
            Routing.of(config.aliased(n_routed_experts="num_local_experts"), "n_routed_experts"),
            scoring="sigmoid",
            normalized=config.get("norm_topk_prob", bool, not config.is_null("norm_topk_prob")),
            scale=config.positive("routed_scaling_factor", 1.0),
            bias_name="gate.e_score_correction_bias",
        )
        groups, kept = config.size("n_group", 1), config.size("topk_group", 1)
        size, rest = divmod(routing.experts, groups)
        if rest:
            raise config.error(f"{routing.experts} experts cannot be shared among n_group={groups} groups")
        if kept > groups:
            raise config.error(f"topk_group={kept} is more than n_group={groups}")
        if kept == groups:
            return routing
        if size < 2:
            raise config.error(f"n_group={groups} gives groups of one expert, but a group is ranked by its best two")
        if routing.top_k > kept * size:
            raise config.error(f"num_experts_per_tok={routing.top_k} is more than topk_group={kept} groups of {size}")
        return replace(routing, groups=groups, kept_groups=kept)

    def choose(self, blocks: ModelBlocks, logits: Rows, name: str, expert_scales: Weight | None = None) -> Routes:
        return blocks.graph.route(
            logits,
            self.top_k,
            scoring=self.scoring,
            bias=blocks.checkpoint.weight(f"{name}.{self.bias_name}", self.experts) if self.bias_name else None,
            expert_scales=expert_scales,
            groups=self.groups,
            kept_groups=self.kept_groups,
            normalized=self.normalized,
            epsilon=self.epsilon,
        )


@dataclass(frozen=True)
class Experts:
    routing: Routing
    width: int
    activation: Activation
    gated: bool = True
    # Runs on every token, and its name is within the layer. With a gate, each token decides how much of it to take.
    shared: Mlp | None = None
    shared_gate_name: str | None = None
    # As published. transformers 5 calls some of these "mlp" in memory, and trainers save them so.
    name: str = "mlp"

    def __call__(self, blocks: ModelBlocks, x: Rows, layer: str, add_to: Rows | None) -> Rows:
        graph, checkpoint, count = blocks.graph, blocks.checkpoint, self.routing.experts
        name = checkpoint.first_prefix(".gate.weight", f"{layer}.{self.name}", f"{layer}.mlp")
        router_name = checkpoint.first_name(*(f"{name}.{one}" for one in _ROUTER_NAMES))
        deciders = [checkpoint.weight(router_name, count, x.width)]
        if self.shared_gate_name:
            deciders.append(checkpoint.weight(f"{name}.{self.shared_gate_name}.weight", 1, x.width))
        logits, shared_logit = graph.linear(x, Weight.stack(deciders), as_stored=True).split(count, 1)
        out = self.mix(blocks, x, name, self.routing.choose(blocks, logits, name), add_to)
        if self.shared and self.shared_gate_name:
            share = graph.elementwise(shared_logit, activation="sigmoid")
            graph.weighted_sum(self.shared(blocks, x, layer, None), share, scale=blocks.residual_scale, add_to=out)
        elif self.shared:
            self.shared(blocks, x, layer, out)
        return out

    def mix(self, blocks: ModelBlocks, x: Rows, name: str, routes: Routes, add_to: Rows | None) -> Rows:
        """The weighted sum of the chosen experts."""
        graph, (*inputs, outputs) = blocks.graph, self._matrices(blocks.checkpoint, name, x.width)
        product = partial(graph.bundled_linear, choices=routes.choices)
        if len(inputs) == 1:
            inner = product(x, inputs[0], activation=self.activation, gated=self.gated)
        else:
            inner = graph.elementwise(*(product(x, one) for one in inputs), activation=self.activation)
        scale = self.routing.scale * blocks.residual_scale
        return graph.weighted_sum(product(inner, outputs), routes.weights, scale=scale, add_to=add_to)

    def _matrices(self, checkpoint: Checkpoint, name: str, stream_width: int) -> list[Weight]:
        """Gate and up, as one bundle unless they are quantized in different ways, and then down."""
        count, width = self.routing.experts, self.width

        def fused(part: str, granite_name: str, *shape: int) -> Weight:
            stored_name = checkpoint.first_name(f"{name}.experts.{part}", f"{name}.{granite_name}.weight")
            return checkpoint.weight(stored_name, count, *shape)

        for gate, up, down in (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):
            if f"{name}.experts.0.{down}.weight" in checkpoint:
                parts = [f"{part}.weight" for part in ((gate, up) if self.gated else (up,))]
                kinds = {checkpoint.weight(f"{name}.experts.0.{part}", width, stream_width).encoding for part in parts}
                apart = len(kinds) > 1 and any(kind.groups for kind in kinds)
                bundles = [[part] for part in parts] if apart else [parts]
                inputs = [bundle_experts(checkpoint, name, some, count, width, stream_width) for some in bundles]
                return [*inputs, bundle_experts(checkpoint, name, [f"{down}.weight"], count, stream_width, width)]
        up, rows = ("gate_up_proj", 2 * width) if self.gated else ("up_proj", width)
        return [fused(up, "input_linear", rows, stream_width), fused("down_proj", "output_linear", stream_width, width)]


def bundle_experts(checkpoint: Checkpoint, name: str, parts: Sequence[str], count: int, *shape: int) -> Weight:
    """Of experts that are saved one by one. Each one's `parts`, which all have that `shape`, are stacked."""
    stored = [[checkpoint.weight(f"{name}.experts.{index}.{part}", *shape) for part in parts] for index in range(count)]
    bundle = Weight.bundle(each := [Weight.stack(own) for own in stored])
    if not (bundle.input_order or bundle.unlike_parts or each[0].unlike_parts):
        return bundle
    _warn_of_decoding()
    return Weight.bundle([one.rearranged_within(np.asarray) for one in each])


@cache
def _warn_of_decoding() -> None:
    _logger.warning("a layer's experts differ in encoding or activation order, so they are decoded, in more memory")
