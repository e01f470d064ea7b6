"""A table's columns, and the choice of features among them."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretchmap_core.inputs.rows import Array, DerivedRows, Rows
from stretchmap_core.inputs.wording import NEEDS_TOKENIZER, invalid, listing, quoted
from stretchmap_core.spec.errors import Notice

TEXT = "string"
_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_LETTERS = 5, 100, 60

_ID_NAME = re.compile(r"(.*[ _.-])?(ids?|uuid|barcode)|names?|files?([ _]?names?)?|paths?", re.IGNORECASE)
_INDEX_NAME = re.compile(r"#|id|idx|index|row|row[ _]?(id|no|num|number|names?)|level_0", re.IGNORECASE)
# What pandas calls an index that has no name, after a round trip through CSV and in Parquet.
_UNNAMED_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")


@dataclass
class Column:
    """What is known of one column after the whole file has been read."""

    name: str
    dtype: str
    """A NumPy name, or TEXT."""
    index: bool = False
    """Whether it only names the rows."""
    fault: str | None = None
    """The first cell that is no number, in a column that has numbers."""
    blanks: int = 0
    """How many cells are blank or NA."""
    first_blank: str = ""
    """Where the first of those is."""


def is_id_name(name: str) -> bool:
    """Whether a column or array of this name is likely to say which row is which."""
    return bool(_ID_NAME.fullmatch(name))


def is_index_name(name: str, dtype: str, position: int) -> bool:
    """Whether a column's name says that it only numbers the rows."""
    return bool(_UNNAMED_INDEX.fullmatch(name) or (position == 0 and "int" in dtype and _INDEX_NAME.fullmatch(name)))


def has_label(labels: Array) -> NDArray[np.bool_]:
    """Mark the points whose label is not missing. A missing one is NaN or empty text."""
    known: NDArray[np.bool_] = np.isfinite(labels) if labels.dtype.kind in "biuf" else labels != ""
    return known


class FeatureRows(DerivedRows):
    """Chosen columns, which remember the choice so that a wrong width can be explained."""

    def __init__(
        self, values: Rows, positions: list[int], dtype: np.dtype[np.generic], explanation: str, headings: list[str]
    ) -> None:
        super().__init__(values, lambda batch: batch[:, positions], (len(positions),), dtype)
        self.explanation, self.headings = explanation, headings


@dataclass
class Table:
    """Named columns of numbers or text, from which the features and the labels are chosen."""

    columns: list[Column]
    values: Rows
    """One value per column: NaN where the cell is no number."""
    cells: Callable[[int], Array]
    """The column at a position as the file has it, for labels."""
    first_cells: Callable[[int, int], Array] | None = None
    """So many of the first cells at a position, if `cells` would read the whole file for them."""

    @classmethod
    def of_matrix(cls, rows: Rows) -> "Table":
        """A two-dimensional array as a table whose columns are named by position."""
        columns = [Column(str(position), rows.dtype.name) for position in range(rows.shape[0])]
        table: Table = cls(columns, rows, lambda position: table.column(position).read(0, rows.count))
        return table

    def find(self, key: str | int) -> int | None:
        """Return the position of a column, or None. Failing an exact match, case and spacing in a name are ignored."""
        if isinstance(key, str):
            found = self._by_name.get(key) or self._by_loose_name.get(_loosely(key), [])
            if len(found) > 1:
                shown = f"{found[:16]}{' and more' if found[16:] else ''}"
                raise invalid(f"The columns at positions {shown} are all named {quoted(key)}. Give a position.")
            return found[0] if found else None
        return key % len(self.columns) if -len(self.columns) <= key < len(self.columns) else None

    def position(self, key: str | int) -> int:
        """Return the position of a column, or raise an error that lists the columns."""
        position = self.find(key)
        if position is None:
            raise invalid(
                f"The dataset has no column {key!r}. Its columns, at positions 0 to {len(self.columns) - 1}, "
                f"are {listing(column.name for column in self.columns)}."
            )
        if isinstance(key, int) and self.columns[position].index:
            raise invalid(
                f"Position {key} is the index column {quoted(self.columns[position].name)}: positions count every "
                "column of the file. Choose another position, or give this column by name if you mean it."
            )
        return position

    def column(self, position: int) -> Rows:
        self._require_numbers(position)
        return DerivedRows(self.values, lambda batch: batch[:, position], (), self._dtype([position]))

    def labels(self, position: int) -> Array:
        column = self.columns[position]
        if column.dtype == TEXT or column.fault:
            # An accent typed in two ways must not split a class in two.
            return np.array([unicodedata.normalize("NFC", cell) for cell in self.cells(position).tolist()])
        return self.column(position).read(0, self.values.count)

    def first_rows(self) -> list[list[str]]:
        """A few rows as text, to show a user what was read."""
        count, shown = min(self.values.count, _SHOWN_ROWS), []
        numbers = self.values.read(0, count)
        for at, column in enumerate(self.columns[:_SHOWN_COLUMNS]):
            if column.dtype == TEXT or column.fault:
                texts = map(str, self.first_cells(at, count) if self.first_cells else self.cells(at)[:count])
                shown.append([text if len(text) <= _SHOWN_LETTERS else f"{text[:_SHOWN_LETTERS]}…" for text in texts])
            else:
                shown.append(["" if np.isnan(each) else f"{each:.7g}" for each in numbers[:, at].astype(np.float64)])
        return [list(row) for row in zip(*shown, strict=True)]

    def id_columns(self) -> Iterator[Array]:
        """The columns that may say which row is which, the likeliest first. As text, 007 keeps its zeros."""
        named = [at for at, column in enumerate(self.columns) if is_id_name(column.name)]
        indexes = [at for at, column in enumerate(self.columns) if column.index and at not in named]
        return (self.cells(at).astype(str) for at in named[:4] + indexes[:1])

    def features(
        self, keys: list[str | int] | None, labels: str | int | None, exclude: Collection[str]
    ) -> tuple[FeatureRows, list[Notice]]:
        """Return the columns `keys` as rows, with warnings on what was assumed.

        Without `keys`, they are all columns of numbers but for an index, the `labels` and those named in `exclude`.
        """
        label = None if labels is None else self.position(labels)
        notices = []
        if keys is None:
            offered = [at for at, column in enumerate(self.columns) if at != label and column.name not in exclude]
            reasons = {at: reason for at in offered if (reason := self._why_no_feature(at))}
            positions = [at for at in offered if at not in reasons]
            if reasons:
                notices.append(Notice("columns_left_out", self._left_out(reasons)))
        else:
            positions = [at for at in map(self.position, keys) if at != label]
            if label is not None and len(positions) < len(keys):
                name = quoted(self.columns[label].name)
                notices.append(Notice("columns_left_out", f"{name} is in `columns`, but is left out as the `labels`."))
            if self.columns[0].index and any(isinstance(key, int) for key in keys):
                chosen = listing(self.columns[at].name for at in positions)
                notices.append(Notice("assumed_columns", f"Positions count the index column, so they chose {chosen}."))
        if not positions:
            if any(column.dtype == TEXT for at, column in enumerate(self.columns) if at != label):
                raise invalid(
                    f"The dataset holds text, and no column of numbers is left as features. {NEEDS_TOKENIZER}"
                )
            raise invalid(" ".join(["No column of numbers is left to use as features.", *(n.message for n in notices)]))
        for position in positions:
            self._require_numbers(position)
        used = f"The features are the columns {listing(self.columns[at].name for at in positions)}"
        explanation = [f"{used}.", *(notice.message for notice in notices)]
        # A model does not know its features' names, so nothing else can show that they come in another order.
        if keys is None and len(positions) > 1 and not all(self.columns[at].name.isdecimal() for at in positions):
            message = f"{used}, in the file's order. Give `points.columns` to confirm or change that."
            notices.append(Notice("assumed_columns", message))
        if self._counts_rows(positions[0]):
            explanation.append(f"{quoted(self.columns[positions[0]].name)} counts the rows, like an index.")
        names = [self.columns[at].name for at in positions]
        rows = FeatureRows(self.values, positions, self._dtype(positions), " ".join(explanation), names)
        return rows, notices + self.blank_notices(positions)

    def blank_notices(self, positions: Collection[int]) -> list[Notice]:
        """Warn if the columns at these positions have blank cells, which are read as NaN."""
        with_blanks = [self.columns[at] for at in positions if self.columns[at].blanks]
        if not with_blanks:
            return []
        count = sum(column.blanks for column in with_blanks)
        message = (
            f"Blank or NA cells: {count:,}, as in {with_blanks[0].first_blank}. They are read "
            "as NaN, so their rows are left out unless the model fills in missing values."
        )
        return [Notice("missing_values", message)]

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return self._positions(str)

    @cached_property
    def _by_loose_name(self) -> dict[str, list[int]]:
        return self._positions(_loosely)

    def _positions(self, spelling: Callable[[str], str]) -> dict[str, list[int]]:
        """Where each name stands. A request may name every one of a hundred thousand columns."""
        positions: dict[str, list[int]] = {}
        for position, column in enumerate(self.columns):
            positions.setdefault(spelling(column.name), []).append(position)
        return positions

    def _why_no_feature(self, position: int) -> str | None:
        column = self.columns[position]
        if column.index:
            return "an index"
        if column.blanks == self.values.count:
            return "empty"
        return "not numbers" if column.dtype == TEXT else None

    def _left_out(self, reasons: dict[int, str]) -> str:
        groups = [
            f"{listing(self.columns[at].name for at in reasons if reasons[at] == reason)} ({reason})"
            for reason in dict.fromkeys(reasons.values())
        ]
        return f"Left out of the features: {'; '.join(groups)}. Give `points.columns` to choose them yourself."

    def _require_numbers(self, position: int) -> None:
        column = self.columns[position]
        if column.fault:
            raise invalid(
                f"{column.fault} Correct the cell, or leave the column out with `points.columns` or `labels`."
            )
        if column.blanks == self.values.count:
            raise invalid(f"The column {quoted(column.name)} has no values.")
        if column.dtype == TEXT:
            example = next((str(cell) for cell in self.cells(position) if cell), "")
            raise invalid(
                f"The column {quoted(column.name)} holds no numbers, but values such as {quoted(example)}. "
                f"{NEEDS_TOKENIZER}"
            )

    def _dtype(self, positions: list[int]) -> np.dtype[np.generic]:
        chosen = [self.columns[at] for at in positions]
        return np.result_type(*{"float64" if column.blanks else column.dtype for column in chosen})

    def _counts_rows(self, position: int) -> bool:
        head = self.column(position).read(0, 32).astype(np.float64)
        return len(head) > 2 and np.array_equal(head[1:], head[:-1] + 1)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
