"""How the numbers of two results differ, and which of those differences count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stretchmap_core.report.quantities import Cell, Quantity, Section, tables
from stretchmap_core.report.rounding import rounded
from stretchmap_core.spec.results import BaseResult

_MOST_CHANGES = 4


@dataclass(frozen=True)
class Change:
    difference: float
    relative: float | None
    """Null where a percentage would mislead: for a number that is zero or negative, or is marked `ByDifference`."""
    errors: float | None
    """The difference in combined standard errors. Null when a side has none."""

    @property
    def within_error(self) -> bool | None:
        return None if self.errors is None else self.errors <= 2

    def __str__(self) -> str:
        size = rounded(self.difference, 3) if self.relative is None else f"{rounded(100 * self.relative, 3)}%"
        return "+" * (self.difference > 0) + size


def change(old: Cell, new: Cell, by_difference: bool = False) -> Change | None:
    """None unless both are numbers."""
    if not all(type(cell.value) in (int, float) for cell in (old, new)):
        return None
    difference, errors = new.value - old.value, None
    if old.stderr is not None and new.stderr is not None:
        spread = math.hypot(old.stderr, new.stderr)
        errors = abs(difference) / spread if spread else math.inf if difference else 0.0
    is_share_of_old = not by_difference and old.value > 0 and new.value >= 0
    return Change(difference, difference / old.value if is_share_of_old else None, errors)


@dataclass(frozen=True)
class Changes:
    """What a comparison opens with."""

    sentences: list[str]
    clearest: Section
    """The few numbers that moved by the most standard errors, of those that moved by more than sampling error."""

    @classmethod
    def between(cls, old: BaseResult, new: BaseResult) -> "Changes":
        found = [
            (each, moved)
            for each in _pairs(old, new)
            if (moved := change(each.cells[0], each.cells[1], each.by_difference))
        ]
        judged = [(each, moved) for each, moved in found if moved.errors is not None]
        real = sorted((pair for pair in judged if not pair[1].within_error), key=lambda pair: -(pair[1].errors or 0))
        if not any(moved.difference for _, moved in found):
            sentences = ["No number differs."]
        elif not judged:
            sentences = ["These numbers have no standard errors, so nothing tells a real change from chance."]
        else:
            sentences = [
                f"Of the {len(judged):,} numbers that have a standard error, {len(real) or 'none'} moved by more than "
                "sampling error, which is twice the two errors combined. Only such a change counts, whatever its size."
            ]
        largest = max(judged, key=lambda pair: abs(pair[1].relative or 0), default=None)
        if largest and largest[1].relative and largest[1].within_error:
            sentences.append(
                f"The largest change in percent, {largest[1]} for “{largest[0].label}”, does not count: other points "
                "of the same kind would move that number as much."
            )
        return cls(sentences, Section("clearest changes", "", [each for each, _ in real[:_MOST_CHANGES]]))


def _pairs(old: BaseResult, new: BaseResult) -> Iterator[Quantity]:
    """Each number with its two cells, those in lists too."""
    for table in tables([old, new]):
        if isinstance(table, Section):
            yield from table.quantities
            continue
        for each in table.quantities:
            for at, key in enumerate(table.shown):
                label, path = f"{table.title} {key}: {each.label}", f"{table.path}.*.{each.path}"
                yield replace(each, label=label, path=path, cells=each.cells[2 * at : 2 * at + 2])
