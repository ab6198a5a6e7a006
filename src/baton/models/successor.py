"""Fits another checkpoint's weights to a graph that is already running."""

from collections import defaultdict

import numpy as np
from msgspec.structs import asdict

from baton.backends.graph import Graph, WeightId, weight_fields
from baton.backends.pieces import pieces_of
from baton.backends.weight import Weight
from baton.core.errors import StartupError
from baton.models.loader import Model


def weights_for(served: Graph, successor: Model) -> list[Weight]:
    """In the order of `served.weights`. Their type of float may differ, and whether a tied head is stored."""
    weights = []
    for own, others in sorted(_counterparts(served, successor.graph).items()):
        spec, (first, *copies) = served.weights[own], (successor.weights[other] for other in others)
        for other in map(successor.graph.weights.__getitem__, others):
            if other.shape != spec.shape:
                raise StartupError(f"it has a weight of {list(other.shape)} where the model has {list(spec.shape)}")
            if other.encoding != spec.encoding and (other.encoding.groups or spec.encoding.groups):
                raise StartupError(f"it has {other.encoding.name} weights where the model has {spec.encoding.name}")
        for copy in copies:
            pieces = (piece.some for piece in pieces_of([spec]))
            if not all(np.array_equal(first.read("float32", some), copy.read("float32", some)) for some in pieces):
                raise StartupError("its output head differs from its embedding, but the model ties them")
        weights.append(first)
    return weights


def _counterparts(served: Graph, successor: Graph) -> dict[WeightId, set[WeightId]]:
    ours, theirs = served.body + served.head, successor.body + successor.head
    if list(map(type, ours)) != list(map(type, theirs)):
        raise StartupError("it has other layers than the model")
    counterparts = defaultdict(set)
    for op, other in zip(ours, theirs, strict=True):
        for name, value in asdict(op).items():
            if name in weight_fields(type(op)) and None not in (value, getattr(other, name)):
                counterparts[value].add(getattr(other, name))
            elif value != getattr(other, name):
                raise StartupError(f"its config gives other sizes or settings than the model's ({type(op).__name__})")
    return counterparts
