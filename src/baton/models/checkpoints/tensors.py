"""The tensors in a folder's safetensors files, whole or sharded, as they are stored."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from baton.backends.encoding import BFLOAT16, FLOAT16, FLOAT32
from baton.backends.floats import Array
from baton.core.errors import StartupError
from baton.models.checkpoints.safetensors_files import adapter_error, choose_weight_files

FLOATS = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}
# Types that numpy lacks are read as their bits, and so are signed bytes.
_NUMPY_TYPES = {
    **dict.fromkeys(("U8", "I8", "F8_E4M3", "F8_E8M0"), "u1"),
    "BF16": "u2",
    "F16": "f2",
    "F32": "f4",
    "I32": "i4",
    "I64": "i8",
}
_INFINITY_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
# Transposing this much at a time stays in the cache, and is about twice as fast.
_BAND_VALUES = 8192
# The limit of the format.
_MOST_HEADER_BYTES = 100_000_000
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to the names in a saved state.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Tensor(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int

    def expect(self, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> Tensor:
        """It may have any of the `shapes`."""
        if self.dtype not in dtypes:
            raise self.error(f"is {self.dtype}, but config.json implies {' or '.join(dtypes)}")
        if self.shape not in shapes:
            raise self.error(f"has shape {list(self.shape)}, but config.json implies {list(shapes[0])}")
        return self

    def rows(self, some: slice = slice(None)) -> Array:
        """A range of the first axis."""
        (start, stop, _), inner = some.indices(self.shape[0]), self.shape[1:]
        dtype, values = np.dtype(_NUMPY_TYPES[self.dtype]), math.prod(inner)
        offset_bytes = self.offset_bytes + start * values * dtype.itemsize
        with self._reading():
            return np.fromfile(self.path, dtype, (stop - start) * values, offset=offset_bytes).reshape(-1, *inner)

    def finite_rows(self, some: slice = slice(None)) -> Array:
        """For what a trainer has saved, since one that has diverged saves NaNs."""
        rows = self.rows(some)
        signed, unsigned = rows.view(f"i{rows.itemsize}"), rows.view(f"u{rows.itemsize}")
        # As integers, the largest positive value and the largest negative one each take one quick pass.
        sign_bit, infinity = 1 << 8 * rows.itemsize - 1, _INFINITY_BITS[self.dtype]
        if signed.max(initial=0) >= infinity or unsigned.max(initial=0) >= sign_bit + infinity:
            raise self.error("holds a NaN or an infinity")
        return rows

    def columns(self, some: slice) -> Array:
        """A range of a matrix's second axis, transposed."""
        with self._reading():
            mapped = np.memmap(self.path, _NUMPY_TYPES[self.dtype], "r", self.offset_bytes, self.shape)
        wanted = np.asarray(mapped)[:, some]
        turned, band = np.empty(wanted.shape[::-1], wanted.dtype), max(16, _BAND_VALUES // wanted.shape[1])
        for first in range(0, len(wanted), band):
            turned[:, first : first + band] = wanted[first : first + band].T
        return turned

    def error(self, problem: str) -> StartupError:
        return StartupError(f"{self.path}: {self.name} {problem}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise StartupError(f"{self.path} changed or became unreadable while it was loading: {error}") from error


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        files = choose_weight_files(folder)
        self._files = {shard: open_tensors(folder / shard) for shard in sorted(files.names)}
        shards = files.file_of_tensor or {name: shard for shard, tensors in self._files.items() for name in tensors}
        self._shards = {_WRAPPERS.sub("", name): shard for name, shard in shards.items()}
        if lora := next((name for name in self._shards if ".lora_" in name), None):
            raise adapter_error(str(folder), lora)

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            # Under another prefix, or quantized in a way that the config does not tell.
            endings = f".{name}", f"{name}_packed", f"{name}_blocks", name.removesuffix("weight") + "qweight"
            near = next((f", only {other}" for other in self._shards if other.endswith(endings)), "")
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}{near}")
        if name not in (tensors := self._files[self._shards[name]]):
            raise StartupError(f"{self._folder / self._shards[name]} has no tensor {name}, though the index says so")
        return tensors[name]


def open_tensors(path: Path) -> dict[str, Tensor]:
    if not path.exists():
        raise StartupError(f"{path} is missing; it is one of the checkpoint's shards")
    try:
        # The library checks the header against the file, but cannot hand bf16 to numpy.
        safe_open(path, framework="numpy")
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete: {_first_cut_off(path) or error}") from error
    header.pop("__metadata__", None)
    tensors = (
        Tensor(path, _WRAPPERS.sub("", name), one["dtype"], tuple(one["shape"]), start + one["data_offsets"][0])
        for name, one in header.items()
    )
    return {tensor.name: tensor for tensor in tensors}


def _first_cut_off(path: Path) -> str | None:
    """The library does not say which tensor it is."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)))
            data_bytes = path.stat().st_size - file.tell()
        ends = [(one["data_offsets"][1], name) for name, one in header.items() if name != "__metadata__"]
        return f"it ends before the end of {min(end for end in ends if end[0] > data_bytes)[1]!r}"
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
