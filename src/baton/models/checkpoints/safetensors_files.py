"""Which files of a folder hold a safetensors checkpoint."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from baton.core.errors import StartupError
from baton.models.config import Config, read_json

INDEX_FILE = "model.safetensors.index.json"
WHOLE_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
GPTQ_FILE = "quantize_config.json"
_GPTQ_WEIGHTS = re.compile(r"gptq_model-.*\.safetensors")
_SHARD = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")
_OTHER_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_logger = logging.getLogger("baton")


class WeightFiles(NamedTuple):
    names: set[str]
    # Empty unless an index is in use.
    file_of_tensor: dict[str, str]


def weight_files(folder: Path, present: set[str]) -> WeightFiles:
    """`present` is the names of the model's files. Of these, only the index needs to be in `folder`."""
    names = {name for name in present if name.endswith(".safetensors")}
    if names == {WHOLE_FILE} or (len(names) == 1 and _GPTQ_WEIGHTS.fullmatch(min(names))):
        return WeightFiles(names, {})
    if INDEX_FILE in present:
        index = _read_index(folder / INDEX_FILE)
        # When transformers saves one file over shards, it removes them and leaves their index.
        if WHOLE_FILE not in present or not present.isdisjoint(index.values()):
            return WeightFiles(set(index.values()), index)
    counts = {int(match[1]) for match in map(_SHARD.fullmatch, present) if match}
    if WHOLE_FILE in present or not counts:
        return WeightFiles({WHOLE_FILE}, {})
    if len(counts) > 1:
        raise StartupError(f"{folder} has the shards of {len(counts)} checkpoints, and no {INDEX_FILE} to choose")
    (count,) = counts
    return WeightFiles({f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)}, {})


def file_names(folder: Path) -> set[str]:
    """A link to nothing does not count."""
    return {path.name for path in folder.iterdir() if path.exists()}


def choose_weight_files(folder: Path) -> WeightFiles:
    files = weight_files(folder, present := file_names(folder))
    if WHOLE_FILE in files.names - present:
        raise no_safetensors(str(folder), present)
    if WHOLE_FILE in present - files.names:
        _logger.warning("%s is ignored, because %s lists shards that are there too", folder / WHOLE_FILE, INDEX_FILE)
    return files


def no_safetensors(model: str, present: set[str]) -> StartupError:
    # A training run leaves these beside the weights.
    others = sorted(name for name in present if name.endswith(_OTHER_FORMATS) and name != "training_args.bin")
    found = f"only {others[0]}" if others else "no safetensors weights"
    return StartupError(f"{model} has {found}; Baton loads {WHOLE_FILE}, or shards with {INDEX_FILE}")


def read_config(folder: Path) -> Config:
    # Also beside whole weights: transformers would apply it, so they alone are not the model that was meant.
    if (folder / ADAPTER_FILE).exists():
        raise adapter_error(str(folder), ADAPTER_FILE)
    config = Config(read_json(folder / "config.json"), str(folder / "config.json"))
    own = config.section("quantization_config")
    if own.get("quant_method", str, "gptq") != "gptq" or not (folder / GPTQ_FILE).exists():
        return config
    # The first GPTQ tools left config.json alone, and some later ones copy only a part of this file into it.
    return config.replacing(quantization_config={"quant_method": "gptq", **read_json(folder / GPTQ_FILE), **own.fields})


def adapter_error(model: str, sign: str) -> StartupError:
    advice = f"serve its base model with --enable-lora --lora-modules NAME={model}"
    merging = "merge it with PEFT's merge_and_unload(), and save that to a new folder"
    return StartupError(f"{model} holds an adapter ({sign}): {f'{advice}, or ' * (sign == ADAPTER_FILE)}{merging}")


def _read_index(path: Path) -> dict[str, str]:
    shards = Config(read_json(path), str(path)).get("weight_map", dict[str, str])
    for shard in set(shards.values()):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise StartupError(f"{path} names a file outside its folder: {shard!r}")
    return shards
