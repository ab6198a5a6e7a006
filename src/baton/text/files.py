"""Reads the tokenizer and templates from files as people really save them."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from baton.core.errors import StartupError
from baton.text.ranks import RANKS_FILE, convert_ranks

_TOKENIZER_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("tekken.json", "*.model", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


class _TemplateFile(msgspec.Struct):
    chat_template: str


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        return path.read_text(encoding)
    except UnicodeError as error:
        raise StartupError(f"{path} is neither UTF-8 nor UTF-16: {error}") from error


def read_chat_template(given: str) -> str:
    """`given` is a template, or the name of a file that holds one."""
    if _is_template(given):
        return given
    try:
        path = Path(os.path.expanduser(given))
        template = _unwrap_template(path) if path.suffix == ".json" else read_text(path)
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is neither a template nor a file: {error}") from error
    if not _is_template(template):
        raise StartupError(f"--chat-template: {path} holds no Jinja template")
    return template


def load_pretrained_tokenizer(folder: Path) -> Any:
    # Without these, transformers makes an empty tokenizer and says nothing.
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model", RANKS_FILE)):
        raise StartupError(f"{folder} has no tokenizer.json")
    try:
        with _quiet_transformers():
            pretrained = _load_from_utf8_copy(folder)
        if not pretrained.chat_template:
            # transformers reads this file only for models that also take images.
            path = folder / "chat_template.json"
            pretrained.chat_template = _unwrap_template(path) if path.exists() else None
    except StartupError:
        raise
    except Exception as error:
        raise _explain(folder, error) from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise StartupError(f"the tokenizer in {folder} needs a tokenizer.json")
    return pretrained


def make_tokenizer(arguments: Mapping[str, Any]) -> Any:
    with _quiet_transformers():
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(**arguments)  # type: ignore[no-untyped-call]


def import_transformers() -> None:
    """For a process that will be sent a tokenizer, and has time to spare until then."""
    with _quiet_transformers():
        from transformers import PreTrainedTokenizerFast  # noqa: F401


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its notice that PyTorch is missing would only mislead."""
    logger = logging.getLogger("transformers")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _load_from_utf8_copy(folder: Path) -> Any:
    """transformers takes a tokenizer only from a folder, and only in UTF-8 without a byte-order mark."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as copy:
        for path in _tokenizer_files(folder):
            (target := copy / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            target.write_bytes(path.read_bytes() if path.suffix == ".model" else read_text(path).encode())
        if (folder / RANKS_FILE).exists() and not (folder / "tokenizer.json").exists():
            convert_ranks(Path(copy))
        return AutoTokenizer.from_pretrained(copy, local_files_only=True, trust_remote_code=False)


def _tokenizer_files(folder: Path) -> list[Path]:
    return [path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)]


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _unwrap_template(path: Path) -> str:
    try:
        return msgspec.json.decode(read_text(path), type=_TemplateFile).chat_template
    except msgspec.DecodeError as error:
        raise StartupError(f'{path} must hold {{"chat_template": "..."}}: {error}') from error


def _explain(folder: Path, error: Exception) -> StartupError:
    """transformers does not say which file it could not parse."""
    for path in (path for path in _tokenizer_files(folder) if path.suffix == ".json"):
        try:
            json.loads(path.read_bytes())
        except (OSError, ValueError) as cause:
            return StartupError(f"{path} is not valid JSON: {cause}")
    cause_text = " ".join(str(error).split())[:300]
    return StartupError(f"cannot load the tokenizer in {folder}: {type(error).__name__}: {cause_text}")
