"""Arranges results into tables by their schemas, so that a new kind or field needs no template.

Everything takes a sequence of results and lines them up: one for a report, two for a comparison.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from stretchmap_core.report.rounding import digits_apart
from stretchmap_core.spec.groups import Group, group_name
from stretchmap_core.spec.markers import ByDifference, Label, ListsPoints, Marker, Meaning, PairsBy, marked
from stretchmap_core.spec.results import BaseResult, Means, Summary

MOST_ITEMS = 32
_MOST_COORDINATES = 3
_BOOKKEEPING = frozenset({"map", "samples"})
# These have their own places on the page.
_SHOWN_APART = frozenset({"findings", "warnings", "checks", "token_directions"})


@dataclass(frozen=True)
class Cell:
    value: Any = None
    stderr: float | None = None
    spread: Summary | None = None
    median: float | None = None
    """Only when a few points dominate the value. It is then shown first, and the standard error is not."""

    @property
    def typical(self) -> Any:
        return self.value if self.median is None else self.median


@dataclass(frozen=True)
class Quantity:
    path: str
    """Its dotted path, as a policy names it."""
    label: str
    meaning: str
    cells: list[Cell]
    by_difference: bool = False

    @property
    def digits(self) -> int:
        """Enough for no two of the numbers in its row to look the same, unless they are."""
        numbers = [value for cell in self.cells for value in (cell.value, cell.median)]
        if len(self.cells) == 1 and (spread := self.cells[0].spread):
            numbers += [spread.min, spread.p05, spread.p50, spread.p95, spread.max]
        return digits_apart(numbers)


@dataclass(frozen=True)
class Section:
    """Single values. Each quantity has one cell per result."""

    title: str
    meaning: str
    quantities: list[Quantity]


@dataclass(frozen=True)
class Series:
    """A list of layers, gains or paths. Each quantity has one cell per result for each shown item in turn."""

    path: str
    title: str
    meaning: str
    count: int
    shown: Sequence[int | str]
    """The items' positions, or the names or values that they are paired by."""
    quantities: list[Quantity]
    lists_points: bool = False


def tables(results: Sequence[BaseResult]) -> list[Section | Series]:
    loose: list[Quantity] = []
    found: list[Section | Series] = []
    for name, meaning in _fields(results).items():
        if name in _SHOWN_APART:
            continue
        parts = list(_field(results, name, meaning, "", ""))
        quantities = [part for part in parts if isinstance(part, Quantity)]
        if [quantity.path for quantity in quantities] == [name]:
            loose += quantities
        elif quantities:
            title = label_of(results, name)
            inner = [replace(each, label=each.label.removeprefix(f"{title}: ")) for each in quantities]
            found.append(Section(title, meaning, inner))
        found += [part for part in parts if isinstance(part, Series)]
    if loose:
        found.insert(0, Section("overall", "", loose))
    return sorted(found, key=lambda table: table.title in _BOOKKEEPING)


def label_of(models: Sequence[BaseModel | None], name: str) -> str:
    """What a report calls this field of the models."""
    label = _marker(models, name, Label)
    return label.text if label else name.replace("_", " ")


def _marker(models: Sequence[BaseModel | None], name: str, wanted: type[Marker]) -> Marker | None:
    # mypy does not know that a type variable's class can be a cache's key.
    found = (marked(type(each), wanted).get(name) for each in models if each is not None)  # type: ignore[arg-type]
    return next(filter(None, found), None)


def _fields(models: Sequence[BaseModel | None]) -> dict[str, str]:
    kinds = dict.fromkeys(type(model) for model in models if model is not None)
    fields = {name: field.description or "" for kind in kinds for name, field in kind.model_fields.items()}
    # A standard error, or the median that stands in for a mean, is shown beside its value.
    fields.pop("heavy_tails", None)
    return {name: text for name, text in fields.items() if not (name.endswith("_stderr") and name[:-7] in fields)}


def _field(
    models: Sequence[BaseModel | None], name: str, meaning: str, above: str, group: str
) -> Iterator[Quantity | Series]:
    values = [getattr(model, name, None) for model in models]
    present = [value for value in values if value is not None]
    path, label = above + name, group + label_of(models, name)
    by_difference = _marker(models, name, ByDifference) is not None
    if plain := _marker(models, name, Meaning):
        meaning = f"{plain.text[0].upper()}{plain.text[1:]}. {meaning}"
    if not present:
        # A required null is a statement about the map. An optional one was not asked for.
        fields = [type(model).model_fields.get(name) for model in models if model is not None]
        if any(field and field.is_required() for field in fields):
            yield Quantity(path, label, meaning, [Cell() for _ in models])
    elif all(isinstance(value, Summary) for value in present):
        cells = [_summary_cell(value) if value else Cell() for value in values]
        yield Quantity(f"{path}.mean", label, meaning, cells, by_difference)
    elif all(isinstance(value, BaseModel) for value in present):
        for inner, text in _fields(values).items():
            yield from _field(values, inner, text, f"{path}.", f"{label}: ")
    elif any(isinstance(value, list) and value and isinstance(value[0], BaseModel) for value in present):
        series = _series([value or [] for value in values], path, label, meaning)
        yield replace(series, lists_points=_marker(models, name, ListsPoints) is not None)
    else:
        yield Quantity(path, label, meaning, [_cell(model, name) for model in models], by_difference)


def _summary_cell(summary: Summary) -> Cell:
    if summary.heavy_tail:
        return Cell(summary.mean, None, summary, summary.p50)
    return Cell(summary.mean, summary.stderr, summary)


def _cell(model: BaseModel | None, name: str) -> Cell:
    value, error = getattr(model, name, None), getattr(model, f"{name}_stderr", None)
    if isinstance(model, Means) and name in model.heavy_tails:
        return Cell(value, median=model.heavy_tails[name])
    return Cell(value, error if isinstance(error, float) else None)


def _series(lists: Sequence[Sequence[BaseModel]], path: str, title: str, meaning: str) -> Series:
    keyed = [_keyed(each, is_compared=len(lists) > 1) for each in lists]
    shown = list(dict.fromkeys(key for each in keyed for key in each))
    first = next(each[0] for each in lists if each)
    key = "value" if isinstance(first, Group) else _pairing_field(first) if len(lists) > 1 else None
    if key and isinstance(getattr(first, key), float) and not isinstance(first, Group):
        shown.sort(key=float)
    count = len(shown)
    if not isinstance(first, Group):
        # Evenly spaced, since the last layer matters as much as the first.
        shown = [
            shown[at] for at in sorted({round(step * (count - 1) / (MOST_ITEMS - 1)) for step in range(MOST_ITEMS)})
        ]
    items = [each.get(own) for own in shown for each in keyed]
    fields = {name: text for name, text in _fields(items).items() if name != key}
    parts = [part for name, text in fields.items() for part in _field(items, name, text, "", "")]
    quantities = [
        part for part in parts if isinstance(part, Quantity) and any(_fits_a_cell(cell.value) for cell in part.cells)
    ]
    # An item's own fields, such as its tensor or its gain, say which item it is.
    quantities.sort(key=lambda quantity: ": " in quantity.label)
    return Series(path, title, meaning, count, shown, quantities)


def _pairing_field(item: BaseModel) -> str | None:
    return next(iter(marked(type(item), PairsBy)), None)


def _keyed(items: Sequence[BaseModel], is_compared: bool) -> dict[int | str, BaseModel]:
    """The items by position or, since one side of a comparison may lack some, by what each stands for."""
    keyed: dict[int | str, BaseModel] = {}
    for at, item in enumerate(items):
        if isinstance(item, Group):
            keyed[group_name(item.value)] = item
        elif is_compared and (field := _pairing_field(item)):
            value = getattr(item, field)
            name = f"unnamed {at}" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
            # A tied layer has one name for all its uses.
            keyed[name if name not in keyed or isinstance(value, float) else f"{name} (use {at})"] = item
        else:
            keyed[at] = item
    return keyed


def _fits_a_cell(value: Any) -> bool:
    """A place, such as a path's end, does. A whole path does not."""
    return value is not None and not (
        isinstance(value, list) and (not 0 < len(value) <= _MOST_COORDINATES or isinstance(value[0], list))
    )
