"""Lays out the plots that show two results together. They are SVG, since the service has no plotting library."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stretchmap_core.report.quantities import Quantity, Section, tables
from stretchmap_core.report.rounding import digits_apart, rounded
from stretchmap_core.spec.results import BaseResult

# The plotting area, inside a picture of 400 by 240.
LEFT, RIGHT, TOP, BOTTOM = 62, 385, 12, 200
_MOST_LABELS, _MOST_POINTS, _LONGEST_LABEL = 6, 200, 14
_PERCENTILES = {"least": "min", "5%": "p05", "median": "p50", "95%": "p95", "most": "max"}


@dataclass(frozen=True)
class Overlay:
    title: str
    across: str
    """What runs from left to right."""
    lines: list[list[tuple[float, float]]]
    """The places of the baseline's dots, and then of the other's."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def overlays(paths: Sequence[str], results: Sequence[BaseResult]) -> Iterator[Overlay]:
    """One for each of a kind's `overlays` that either result has values for."""
    known: dict[str, tuple[Quantity, Any]] = {}
    for table in tables(results):
        prefix = "" if isinstance(table, Section) else f"{table.path}.*."
        known |= {prefix + each.path: (each, table) for each in table.quantities}
    for wanted in paths:
        if found := [known[path] for path in wanted.split("|") if path in known]:
            yield from _laid_out(*_curves(found))


def _curves(found: Sequence[tuple[Quantity, Any]]) -> tuple[str, str, list[str], list[list[Any]]]:
    """The title, what runs across, the label of each place, and each result's values there."""
    (quantity, table), *_ = found
    if not isinstance(table, Section):
        values = [[cell.typical for cell in quantity.cells[side::2]] for side in (0, 1)]
        return quantity.label, table.title, [str(each) for each in table.shown], values
    if any(cell.spread for cell in quantity.cells):
        values = [[getattr(cell.spread, name, None) for name in _PERCENTILES.values()] for cell in quantity.cells]
        return quantity.label, "the points, in order of this value", list(_PERCENTILES), values
    if any(isinstance(cell.value, list) for cell in quantity.cells):
        values = [(cell.value or [])[:_MOST_POINTS] for cell in quantity.cells]
        return quantity.label, "entry", [str(at + 1) for at in range(max(map(len, values)))], values
    values = [[each.cells[side].typical for each, _ in found] for side in (0, 1)]
    return "the main numbers", "", [each.path.split(".")[0].replace("_", " ") for each, _ in found], values


def _laid_out(title: str, across: str, labels: list[str], values: list[list[Any]]) -> Iterator[Overlay]:
    if not (numbers := [each for line in values for each in line if each is not None]):
        return
    low, high = min(numbers), max(numbers)
    is_log = 0 < 30 * low < high
    scale, back = (math.log, math.exp) if is_log else (float, float)
    # A difference of rounding should not fill the picture.
    margin = max(0.05 * (scale(high) - scale(low)), 0.01 * abs(scale(high))) or 1
    low, high = scale(low) - margin, scale(high) + margin

    def x(at: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (at + 0.5) / len(labels), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (scale(value) - low) / (high - low), 1)

    ticks = _round_numbers(back(low), back(high), is_log)
    digits = digits_apart(ticks)
    room = _LONGEST_LABEL * 4 // min(len(labels), _MOST_LABELS)
    shown = [each if len(each) <= room else f"…{each[1 - room :]}" for each in labels]
    yield Overlay(
        title + ", on a logarithmic scale" * is_log,
        across,
        [[(x(at), y(each)) for at, each in enumerate(line) if each is not None] for line in values],
        [(x(at), shown[at]) for at in range(0, len(labels), -(-len(labels) // _MOST_LABELS))],
        [(y(each), rounded(each, digits)) for each in ticks],
    )


def _round_numbers(low: float, high: float, is_log: bool) -> list[float]:
    """A few between the two, evenly spaced on the scale."""
    if is_log:
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        return [10.0**each for each in powers[:: -(-len(powers) // _MOST_LABELS)]]
    unit = 10.0 ** math.floor(math.log10((high - low) / _MOST_LABELS))
    step = next(unit * each for each in (1, 2, 5, 10) if (high - low) / (unit * each) <= _MOST_LABELS)
    return [step * each for each in range(math.ceil(low / step), math.floor(high / step) + 1)]
