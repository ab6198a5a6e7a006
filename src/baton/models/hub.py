"""Finds the files that MODEL names, downloading from the Hugging Face hub only what is not cached."""

import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from baton.core.errors import StartupError
from baton.models.checkpoints.gguf.files import choose_parts, has_only_gguf, is_gguf, names_in, read_parts
from baton.models.checkpoints.gguf.header import Header
from baton.models.checkpoints.safetensors_files import (
    ADAPTER_FILE,
    ADAPTER_WEIGHTS_FILE,
    adapter_error,
    no_safetensors,
    weight_files,
)

# As a browser shows it, or as Ollama takes it.
_HUB_LINK = re.compile(
    r"(https?://)?(huggingface|hf)\.co/(?P<repository>[\w.-]+/[\w.-]+)"
    r"(:(?P<choice>[\w.-]+)|/(blob|resolve|tree)/(?P<revision>[\w.-]+)(/(?P<file>[\w./-]+\.gguf))?)?"
)
_logger = logging.getLogger("baton")


class _Checks(NamedTuple):
    config: Callable[[Path], object] = bool
    weights: Callable[[Path, int], object] = lambda *_: None
    gguf: Callable[[Header], object] = bool


def describe_model(model: str, revision: str | None) -> str:
    return f"{model} at revision {revision}" if revision else model


def find_model(
    model: str,
    check_config: Callable[[Path], object],
    check_weights: Callable[[Path, int], object] = lambda *_: None,
    check_gguf: Callable[[Header], object] = bool,
    *,
    weights: bool = True,
    revision: str | None = None,
) -> Path | Header:
    """A transformers checkpoint's folder, or a GGUF model's header. A check may raise to prevent a download.

    `check_config` comes when only the config is there. `check_weights` precedes the weights, with their files' size.
    """
    return _find(model, revision or None, _Checks(check_config, check_weights, check_gguf), weights, "config.json")


def find_tokenizer(name: str, revision: str | None = None) -> Path | Header:
    """Some repositories hold a tokenizer and no model."""
    return _find(name, revision, _Checks(), False, "tokenizer_config.json")


def find_adapter(name: str) -> Path:
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    if os.path.exists(path) or name.startswith(("/", ".", "~")) or name.count("/") != 1:
        raise StartupError(f"there is no folder {name!r}; give the one that holds {ADAPTER_FILE}, or a name on the hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if not isinstance(config := try_to_load_from_cache(name, ADAPTER_FILE), str):
            config = hf_hub_download(name, ADAPTER_FILE)
        if not Path(config).with_name(ADAPTER_WEIGHTS_FILE).exists():
            hf_hub_download(name, ADAPTER_WEIGHTS_FILE, revision=Path(config).parent.name)
    except Exception as error:
        raise _explain(name, None, error) from error
    return Path(config).parent


def from_anywhere(model: str) -> str:
    """For a process that has another working folder."""
    name, choice = _name_and_choice(model)
    path = os.path.expanduser(name)
    return os.path.abspath(path) + (choice and f":{choice}") if os.path.exists(path) else model


def _name_and_choice(model: str) -> tuple[str, str]:
    # os.path, unlike Path's own methods, says no to a name that cannot exist instead of raising.
    return (model, "") if os.path.exists(os.path.expanduser(model)) else model.partition(":")[::2]


def _find(model: str, revision: str | None, checks: _Checks, weights: bool, first_file: str) -> Path | Header:
    name, choice = _name_and_choice(model)
    if os.path.exists(path := os.path.expanduser(name)):
        if revision:
            kind = "folder" if os.path.isdir(path) else "file"
            _logger.warning("--revision is for models on the hub, so the %s %s is used as it is", kind, name)
        return _from_disk(name, Path(path), choice)
    if link := _HUB_LINK.match(model):
        choice = link["file"] or link["choice"] or ""
        spelled = link["repository"] + (choice and f":{choice}")
        flag = "" if link["revision"] in (None, "main") else f" --revision {link['revision']}"
        raise StartupError(f"{model!r} is a link; give the model's name on the hub, as in {spelled}{flag}")
    if name.endswith(".gguf") and (name.count("/") != 1 or os.path.isdir(os.path.dirname(path))):
        raise StartupError(f"there is no file {name!r}; one on the hub is given as OWNER/REPOSITORY:{Path(name).name}")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"there is no folder {model!r}")
    return _from_hub(name, choice, revision, checks, weights, first_file)


def _from_disk(name: str, path: Path, choice: str) -> Path | Header:
    if os.path.isdir(path):
        present = names_in(path)
        return read_parts(path / choose_parts(name, present, choice)[0]) if choice or has_only_gguf(present) else path
    if choice:
        raise StartupError(f"{name} is one file, so there is no {choice!r} to choose")
    if not (os.path.isfile(path) and is_gguf(str(path))):
        advice = "give the folder that holds config.json and the safetensors weights, or a GGUF file"
        raise StartupError(f"{name} is a file; {advice}")
    return read_parts(path)


def _from_hub(
    model: str, choice: str, revision: str | None, checks: _Checks, weights: bool, first_file: str
) -> Path | Header:
    from huggingface_hub.errors import HFValidationError

    from baton.models.hub_cache import TEMPLATE_FILE, cached_folder, listed_files, missing_files
    from baton.models.hub_gguf import cached_gguf, download_gguf

    try:
        if header := cached_gguf(model, choice, revision):
            return header
        folder = None if choice else cached_folder(model, revision, first_file)
    except HFValidationError as error:
        raise StartupError(f"{model!r} is neither a folder nor a valid hub name") from error
    missing = missing_files(model, folder, weights) if folder else []
    if folder and not missing:
        return folder
    try:
        # From the cached commit, so that one missing file does not bring a newer model with it.
        wanted = folder.name if folder else revision
        downloaded = None if choice else _download(model, wanted, checks, weights, first_file)
        return downloaded or download_gguf(model, choice, wanted, checks.gguf, weights)
    except StartupError:
        raise
    # The hub client passes on whatever its HTTP library, its proxy settings and the disk raise.
    except Exception as error:
        if not folder:
            raise _explain(f"{model}:{choice}" if choice else model, revision, error) from error
        names = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        problem = f"the cached copy of {model} lacks {names}, which cannot be downloaded: {_cause(error)}"
        # Many models have none, and a chat then says so.
        if missing == [TEMPLATE_FILE] and not listed_files(model, folder):
            _logger.warning("%s", problem)
            return folder
        raise StartupError(f"{problem}; to use the copy as it is, give its folder, {folder}") from error


def _download(model: str, revision: str | None, checks: _Checks, weights: bool, first_file: str) -> Path | None:
    """None if the repository has GGUF files instead."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files, snapshot_download

    from baton.models.hub_cache import LOOKUPS_AT_ONCE, SMALL_FILES, check_disk, missing_files

    try:
        folder = Path(hf_hub_download(model, first_file, revision=revision)).parent
    except errors.RemoteEntryNotFoundError as error:
        if has_only_gguf(listed := set(list_repo_files(model, revision=revision))):
            return None
        if ADAPTER_FILE in listed:
            raise adapter_error(model, ADAPTER_FILE) from error
        problem = f"{model} has no {first_file} on the hub; Baton loads transformers checkpoints and GGUF files"
        raise StartupError(problem) from error
    if has_only_gguf(listed := set(list_repo_files(model, revision=folder.name))):
        return None
    checks.config(folder)
    if ADAPTER_FILE in listed:
        raise adapter_error(model, ADAPTER_FILE)
    snapshot_download(model, revision=folder.name, allow_patterns=SMALL_FILES)
    if weights and missing_files(model, folder, weights):
        if not (names := weight_files(folder, listed).names & listed):
            raise no_safetensors(model, listed)
        with ThreadPoolExecutor(LOOKUPS_AT_ONCE) as pool:
            files = list(pool.map(lambda name: hf_hub_download(model, name, revision=folder.name, dry_run=True), names))
        checks.weights(folder, sum(file.file_size or 0 for file in files))
        check_disk(model, sum(file.file_size or 0 for file in files if file.will_download))
        snapshot_download(model, revision=folder.name, allow_patterns=sorted(names))
    # It returns what is cached, without a word, if the hub stops answering.
    if missing := missing_files(model, folder, weights):
        raise StartupError(f"the hub did not deliver {missing[0]} of {model}")
    return folder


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
