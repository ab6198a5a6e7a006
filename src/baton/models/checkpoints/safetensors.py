"""The tensors of a safetensors checkpoint, whole or sharded."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from baton.backends.encoding import BFLOAT16, FLOAT16, FLOAT32
from baton.backends.floats import NUMPY_TYPES
from baton.backends.weight import Array, Weight
from baton.core.errors import StartupError
from baton.models.checkpoints.checkpoint import Checkpoint
from baton.models.checkpoints.safetensors_files import adapter_error, choose_weight_files
from baton.models.config import Config

# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to the names in a saved state.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_ENCODINGS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}


class _Stored(NamedTuple):
    dtype: str
    shape: list[int]
    offset_bytes: int


class Safetensors(Checkpoint):
    def __init__(self, folder: Path, config: Config) -> None:
        super().__init__(config)
        self._folder = folder
        files = choose_weight_files(folder)
        self._files = {shard: self._open(shard) for shard in sorted(files.names)}
        shards = files.file_of_tensor or {name: shard for shard, tensors in self._files.items() for name in tensors}
        self._shards = {_WRAPPERS.sub("", name): shard for name, shard in shards.items()}
        if lora := next((name for name in self._shards if ".lora_" in name), None):
            raise adapter_error(str(folder), lora)

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self:
            near = next((f", only {other}" for other in self._shards if other.endswith(f".{name}")), "")
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}{near}")
        path, stored = self._folder / self._shards[name], self._files[self._shards[name]].get(name)
        if stored is None:
            raise StartupError(f"{path} has no tensor {name}, though the index says so")
        if stored.dtype not in _ENCODINGS:
            raise StartupError(f"{path}: {name} is {stored.dtype}; Baton loads BF16, F16 and F32 weights")
        if tuple(stored.shape) != shape:
            raise StartupError(f"{path}: {name} has shape {stored.shape}, but config.json implies {list(shape)}")
        return Weight(shape, _ENCODINGS[stored.dtype], lambda some: _read(path, stored, some))

    def _open(self, shard: str) -> dict[str, _Stored]:
        path = self._folder / shard
        if not path.exists():
            raise StartupError(f"{path} is missing; it is one of the checkpoint's shards")
        try:
            # The library checks the header against the file, but cannot hand bf16 to numpy.
            safe_open(path, framework="numpy")
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is damaged or incomplete: {error}") from error
        header.pop("__metadata__", None)
        return {
            _WRAPPERS.sub("", name): _Stored(one["dtype"], one["shape"], start + one["data_offsets"][0])
            for name, one in header.items()
        }


def _read(path: Path, stored: _Stored, some: slice) -> Array:
    dtype, inner = np.dtype(NUMPY_TYPES[_ENCODINGS[stored.dtype].dtype]), stored.shape[1:]
    count, offset_bytes = some.stop - some.start, stored.offset_bytes + some.start * math.prod(inner) * dtype.itemsize
    try:
        return np.fromfile(path, dtype, count * math.prod(inner), offset=offset_bytes).reshape(count, *inner)
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} changed or became unreadable while it was loading: {error}") from error
