"""What the Hugging Face cache holds of a model. Other programs share it, and each fetches only the files it needs."""

import fnmatch
import shutil
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from baton.core.errors import StartupError
from baton.core.sizes import describe_bytes
from baton.models.checkpoints.safetensors_files import ADAPTER_FILE, GPTQ_FILE, INDEX_FILE, file_names, weight_files
from baton.models.config import read_json

LOOKUPS_AT_ONCE = 8
TEMPLATE_FILE = "chat_template.jinja"
_SETTINGS_FILES = [
    ADAPTER_FILE,
    GPTQ_FILE,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "additional_chat_templates/*",
]
# tokenizer.json makes these needless.
_OLDER_VOCABULARY_FILES = {"vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model"}
SMALL_FILES = [
    *_SETTINGS_FILES,
    *_OLDER_VOCABULARY_FILES,
    "tokenizer*",
    TEMPLATE_FILE,
    "chat_template.json",
    INDEX_FILE,
]


def cached_folder(model: str, revision: str | None, first_file: str) -> Path | None:
    """It is named after its commit."""
    path = try_to_load_from_cache(model, first_file, revision=revision)
    return Path(path).parent if isinstance(path, str) else None


def listed_files(model: str, folder: Path) -> set[str] | None:
    """What the hub has at that commit. Only some ways of downloading keep this list."""
    try:
        return {file.path for file in get_cached_repo_tree(model, revision=folder.name)}
    except CachedRepoTreeNotFoundError:
        return None


def missing_files(model: str, folder: Path, weights: bool) -> list[str]:
    """Those that would change how the model is served, and that the hub has or may have."""
    present = file_names(folder)
    has_template = TEMPLATE_FILE in present or (
        "tokenizer_config.json" in present and "chat_template" in read_json(folder / "tokenizer_config.json")
    )
    listed = listed_files(model, folder) or _likely_files(model, folder, has_template)
    needed = {name for pattern in (*_SETTINGS_FILES, TEMPLATE_FILE) for name in fnmatch.filter(listed, pattern)}
    needed |= listed & ({"tokenizer.json"} if "tokenizer.json" in listed else _OLDER_VOCABULARY_FILES)
    if not has_template:
        needed |= listed & {"chat_template.json"}
    if weights and (absent := {name for name in weight_files(folder, present).names if not (folder / name).exists()}):
        needed |= {INDEX_FILE} if INDEX_FILE in listed - present else absent
    return sorted(name for name in needed if not (folder / name).exists())


def check_disk(model: str, need_bytes: int) -> None:
    """The hub's client only warns, and for one file at a time."""
    (cache := Path(constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    if need_bytes > (free_bytes := shutil.disk_usage(cache).free):
        raise StartupError(
            f"{model} needs {describe_bytes(need_bytes)} of disk, but only {describe_bytes(free_bytes)} is free in "
            f"{cache}: free some, or set HF_HUB_CACHE to a folder on another disk"
        )


def _likely_files(model: str, folder: Path, has_template: bool) -> set[str]:
    """Those at hand, and the usual ones that the hub has never been seen to lack."""
    present, usual = file_names(folder), {"generation_config.json", "tokenizer_config.json"}
    if present.isdisjoint(_OLDER_VOCABULARY_FILES):
        usual.add("tokenizer.json")
    if "tokenizer_config.json" in present and not has_template:
        usual.add(TEMPLATE_FILE)
    return present | {name for name in usual if try_to_load_from_cache(model, name, revision=folder.name) is None}
