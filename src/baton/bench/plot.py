"""Draws runs side by side as SVG: a panel for each figure, and in it a bar for each run."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from baton.bench.results import Run, describe_name, describe_value, rows

# Distinct under the common kinds of colour blindness. Each bar is labelled too.
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"
_COLUMNS, _MARGIN, _BAR_HEIGHT, _BAR_WIDTH, _VALUE_WIDTH, _CHARACTER_WIDTH = 2, 16, 18, 200, 60, 7
_LABEL_CHARACTERS = 32


def plot(runs: Sequence[Run]) -> str:
    panels = rows(runs)
    labels = [_printable(run.label)[:_LABEL_CHARACTERS] for run in runs]
    label_width = _CHARACTER_WIDTH * max(16, *map(len, labels))
    panel_width, panel_height = label_width + _BAR_WIDTH + _VALUE_WIDTH + _MARGIN, _BAR_HEIGHT * (len(runs) + 2)
    width, height = _MARGIN + _COLUMNS * panel_width, _MARGIN + math.ceil(len(panels) / _COLUMNS) * panel_height
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height))
    svg.set("style", "font: 12px sans-serif; fill: #222")
    _add(svg, "rect", width=width, height=height, fill="white")
    for index, ((workload, name), values) in enumerate(panels.items()):
        left, top = _MARGIN + index % _COLUMNS * panel_width, _MARGIN + index // _COLUMNS * panel_height
        title = f"{workload}: {describe_name(name)} ({'higher' if name.endswith('_per_s') else 'lower'} is better)"
        _add(svg, "text", _printable(title), x=left, y=top + 10, style="font-weight: bold")
        longest = max(value or 0 for value in values) or 1
        for row, (label, value) in enumerate(zip(labels, values, strict=True)):
            y, length = top + _BAR_HEIGHT * (row + 1), round(_BAR_WIDTH * max(0, value or 0) / longest, 1)
            colour, bar_left = _COLOURS[row % len(_COLOURS)], left + label_width
            _add(svg, "text", label, x=left, y=y + 11)
            _add(svg, "rect", x=bar_left, y=y, width=length, height=_BAR_HEIGHT - 4, fill=colour)
            _add(svg, "text", describe_value(value) or "not run", x=bar_left + length + 5, y=y + 11)
    return tostring(svg, encoding="unicode") + "\n"


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    SubElement(parent, tag, {name: str(value) for name, value in attributes.items()}).text = text


def _printable(text: str) -> str:
    """XML cannot carry control characters, even escaped."""
    return "".join(character if character.isprintable() else " " for character in text)
