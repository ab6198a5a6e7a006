"""Random quantized weights, in every kind of layout that a stored format has."""

import numpy as np
from msgspec.structs import replace

from baton.backends.encoding import Encoding, Groups
from baton.backends.floats import convert
from baton.backends.graph import Graph
from baton.backends.grouped import record_type
from baton.backends.quantize import INT4
from baton.backends.weight import Weight

TWO_LEVELS = {"multipliers": True, "offsets": True, "zeros": True}
LAYOUTS = {
    "centred": (4, Groups(32, "float16", center=8)),
    "offsets": (5, Groups(32, "float16", offsets=True)),
    "two levels": (4, Groups(256, "float16", **TWO_LEVELS)),
    "two levels of 16": (4, Groups(256, "float16", group_inputs=16, **TWO_LEVELS)),
    "six bits": (6, Groups(256, "float16", center=32, group_inputs=16, multipliers=True)),
    "levels": (4, INT4.groups),
    "zeros": (4, Groups(128, "bfloat16", zeros=True)),
    "bytes": (8, Groups(32, "float16", center=128)),
    "bytes with zeros": (8, Groups(64, "float32", zeros=True)),
    "fp8": (8, Groups(128, "float32", e4m3=True)),
}


def encoding_of(layout: str) -> Encoding:
    bits, groups = LAYOUTS[layout]
    return Encoding(layout, bits, "float32", groups)


def random_weight(layout: str, *shape: int, seed: int = 0, input_order: Weight | None = None) -> Weight:
    (bits, groups), rng = LAYOUTS[layout], np.random.default_rng(seed)
    records = np.zeros(shape[:-1], record_type(groups, shape[-1]))
    ranges = {"codes": (0, 1 << bits), "multipliers": (-32, 64), "zeros": (0, 1 << bits)}
    size = (127 if groups.levels else 1 << bits) * (30 if groups.multipliers else 1) * shape[-1] ** 0.5
    for name in records.dtype.names or ():
        if name in ranges:
            records[name] = rng.integers(*ranges[name], records[name].shape)
        else:
            records[name] = convert(rng.normal(size=records[name].shape) / size, "float32", groups.scale_type)
    return Weight(shape, encoding_of(layout), records.__getitem__, input_order)


def in_layout(graph: Graph, layout: str) -> Graph:
    """With every matrix and table in it."""
    specs = [spec if spec.use == "plain" else replace(spec, encoding=encoding_of(layout)) for spec in graph.weights]
    return replace(graph, weights=specs)
