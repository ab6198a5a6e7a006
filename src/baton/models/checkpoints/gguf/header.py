"""Reads the start of a GGUF file: its metadata, and where each tensor lies. Nothing in it is trusted.

The `gguf` package's reader makes arrays for every token, which takes seconds, and believes any length that it is told.
"""

import itertools
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from baton.backends.floats import Array
from baton.core.errors import StartupError
from baton.models.checkpoints.gguf.types import OTHER_TYPES, TYPES, TensorType

MAGIC = b"GGUF"
CHUNK_BYTES = 1 << 20
# Gemma 4's header has 16 MB, and 515,000 merges in one array.
_MOST_HEADER_BYTES, _MOST_ITEMS, _MOST_ENTRIES, _MOST_NAME_BYTES = 1 << 26, 1 << 22, 1 << 16, 256
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class Tensor(NamedTuple):
    name: str
    # With the inputs last, as numpy has it.
    shape: tuple[int, ...]
    type: TensorType
    # What to call its file, and the file itself unless that is still on the hub.
    source: str
    path: Path | None
    offset_bytes: int

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.type.size_bytes(math.prod(self.shape))

    def read(self, first: int, count: int) -> Array:
        """The bytes of some rows, counted through all axes but the last."""
        row_bytes = self.type.size_bytes(self.shape[-1])
        if self.path is None:
            raise StartupError(f"{self.source} was not downloaded")
        try:
            stored = np.fromfile(self.path, np.uint8, count * row_bytes, offset=self.offset_bytes + first * row_bytes)
            return stored.reshape(count, row_bytes)
        except (OSError, ValueError) as error:
            raise StartupError(f"{self.source} changed or became unreadable while {self.name} was loading") from error


class Header(NamedTuple):
    source: str
    # An array of numbers is a numpy array.
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    def error(self, problem: str) -> StartupError:
        return StartupError(f"{self.source}: {problem}")


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(iter(lambda: file.read(CHUNK_BYTES), b""), path.stat().st_size, str(path), path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def parse_header(chunks: Iterator[bytes], file_bytes: int, source: str, path: Path | None = None) -> Header:
    """It takes no more `chunks` than the header needs."""
    header = Header(source, {}, {})
    reader = _Reader(chunks, file_bytes, header)
    if file_bytes < len(MAGIC) or reader.take(len(MAGIC)) != MAGIC:
        raise header.error("it is not a GGUF file")
    if (version := reader.number("I")) not in (2, 3):
        found = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
        raise header.error(f"it is {found}; Baton loads little-endian GGUF of versions 2 and 3")
    tensor_count, key_count = reader.count("tensors", _MOST_ENTRIES), reader.count("keys", _MOST_ENTRIES)
    for _ in range(key_count):
        key = reader.name(header.metadata)
        header.metadata[key] = reader.value()
    for _ in range(tensor_count):
        name = reader.name(header.tensors)
        header.tensors[name] = Tensor(name, *reader.shape_and_type(), source, path, reader.number("Q"))
    _place_tensors(header, reader.position, file_bytes)
    return header


def _place_tensors(header: Header, header_bytes: int, file_bytes: int) -> None:
    """A file counts its offsets from the first aligned byte after the header."""
    alignment = header.metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise header.error("general.alignment is not a power of two")
    start = -(-header_bytes // alignment) * alignment
    for name, tensor in header.tensors.items():
        if tensor.offset_bytes % alignment:
            raise header.error(f"{name} does not start at a multiple of {alignment} bytes")
        header.tensors[name] = tensor._replace(offset_bytes=start + tensor.offset_bytes)
    in_order = sorted(header.tensors.values(), key=lambda tensor: tensor.offset_bytes)
    if cut := next((tensor for tensor in in_order if tensor.end_bytes > file_bytes), None):
        raise header.error(f"it is truncated: {cut.name} ends at byte {cut.end_bytes:,}, of {file_bytes:,} in the file")
    for one, following in itertools.pairwise(in_order):
        if one.end_bytes > following.offset_bytes:
            raise header.error(f"{one.name} overlaps {following.name}")
        # Writers leave no gaps, so the type or the shape is not the one that the data was written with.
        if one.end_bytes + alignment <= following.offset_bytes:
            raise header.error(f"{one.name} has more bytes than its type and shape account for")


class _Reader:
    def __init__(self, chunks: Iterator[bytes], file_bytes: int, header: Header) -> None:
        self.position = 0
        self._chunks, self._file_bytes, self._header = chunks, file_bytes, header
        self._data = bytearray()
        self._entry = "its first bytes"

    def take(self, size_bytes: int) -> bytearray:
        self._load(end := self.position + size_bytes)
        self.position = end
        return self._data[end - size_bytes : end]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise self._damage(f"{count:,} {what}, where the limit is {most:,}")
        return int(count)

    def name(self, earlier: dict[str, Any]) -> str:
        self._entry = f"the entry after {self._entry}"
        name = self.take(self.count("bytes in a name", _MOST_NAME_BYTES)).decode(errors="replace")
        if not name or not name.isprintable():
            raise self._damage(f"the name {name!r}")
        self._entry = name
        if name in earlier:
            raise self._header.error(f"it has {name} twice")
        return name

    def value(self) -> Any:
        kind, count = self.number("I"), None
        if kind == _ARRAY:
            kind, count = self.number("I"), self.count("items", _MOST_ITEMS)
        if kind == _STRING:
            return self._strings(1)[0] if count is None else self._strings(count)
        if kind not in _NUMBERS:
            raise self._damage(f"a value of the unknown type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        if count is not None:
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        number = np.frombuffer(self.take(dtype.itemsize), dtype)[0]
        # The shortest decimal that gives this fp32 is what the original config said.
        return float(str(number)) if dtype.kind == "f" else number.item()

    def shape_and_type(self) -> tuple[tuple[int, ...], TensorType]:
        shape = tuple(reversed([self.number("Q") for _ in range(self.count("axes", 4, "I"))])) or (1,)
        if (number := self.number("I")) not in TYPES:
            known = ", ".join(kind.encoding.name.upper() for kind in TYPES.values())
            found = OTHER_TYPES.get(number, f"of the unknown type {number}")
            raise self._header.error(f"{self._entry} is {found}; Baton loads {known}")
        kind = TYPES[number]
        if not all(shape):
            raise self._header.error(f"{self._entry} is empty: its shape is {list(shape)}")
        if shape[-1] % kind.block_values:
            blocks = f"{kind.encoding.name.upper()} comes in blocks of {kind.block_values}"
            raise self._header.error(f"{self._entry} has rows of {shape[-1]} values, but {blocks}")
        return shape, kind

    def _strings(self, count: int) -> list[str]:
        """Most of a header's time is spent here, so the loop calls `_load` only at the end of a chunk."""
        self._load(self.position + 8 * count)
        data, end, strings, length_at = self._data, self.position, [], struct.Struct("<Q").unpack_from
        for _ in range(count):
            if (start := end + 8) > len(data):
                self._load(start)
            if (end := start + length_at(data, end)[0]) > len(data):
                self._load(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _load(self, end_bytes: int) -> None:
        if end_bytes > _MOST_HEADER_BYTES:
            raise self._damage(f"a length that passes the header's limit of {_MOST_HEADER_BYTES:,} bytes")
        while len(self._data) < end_bytes:
            if end_bytes > self._file_bytes or not (chunk := next(self._chunks, b"")):
                raise self._header.error(f"it is truncated: it ends in the header, within {self._entry}")
            self._data += chunk

    def _damage(self, found: str) -> StartupError:
        return self._header.error(f"its header is damaged at {self._entry}: {found}")
