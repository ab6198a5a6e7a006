"""A run's figures, as they are stored and shown."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from rich.table import Table
from rich.text import Text

from baton.bench.client import BenchError

FORMAT_VERSION = 1


class Run(msgspec.Struct, kw_only=True):
    format: int = FORMAT_VERSION
    label: str
    url: str
    model: str
    # By workload, then by name.
    figures: dict[str, dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e300)]]]


def load_run(path: Path) -> Run:
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.get("format") != FORMAT_VERSION:
            raise BenchError(f"{path} has format {fields.get('format')!r}, but this Baton reads {FORMAT_VERSION}")
        return msgspec.convert(fields, Run, strict=False)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BenchError(f"{path} is not a saved run: {error}") from error


def rows(runs: Sequence[Run]) -> dict[tuple[str, str], list[float | None]]:
    """For each workload and figure that any run has, every run's value."""
    names = [(workload, name) for run in runs for workload, figures in run.figures.items() for name in figures]
    return {(workload, name): [run.figures.get(workload, {}).get(name) for run in runs] for workload, name in names}


def describe_name(name: str) -> str:
    for suffix, unit in (("_per_s", "/s"), ("_ms", ", ms"), ("_s", ", s")):
        if name.endswith(suffix):
            return name.removesuffix(suffix).replace("_", " ") + unit
    return name.replace("_", " ")


def describe_value(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(runs: Sequence[Run]) -> Table:
    # As Text, so that brackets in a label are not taken for markup.
    result = Table("workload", "figure", box=None)
    for run in runs:
        result.add_column(Text(run.label), justify="right", overflow="fold")
    for (workload, name), values in rows(runs).items():
        result.add_row(Text(workload), Text(describe_name(name)), *map(describe_value, values))
    return result
