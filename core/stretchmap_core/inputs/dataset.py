"""An opened dataset, and the choice of points and labels in it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stretchmap_core.inputs.images.files import ImageRows
from stretchmap_core.inputs.rows import Array, Rows
from stretchmap_core.inputs.sound import SoundRows
from stretchmap_core.inputs.table import TEXT, Table, is_id_name
from stretchmap_core.inputs.wording import NEEDS_TOKENIZER, dimensions, invalid, listing, mismatch, quoted
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.inspection import ArrayInfo, ColumnInfo, DatasetInfo


@dataclass(frozen=True)
class Unusable:
    """Stands for an array that cannot be used. That is no obstacle to the other arrays of its file."""

    reason: str
    """Completes the sentence "The array ..."."""


def unusable_shape(shape: tuple[int, ...]) -> Unusable | None:
    if not shape:
        return Unusable("is a single value, not rows")
    if min(shape) <= 0:
        return Unusable(f"is empty: its shape is {dimensions(shape)}")
    return None


class Dataset:
    """Named arrays, a table, or both (a table in which some columns hold a list in each row)."""

    def __init__(
        self,
        format: str,
        arrays: Mapping[str, Rows | Unusable],
        table: Table | None = None,
        notices: Iterable[Notice] = (),
        ids: Array | None = None,
    ) -> None:
        """`ids` name the rows, where the format does so apart from its columns."""
        self.format, self._table, self._ids = format, table, ids
        self.sheet_name: str | None = None
        """In a workbook, what `array` calls the table."""
        self.hints: list[Notice] = []
        """For a user who inspects the dataset. Analyses do not repeat them."""
        self._arrays = {name: rows for name, rows in arrays.items() if not isinstance(rows, Unusable)}
        self._unusable = {
            name: f"The array {quoted(name)} {rows.reason}."
            for name, rows in arrays.items()
            if isinstance(rows, Unusable)
        }
        # The array that `points` chose: labels are checked against its length, or are a column of it.
        self._chosen: str | None = None
        self.groups: str | int | None = None
        """The array or column that divides the points into groups. `points` does not take it for a feature."""
        self.reread: Callable[[list[str | int] | None], Dataset] | None = None
        """Reads a file of words again, for a model that takes text and for the `columns` that are asked for."""
        self.notices = list(notices)
        """All that was skipped or assumed so far."""
        reasons = list(self._unusable.values())[:8]
        if not self._arrays and not table:
            raise invalid(" ".join(reasons) or "The dataset holds no numbers.")
        if reasons:
            self.notices.append(Notice("skipped_arrays", " ".join(["Some arrays are skipped.", *reasons])))

    @property
    def names(self) -> list[str]:
        """What `array` accepts: the names of the arrays, then of the columns."""
        return [*self._arrays, *(column.name for column in (self._table.columns if self._table else ()))]

    def sheet(self, name: str | None) -> "Dataset":
        """The sheet that `array` names, or else the likely one. Only a workbook has any other than itself."""
        return self

    def info(self) -> DatasetInfo:
        """Describe the dataset's arrays and columns for a user who inspects it."""
        columns = self._table.columns if self._table else []
        faults = [Notice("bad_cell", column.fault) for column in columns if column.fault]
        return DatasetInfo(
            format=self.format,
            count=self._most_rows(),
            arrays=[
                ArrayInfo(
                    name=name,
                    shape=[
                        rows.count,
                        *(rows.declared_shape if isinstance(rows, ImageRows | SoundRows) else rows.shape),
                    ],
                    dtype=TEXT if _is_text(rows) else rows.dtype.name,
                )
                for name, rows in self._arrays.items()
            ],
            columns=[
                ColumnInfo(name=column.name, dtype=TEXT if column.fault else column.dtype, is_index=column.index)
                for column in columns
            ],
            first_rows=self._table.first_rows() if self._table else [],
            warnings=self.notices + self.hints + faults[:8],
        )

    def points(
        self,
        array: str | None,
        columns: list[str | int] | None,
        labels: str | int | None,
        *,
        prefer: str | None = None,
        exclude: Collection[str] = (),
    ) -> Rows:
        """The rows to analyse, without the labels.

        `prefer` is the name of the model's input, and `exclude` names what feeds its other inputs.
        """
        array = None if array == self.sheet_name else array
        label_column = labels if labels not in self._arrays else None
        candidates = [name for name in self._numeric() if name not in (labels, self.groups, *exclude)]
        if self._table and array is None and (columns is not None or not candidates):
            return self._features(self._table, columns, label_column, exclude)
        if self._table and array is not None and array not in self._arrays and array in self.names:
            return self._features(self._table, [array], label_column, exclude)
        name = array if array is not None else prefer if prefer in candidates else self._choose(candidates)
        assert name is not None
        if name == labels:
            raise invalid(f"The array {quoted(name)} cannot be both the points and the `labels`.")
        rows = self.array(name)
        self._chosen = name
        if self._table:
            if label_column is not None:
                self._table.position(label_column)
            label_column = None
        group_column = None if self._table or self.groups in self._arrays else self.groups
        if columns is None and label_column is None and group_column is None:
            return rows
        return self._features(self._as_table(name, label_column, group_column), columns, label_column, ())

    def array(self, name: str) -> Rows:
        """An array or a column of numbers, in its own dtype."""
        if name in self._arrays:
            if _is_text(self._arrays[name]):
                raise invalid(f"The array {quoted(name)} holds text, not numbers. {NEEDS_TOKENIZER}")
            return self._arrays[name]
        if self._table and (position := self._table.find(name)) is not None:
            self.note(self._table.blank_notices([position]))
            return self._table.column(position)
        raise invalid(self._unknown(name))

    def labels(self, labels: str | int, option: str = "labels") -> Array:
        """Return one number or text for each point, from the array or column with this name or position.

        `option` is the field of the request that names it.
        """
        if isinstance(labels, int) or labels not in self._arrays:
            if self._table:
                return self._table.labels(self._table.position(labels))
            if isinstance(labels, str) and not labels.isdecimal():
                raise invalid(self._unknown(labels))
            table = self._as_table(self._chosen or self._choose(self._numeric()), labels)
            return table.labels(table.position(labels))
        rows = self._arrays[labels]
        others = [self._chosen] if self._chosen else [name for name in self._numeric() if name != labels]
        counts = [self._arrays[name].count for name in others]
        if counts and rows.count not in counts:
            raise mismatch(
                f"The {option} {quoted(labels)} have {rows.count:,} rows, but {quoted(others[0])} has {counts[0]:,}."
            )
        if np.prod(rows.shape) != 1:
            raise mismatch(
                f"The {option} {quoted(labels)} have the shape {dimensions(rows.shape)} in each row, and must be one "
                f"value. Save one-hot {option} as class numbers, with argmax."
            )
        values = rows.read(0, rows.count).reshape(-1)
        return np.strings.decode(values, "utf-8", "backslashreplace") if values.dtype.kind == "S" else values

    def ids(self) -> Array | None:
        """What the dataset calls each of the points: its file's name, or its cell in an index or a column of ids."""
        count = self._arrays[self._chosen].count if self._chosen else self._most_rows()
        if self._ids is not None and len(self._ids) == count:
            return self._ids
        single = (name for name, rows in self._arrays.items() if (rows.count, rows.shape) == (count, ()))
        found = chain(map(self.labels, filter(is_id_name, single)), self._table.id_columns() if self._table else ())
        return next((ids for ids in found if len(np.unique(ids)) == count), None)

    def name_of(self, key: str | int) -> str:
        """The name of the array or column that a request means."""
        position = self._table.find(key) if self._table and key not in self._arrays else None
        return str(key) if self._table is None or position is None else self._table.columns[position].name

    def texts(self, key: str | int) -> list[str] | None:
        """An array or a column with one text in each row, or None if it holds anything else."""
        if isinstance(key, str) and key in self._arrays:
            rows = self._arrays[key]
            return self.labels(key).tolist() if _is_text(rows) and np.prod(rows.shape) == 1 else None
        if self._table is None:
            return None
        column = self._table.columns[position := self._table.position(key)]
        return self._table.cells(position).tolist() if column.dtype == TEXT or column.fault else None

    def read_as_text(self, columns: list[str | int] | None) -> None:
        """Become what a model with a tokenizer reads. Sentences with numbers in them can pass for a table."""
        if self.reread:
            other = self.reread(columns)
            self._table, self.notices = other._table, other.notices

    def add_arrays(self, arrays: Mapping[str, Rows]) -> None:
        self._arrays |= arrays

    def _most_rows(self) -> int:
        return max(rows.count for rows in (*self._arrays.values(), *([self._table.values] if self._table else [])))

    def _numeric(self) -> list[str]:
        return [name for name, rows in self._arrays.items() if not _is_text(rows)]

    def _choose(self, candidates: list[str]) -> str:
        if not candidates:
            remedy = "Give `points.array`." if self._numeric() == list(self._arrays) else NEEDS_TOKENIZER
            raise invalid(f"No array of numbers is left for the points among {listing(self.names)}. {remedy}")
        # Beside an array of vectors, those with one value per row are labels or weights.
        wide = [name for name in candidates if np.prod(self._arrays[name].shape) > 1] or candidates
        if len(wide) > 1:
            shapes = (
                f"{quoted(name)} {dimensions([self._arrays[name].count, *self._arrays[name].shape])}"
                for name in wide[:16]
            )
            raise invalid(f"Several arrays could be the points: {', '.join(shapes)}. Choose one with `points.array`.")
        if len(candidates) > 1 or self._table or self._unusable:
            message = f"The points are the array {quoted(wide[0])}. Give `points.array` to confirm or change that."
            self.note([Notice("assumed_array", message)])
        return wide[0]

    def _as_table(self, name: str, *columns: str | int | None) -> Table:
        for key in columns:
            if isinstance(key, str) and not key.isdecimal():
                raise invalid(self._unknown(key))
        rows = self._arrays[name]
        if len(rows.shape) != 1:
            raise mismatch(
                f"Columns can be picked only from flat rows, and those of {quoted(name)} have the shape "
                f"{dimensions(rows.shape)}."
            )
        return Table.of_matrix(rows)

    def _features(
        self, table: Table, columns: list[str | int] | None, labels: str | int | None, exclude: Collection[str]
    ) -> Rows:
        # Beside a table, the groups are one of its columns, not one of an array's.
        if self.groups is not None and self.groups not in self._arrays and table is (self._table or table):
            exclude = [*exclude, table.columns[table.position(self.groups)].name]
        rows, notices = table.features(columns, labels, exclude)
        self.note(notices)
        return rows

    def _unknown(self, name: str) -> str:
        return self._unusable.get(name, f"The dataset has no array or column {name!r}. It has {listing(self.names)}.")

    def note(self, notices: list[Notice]) -> None:
        """Add these warnings, but none twice."""
        self.notices += [notice for notice in notices if notice not in self.notices]


def _is_text(rows: Rows) -> bool:
    return rows.dtype.kind in "US"
