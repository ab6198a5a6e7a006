"""OpenAI's batch files. Results are written in the order of their requests, so the output says how far a job got."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import xxhash

from baton.api.bodies import MAX_BODY_BYTES
from baton.core.errors import StartupError

_ID_PREFIX = "batch_req_"
_RESULT_START = b'{"id":"' + _ID_PREFIX.encode()
_logger = logging.getLogger("baton")


class Line(NamedTuple):
    number: int
    # Follows from the line and the job's settings, so that no job goes on from another's results.
    id: str
    # Cut off just past the limit for a body.
    data: bytes


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Result(msgspec.Struct):
    id: str
    custom_id: Any
    # One of these is None: the first for a line that is no request.
    response: Response | None
    error: dict[str, Any] | None = None


class BatchFiles:
    def __init__(self, requests: BinaryIO, results: BinaryIO, settings: str) -> None:
        self.done, self.failed, self.total = 0, 0, sum(1 for _ in _lines_of(requests, settings))
        requests.seek(0)
        self._results, self._lines = results, _lines_of(requests, settings)

    @staticmethod
    @contextlib.contextmanager
    def open(input_path: Path, output_path: Path, settings: str) -> Iterator[BatchFiles]:
        """`settings` is all that the results depend on, besides the requests."""
        try:
            if output_path.exists() and output_path.samefile(input_path):
                raise StartupError(f"{output_path} is the input too; give another --output-file")
            with _seekable(input_path) as requests, output_path.open("ab", buffering=0) as results:
                files = BatchFiles(requests, results, settings)
                if output_path.is_file():
                    files._go_on_in(output_path)
                yield files
        except OSError as error:
            raise StartupError(f"{error.filename or output_path}: {error.strerror}") from error

    @property
    def is_finished(self) -> bool:
        return self.done == self.total

    def __iter__(self) -> Iterator[Line]:
        """Those that have no result yet."""
        return self._lines

    def write(self, result: Result) -> None:
        data = memoryview(msgspec.json.encode(result) + b"\n")
        while data:
            data = data[self._results.write(data) :]
        self._count(result)

    def _count(self, result: Result) -> None:
        self.done += 1
        self.failed += not result.response or result.response.status_code != 200

    def _go_on_in(self, path: Path) -> None:
        try:
            fcntl.flock(self._results, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another job is writing {path}") from None
        whole_bytes = 0
        with path.open("rb") as written:
            for data in written:
                if not data.endswith(b"\n") and _RESULT_START.startswith(data[: len(_RESULT_START)]):
                    self._results.truncate(whole_bytes)
                    break
                result, line = _result_in(data), next(self._lines, None)
                if not (result and line and result.id == line.id):
                    problem = f"line {self.done + 1} of {path} is not the result of this input, model and flags"
                    raise StartupError(f"{problem}; remove that file, or give another --output-file")
                whole_bytes += len(data)
                self._count(result)
        if self.done and not self.is_finished:
            _logger.info("going on after the %d results in %s", self.done, path)


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise StartupError(f"{path} is in UTF-16; save it as UTF-8")
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _result_in(data: bytes) -> Result | None:
    try:
        return msgspec.json.decode(data, type=Result)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _lines_of(file: BinaryIO, settings: str) -> Iterator[Line]:
    seed = xxhash.xxh3_64_intdigest(settings.encode(errors="surrogateescape"))
    for number, data in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), b""), 1):
        rest = data
        while len(rest) > MAX_BODY_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(MAX_BODY_BYTES + 1)
        if text := data.removeprefix(codecs.BOM_UTF8).strip():
            name = f"{_ID_PREFIX}{xxhash.xxh3_128_hexdigest(text, seed)}"
            yield Line(number, name, text if len(data) <= MAX_BODY_BYTES else data)
