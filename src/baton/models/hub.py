"""Turns MODEL into a folder, downloading from the Hugging Face hub only what is not cached."""

import logging
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from baton.core.errors import StartupError
from baton.core.sizes import describe_bytes
from baton.models.checkpoints.safetensors_files import ADAPTER_FILE, adapter_error, no_safetensors, weight_files

_LOOKUPS_AT_ONCE = 8
_logger = logging.getLogger("baton")


class _Checks(NamedTuple):
    config: Callable[[Path], object]
    weights: Callable[[Path, int], object]


def describe_model(model: str, revision: str | None) -> str:
    return f"{model} at revision {revision}" if revision else model


def find_model(
    model: str,
    check_config: Callable[[Path], object],
    check_weights: Callable[[Path, int], object] = lambda *_: None,
    *,
    weights: bool = True,
    revision: str | None = None,
) -> Path:
    """Both checks get the folder, and may raise to prevent the rest of a download.

    `check_config` comes when only the config is there. `check_weights` precedes the weights, with their files' size.
    """
    # These, unlike Path's own methods, say no to a name that cannot exist instead of raising.
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if revision:
            _logger.warning("--revision is for models on the hub, so the folder %s is used as it is", model)
        return Path(path)
    if os.path.isfile(path):
        raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors weights")
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"there is no folder {model!r}")
    return _from_hub(model, revision or None, _Checks(check_config, check_weights), weights)


def _from_hub(model: str, revision: str | None, checks: _Checks, weights: bool) -> Path:
    from huggingface_hub.errors import HFValidationError

    from baton.models.hub_cache import TEMPLATE_FILE, cached_folder, listed_files, missing_files

    try:
        folder = cached_folder(model, revision)
    except HFValidationError as error:
        raise StartupError(f"{model!r} is neither a folder nor a valid hub name") from error
    missing = missing_files(model, folder, weights) if folder else []
    if folder and not missing:
        return folder
    try:
        # From the cached commit, so that one missing file does not bring a newer model with it.
        return _download(model, folder.name if folder else revision, checks, weights)
    except StartupError:
        raise
    # The hub client passes on whatever its HTTP library, its proxy settings and the disk raise.
    except Exception as error:
        if not folder:
            raise _explain(model, revision, error) from error
        names = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        problem = f"the cached copy of {model} lacks {names}, which cannot be downloaded: {_cause(error)}"
        # Many models have none, and a chat then says so.
        if missing == [TEMPLATE_FILE] and not listed_files(model, folder):
            _logger.warning("%s", problem)
            return folder
        raise StartupError(f"{problem}; to use the copy as it is, give its folder, {folder}") from error


def _download(model: str, revision: str | None, checks: _Checks, weights: bool) -> Path:
    from huggingface_hub import errors, file_exists, hf_hub_download, list_repo_files, snapshot_download

    from baton.models.hub_cache import SMALL_FILES, missing_files

    try:
        folder = Path(hf_hub_download(model, "config.json", revision=revision)).parent
    except errors.RemoteEntryNotFoundError as error:
        if file_exists(model, ADAPTER_FILE, revision=revision):
            raise adapter_error(model, ADAPTER_FILE) from error
        raise StartupError(f"{model} has no config.json on the hub; Baton loads transformers checkpoints") from error
    checks.config(folder)
    listed = set(list_repo_files(model, revision=folder.name))
    if ADAPTER_FILE in listed:
        raise adapter_error(model, ADAPTER_FILE)
    snapshot_download(model, revision=folder.name, allow_patterns=SMALL_FILES)
    if weights and missing_files(model, folder, weights):
        if not (names := weight_files(folder, listed).names & listed):
            raise no_safetensors(model, listed)
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
            files = list(pool.map(lambda name: hf_hub_download(model, name, revision=folder.name, dry_run=True), names))
        checks.weights(folder, sum(file.file_size or 0 for file in files))
        _check_disk(model, folder, sum(file.file_size or 0 for file in files if file.will_download))
        snapshot_download(model, revision=folder.name, allow_patterns=sorted(names))
    # It returns what is cached, without a word, if the hub stops answering.
    if missing := missing_files(model, folder, weights):
        raise StartupError(f"the hub did not deliver {missing[0]} of {model}")
    return folder


def _check_disk(model: str, folder: Path, need_bytes: int) -> None:
    """The hub's client only warns, and for one file at a time."""
    if need_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise StartupError(
            f"{model} needs {describe_bytes(need_bytes)} of disk, but only {describe_bytes(free_bytes)} is free in "
            f"{folder.parents[2]}: free some, or set HF_HUB_CACHE to a folder on another disk"
        )


def _explain(model: str, revision: str | None, error: Exception) -> StartupError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return StartupError(f"{model} is gated: accept its terms on the hub, then run `hf auth login`")
    if isinstance(error, errors.RevisionNotFoundError):
        return StartupError(f"{model} has no branch, tag or commit {revision or 'main'!r} on the hub (--revision)")
    name = describe_model(repr(model), revision)
    # Mirrors give only the status, without the header from which the client tells what is wrong.
    if _status(error) in (401, 403, 404):
        advice = "check the spelling, or for a private model, run `hf auth login`"
        return StartupError(f"{name} is neither a folder nor a model on the hub that you can read: {advice}")
    return StartupError(f"{name} is not a folder, is not cached and cannot be downloaded: {_cause(error)}")


def _status(error: Exception) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    return next((one.response.status_code for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError)), None)


def _cause(error: Exception) -> str:
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    if status := _status(error):
        return f"the hub answers with status {status}"
    return str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
