"""Reads the tokenizer and templates from files as people really save them."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.core.errors import StartupError

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


def read_chat_template(given: str) -> str:
    """`given` is a template, or the name of a file that holds one."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return _read_text(Path(os.path.expanduser(given)))
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is neither a template nor a Unicode file: {error}") from error


def load_pretrained_tokenizer(folder: Path) -> Any:
    # Without these, transformers makes an empty tokenizer and says nothing.
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise StartupError(f"{folder} has no tokenizer.json")
    logger = logging.getLogger("transformers")
    # Its notice that PyTorch is missing would only mislead.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        from transformers import AutoTokenizer

        with _in_plain_utf8(folder) as readable:
            pretrained = AutoTokenizer.from_pretrained(readable, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        raise _explain(folder, error) from error
    finally:
        logger.disabled = was_disabled
    if not hasattr(pretrained, "backend_tokenizer"):
        raise StartupError(f"the tokenizer in {folder} needs a tokenizer.json")
    return pretrained


def _explain(folder: Path, error: Exception) -> StartupError:
    """transformers does not say which file it could not parse."""
    for path in sorted(folder.glob("*.json")) if isinstance(error, ValueError) else []:
        try:
            json.loads(path.read_bytes())
        except (OSError, ValueError) as cause:
            return StartupError(f"{path} is not valid JSON: {cause}")
    cause_text = " ".join(str(error).split())[:300]
    return StartupError(f"cannot load the tokenizer in {folder}: {type(error).__name__}: {cause_text}")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _read_text(path: Path) -> str:
    return path.read_text(_encoding(path))


@contextlib.contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in if an editor left a byte-order mark or UTF-16, which transformers cannot read."""
    texts = [path for path in folder.iterdir() if path.suffix in _TEXT_SUFFIXES and path.is_file()]
    marked = [path for path in texts if _encoding(path) != "utf-8"]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            if path in marked:
                Path(stand_in, path.name).write_text(_read_text(path), "utf-8")
            else:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)
