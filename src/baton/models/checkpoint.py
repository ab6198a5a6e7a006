"""The tensors of a safetensors checkpoint, whole or sharded."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from baton.backends.weight import NUMPY_TYPES, Array, DType, Weight
from baton.core.errors import StartupError
from baton.models.config import Config, read_json

INDEX_FILE = "model.safetensors.index.json"
WHOLE_FILE = "model.safetensors"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf")
_DTYPES: dict[str, DType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _Stored(NamedTuple):
    dtype: str
    shape: list[int]
    offset_bytes: int


def shard_of_each_tensor(index_path: Path) -> dict[str, str]:
    shards = Config(read_json(index_path), str(index_path)).get("weight_map", dict[str, str])
    for shard in set(shards.values()):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise StartupError(f"{index_path} names a file outside its folder: {shard!r}")
    return shards


def weight_files(folder: Path) -> set[str]:
    """The names of the files that should hold the weights. Where there is an index, it decides."""
    return set(shard_of_each_tensor(folder / INDEX_FILE).values()) if (folder / INDEX_FILE).exists() else {WHOLE_FILE}


def no_safetensors(model: str, file_names: list[str]) -> StartupError:
    others = sorted(name for name in file_names if name.endswith(_OTHER_FORMATS))
    found = f"only {others[0]}" if others else "no safetensors weights"
    return StartupError(f"{model} has {found}; Baton loads {WHOLE_FILE}, or shards with {INDEX_FILE}")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if (folder / INDEX_FILE).exists():
            self._shards = shard_of_each_tensor(folder / INDEX_FILE)
            self._files = {shard: self._open(shard) for shard in sorted(set(self._shards.values()))}
        elif (folder / WHOLE_FILE).exists():
            self._files = {WHOLE_FILE: self._open(WHOLE_FILE)}
            self._shards = dict.fromkeys(self._files[WHOLE_FILE], WHOLE_FILE)
        else:
            raise no_safetensors(str(folder), [path.name for path in folder.iterdir()])

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        path, stored = self._folder / self._shards[name], self._files[self._shards[name]].get(name)
        if stored is None:
            raise StartupError(f"{path} has no tensor {name}, though the index says so")
        if stored.dtype not in _DTYPES:
            raise StartupError(f"{path}: {name} is {stored.dtype}; Baton loads BF16, F16 and F32 weights")
        if tuple(stored.shape) != shape:
            raise StartupError(f"{path}: {name} has shape {stored.shape}, but config.json implies {list(shape)}")
        return Weight(shape, _DTYPES[stored.dtype], lambda: _read(path, stored))

    def first_prefix(self, name: str, *prefixes: str) -> str:
        """The prefix under which `name` is stored. It depends on which class saved the checkpoint."""
        return next((prefix for prefix in prefixes if prefix + name in self), prefixes[0])

    def _open(self, shard: str) -> dict[str, _Stored]:
        path = self._folder / shard
        if not path.exists():
            raise StartupError(f"{path} is missing, though {INDEX_FILE} lists it")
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
            name: _Stored(one["dtype"], one["shape"], start + one["data_offsets"][0]) for name, one in header.items()
        }


class Outline(Checkpoint):
    """Stands in for the weights where only the config is at hand. It has every tensor, and none can be read."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        """Only what is optional is asked about."""
        return False

    def weight(self, name: str, *shape: int) -> Weight:
        def read() -> Array:
            raise StartupError(f"{name} was not loaded")

        return Weight(shape, self._dtype, read)


def _read(path: Path, stored: _Stored) -> Array:
    try:
        values = np.fromfile(
            path, NUMPY_TYPES[_DTYPES[stored.dtype]], math.prod(stored.shape), offset=stored.offset_bytes
        )
        return values.reshape(stored.shape)
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} changed or became unreadable while it was loading: {error}") from error
