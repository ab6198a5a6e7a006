"""Which files make up a GGUF model, of the several models that a folder or a repository may hold."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

from baton.core.errors import StartupError
from baton.models.checkpoints.gguf.header import MAGIC, Header, read_header

_SUFFIX = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
# An image tower, a prediction head, the statistics that a quantizer was given, and what macOS keeps beside a file.
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|^imatrix|[-_.]imatrix\.gguf$|^\._", re.IGNORECASE)


def is_gguf(path: str) -> bool:
    """Ollama keeps these files under names without a suffix."""
    try:
        with open(path, "rb") as file:
            return bool(_SUFFIX.search(path)) or file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def names_in(folder: Path) -> set[str]:
    """Models in parts usually have a subfolder each."""
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return {str(path.relative_to(folder)) for path in paths if os.path.isfile(path)}


def has_only_gguf(names: Collection[str]) -> bool:
    """Repositories of GGUF files often have a config.json too, so that says nothing."""
    return bool(_models(names)) and not any(name.endswith(".safetensors") for name in names)


def part_names(name: str) -> list[str]:
    """Of all parts, from that of any."""
    match = _SUFFIX.search(name)
    if not match or not int(match[1] or 0):
        return [name]
    return [f"{name[: match.start()]}-{part:05}-of-{match[1]}{name[-5:]}" for part in range(1, int(match[1]) + 1)]


def choose_parts(model: str, names: Collection[str], choice: str) -> list[str]:
    """`choice` is a file's name or a piece of it, such as Q4_K_M."""
    if not (labels := _labels(_models(names))):
        raise StartupError(f"{model} has no GGUF model, so {choice!r} chooses nothing")
    fitting = list(labels)
    if choice:
        wanted = _SUFFIX.sub("", choice).lower()
        exact = [name for name in labels if wanted in (labels[name].lower(), _SUFFIX.sub("", name).lower())]
        piece = re.compile(rf"(^|[-./_]){re.escape(wanted)}($|[-./])")
        fitting = exact or [name for name in labels if piece.search(_SUFFIX.sub("", name).lower())]
    if len(fitting) == 1:
        return part_names(fitting[0])
    problem = f"{len(fitting) or 'no'} GGUF models" + (f" that match {choice!r}" if choice else "")
    offered = [labels[name] for name in fitting or labels]
    raise StartupError(f"{model} has {problem}; choose one, as in {model}:{offered[0]}, from {', '.join(offered)}")


def read_parts(path: Path) -> Header:
    paths = [path.with_name(name) for name in part_names(path.name)]
    if absent := next((one for one in paths if not one.exists()), None):
        raise StartupError(f"{absent} is missing; it is one of the model's {len(paths)} parts")
    return join_parts([read_header(one) for one in paths])


def join_parts(parts: Sequence[Header]) -> Header:
    """The first has the metadata."""
    whole = parts[0]._replace(tensors={})
    for index, part in enumerate(parts):
        number, count = _stated(part, "split.no", 0), _stated(part, "split.count", 1) or 1
        if (number, count) != (index, len(parts)):
            advice = "parts must keep names that end like -00001-of-00002.gguf"
            raise part.error(f"it is part {number + 1} of {count}, not {index + 1} of {len(parts)}; {advice}")
        if twice := next((name for name in part.tensors if name in whole.tensors), None):
            raise part.error(f"{twice} is also in {whole.tensors[twice].source}")
        whole.tensors.update(part.tensors)
    for part in parts:
        if (count := _stated(part, "split.tensors.count", len(whole.tensors))) != len(whole.tensors):
            raise part.error(f"it is from a model of {count} tensors, but these parts hold {len(whole.tensors)}")
    return whole


def _stated(part: Header, key: str, default: int) -> int:
    if not isinstance(value := part.metadata.get(key, default), int):
        raise part.error(f"{key} is not a whole number")
    return value


def _models(names: Collection[str]) -> list[str]:
    """Each by its first part."""
    files = [name for name in names if _SUFFIX.search(name) and not _NOT_A_MODEL.search(PurePath(name).name)]
    return sorted({re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-00001", name) for name in files})


def _labels(models: list[str]) -> dict[str, str]:
    """What tells the models apart: their names without the words that all begin with."""
    stems = [_SUFFIX.sub("", PurePath(name).name) for name in models]
    if len(set(stems)) < len(stems):
        return {name: _SUFFIX.sub("", name) for name in models}
    shared = re.sub(r"[^-.]*$", "", os.path.commonprefix(stems))  # noqa: RUF071
    return {name: stem.removeprefix(shared) for name, stem in zip(models, stems, strict=True)}
