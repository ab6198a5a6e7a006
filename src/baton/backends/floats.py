"""Arrays of the floating-point types that weights are stored in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.encoding import DType

Array = NDArray[Any]
# numpy has no bf16, and the library that adds it takes a second to import. So bf16 values travel as their bits.
NUMPY_TYPES: dict[DType, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


def convert(values: Array, source: DType, target: DType) -> Array:
    """Rounds to nearest, ties to even."""
    if source == target:
        return values.astype(NUMPY_TYPES[target], copy=False)
    if source == "bfloat16":
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if target != "bfloat16":
        return values.astype(NUMPY_TYPES[target], copy=False)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
