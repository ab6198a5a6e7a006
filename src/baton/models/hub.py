"""Turns MODEL into a folder, downloading from the Hugging Face hub only what is not cached."""

import os
from collections.abc import Callable
from pathlib import Path

from baton.core.errors import StartupError
from baton.models.checkpoint import INDEX_FILE, WHOLE_FILE, no_safetensors, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    INDEX_FILE,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*",
]
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def find_model(model: str, check_config: Callable[[Path], object], *, weights: bool = True) -> Path:
    """`check_config` gets the folder before any weights are downloaded, and may raise to prevent that."""
    # These, unlike Path's own methods, say no to a name that cannot exist instead of raising.
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path)
    if os.path.isfile(path):
        raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors weights")
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"there is no folder {model!r}")
    return _cached(model, weights) or _download(model, check_config, weights)


def _cached(model: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config = try_to_load_from_cache(model, "config.json")
    except HFValidationError as error:
        raise StartupError(f"{model!r} is neither a folder nor a valid hub name") from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # Weights are downloaded last, so an interrupted download never looks whole. Other programs may have left
    # the tokenizer out.
    whole = not weights or all((folder / name).exists() for name in weight_files(folder))
    return folder if whole and any((folder / name).exists() for name in _VOCABULARY_FILES) else None


def _download(model: str, check_config: Callable[[Path], object], weights: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        folder = Path(hf_hub_download(model, "config.json")).parent
        check_config(folder)
        folder = Path(snapshot_download(model, allow_patterns=_SMALL_FILES))
        if not weights:
            return folder
        folder = Path(snapshot_download(model, allow_patterns=sorted(weight_files(folder))))
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(f"{model!r} is neither a folder nor a model on the hub that you can read") from error
    except errors.RemoteEntryNotFoundError as error:
        raise StartupError(f"{model} has no config.json on the hub; Baton loads transformers checkpoints") from error
    # The hub client passes on whatever its HTTP library, its proxy settings and the disk raise.
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(f"{model!r} is not a folder, is not cached and cannot be downloaded: {cause}") from error
    if not (folder / INDEX_FILE).exists() and not (folder / WHOLE_FILE).exists():
        raise no_safetensors(model, [])
    return folder
