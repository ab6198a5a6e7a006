"""Reads a checkpoint's JSON files, with errors that name the file and the field."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.core.errors import StartupError

T = TypeVar("T")
Number = TypeVar("Number", int, float)
_MOST_LAYERS = 4096
_NULL_IS_ABSENT = "tie_word_embeddings", "head_dim"
# The kernels count positions in 32 bits.
MOST_TOKENS = 2**30


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, so that a byte-order mark or UTF-16 is recognised. Python's parser also takes `Infinity`.
        content = json.loads(path.read_bytes(), object_hook=_untag_float)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _untag_float(fields: dict[str, Any]) -> Any:
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


class Config:
    """Fields by name and type. A null counts as absent, except where `is_null` is asked."""

    def __init__(self, fields: Mapping[str, Any], source: str = "config.json") -> None:
        self.fields = fields
        self.source = source

    def optional(self, name: str, kind: type[T]) -> T | None:
        if self.fields.get(name) is None:
            return None
        try:
            return msgspec.convert(self.fields[name], kind, strict=False)
        except msgspec.ValidationError as error:
            raise self.error(f"{name}: {error}") from error

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the field is required."""
        value = self.optional(name, kind)
        if value is not None:
            return value
        if default is None:
            raise self.error(f"{name} is missing")
        return default

    def size(self, name: str, default: int | None = None, *, most: int | None = None) -> int:
        value = self._positive(name, self.get(name, int, default))
        if most and value > most:
            raise self.error(f"{name} is {value}; the limit is {most}")
        return value

    def count(self, name: str, default: int) -> int:
        """A size that may be 0."""
        if (value := self.get(name, int, default)) < 0:
            raise self.error(f"{name} must not be negative, but is {value}")
        return value

    def layer_count(self, name: str = "num_hidden_layers") -> int:
        return self.size(name, most=_MOST_LAYERS)

    def positive(self, name: str, default: float | None = None) -> float:
        return self._positive(name, self.get(name, float, default))

    def is_null(self, name: str) -> bool:
        return name in self.fields and self.fields[name] is None

    def section(self, name: str) -> Config:
        return Config(self.get(name, dict[str, Any], {}), f"{self.source}: {name}")

    def with_defaults(self, **defaults: Any) -> Config:
        """A null often means something else than the default, so it stays, except where it can mean nothing else."""
        filled = {name: one for name, one in defaults.items() if isinstance(one, dict) or name in _NULL_IS_ABSENT}
        return Config({**defaults, **self.fields} | {n: filled[n] for n in filled if self.is_null(n)}, self.source)

    def replacing(self, **changes: Any) -> Config:
        return Config({**self.fields, **changes}, self.source)

    def aliased(self, **other_names: str) -> Config:
        """Where a field is given under its other name, that one counts."""
        given = {name: self.fields.get(other) for name, other in other_names.items()}
        return self.replacing(**{name: value for name, value in given.items() if value is not None})

    def expect(self, **only: Any) -> None:
        """For options of which Baton implements one value."""
        for name, value in only.items():
            if self.fields.get(name) not in (None, value):
                raise self.error(f"{name}={self.fields[name]!r} is not supported, only {value!r}")

    def refuse(self, *names: str) -> None:
        """For options that change the model in a way that Baton does not implement."""
        for name in names:
            if self.fields.get(name):
                raise self.error(f"{name}={self.fields[name]!r} is not supported")

    def error(self, problem: str) -> StartupError:
        return StartupError(f"{self.source}: {problem}")

    def _positive(self, name: str, value: Number) -> Number:
        if not 0 < value < float("inf"):
            raise self.error(f"{name} must be positive, not {value}")
        return value
