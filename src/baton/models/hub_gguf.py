"""GGUF models on the Hugging Face hub. A file's header says all that decides whether the rest is worth fetching."""

import glob
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import get_session, hf_hub_download, hf_hub_url, list_repo_files, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from baton.core.errors import StartupError
from baton.models.checkpoints.gguf.files import choose_parts, has_only_gguf, join_parts, names_in, read_parts
from baton.models.checkpoints.gguf.header import CHUNK_BYTES, Header, parse_header
from baton.models.hub_cache import LOOKUPS_AT_ONCE, check_disk, listed_files

_SILENCE_S = 30


def cached_gguf(model: str, choice: str, revision: str | None) -> Header | None:
    """Without a choice, only the hub's list of files tells whether a cached one is the model that is meant."""
    try:
        folder = Path(snapshot_download(model, revision=revision, local_files_only=True, ignore_patterns="*"))
    except LocalEntryNotFoundError:
        return None
    listed = listed_files(model, folder)
    if not (choice or has_only_gguf(listed or ())):
        return None
    try:
        names = choose_parts(model, listed or names_in(folder), choice)
    except StartupError:
        # The hub may have it by now.
        if choice:
            return None
        raise
    return read_parts(folder / names[0]) if all(os.path.isfile(folder / name) for name in names) else None


def download_gguf(
    model: str, choice: str, revision: str | None, check: Callable[[Header], object], weights: bool
) -> Header:
    """Without `weights`, only the headers are fetched, and nothing is kept."""
    listed = set(list_repo_files(model, revision=revision))
    names = choose_parts(model, listed, choice)
    if absent := [name for name in names if name not in listed]:
        raise StartupError(f"{model} lacks {absent[0]}, which is one of the model's {len(names)} parts")
    with ThreadPoolExecutor(LOOKUPS_AT_ONCE) as pool:
        files = list(pool.map(lambda name: hf_hub_download(model, name, revision=revision, dry_run=True), names))
        commit, sizes_bytes = files[0].commit_hash, [file.file_size or 0 for file in files]
        header = join_parts(list(pool.map(partial(_fetch_header, model, commit), names, sizes_bytes)))
    if not weights:
        return header
    check(header)
    check_disk(model, sum(size for size, file in zip(sizes_bytes, files, strict=True) if file.will_download))
    # The first call records which commit the revision is, and the second which files that has.
    first = Path(hf_hub_download(model, names[0], revision=revision))
    commit = first.parents[names[0].count("/")].name
    snapshot_download(model, revision=commit, allow_patterns=list(map(glob.escape, names)))
    return read_parts(first)


def _fetch_header(model: str, commit: str, name: str, file_bytes: int) -> Header:
    """It hangs up when it has read enough."""
    url = hf_hub_url(model, name, revision=commit)
    with get_session().stream(
        "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=_SILENCE_S
    ) as reply:
        hf_raise_for_status(reply)
        return parse_header(reply.iter_bytes(CHUNK_BYTES), file_bytes, f"{model}/{name}")
