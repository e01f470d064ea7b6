"""Builds a table from batches of text cells, keeping its numbers on disk and the place of each bad cell."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stretchmap_core.inputs.rows import Array
from stretchmap_core.inputs.scratch import Scratch, Spill
from stretchmap_core.inputs.table import TEXT, Column, is_index_name
from stretchmap_core.inputs.tables.kept import Parsed
from stretchmap_core.inputs.tables.numerals import CellType, Marks, doubtful_pattern, plain_pattern, read_cell
from stretchmap_core.inputs.wording import quoted
from stretchmap_core.spec.errors import Notice

_COMPLAINTS = {
    CellType.TEXT: "is not a number.",
    CellType.ERROR: "is a spreadsheet's error value, not a number.",
    CellType.OTHER_MARK: "has another decimal mark than the rest of the file.",
    CellType.AMBIGUOUS: (
        "is ambiguous: its mark may be decimal or may group thousands, and no other number in the file tells. "
        "Save the file with commas between cells, decimal points and no thousands separators."
    ),
}


class TableBuilder:
    """Parses batches of text cells into a `Table`. `named` says whether the file itself gave the columns' `names`.

    `marks` finds the decimal mark. It may have to read the whole file, so it is called only once, and only if some cell
    has a point or a comma.
    """

    def __init__(self, names: list[str], named: bool, marks: Callable[[], Marks], scratch: Scratch) -> None:
        self._columns = [Column(name, "float64") for name in names]
        self._named, self._find_marks = named, marks
        self._spill = Spill(scratch, (len(names),))
        self._counts = np.zeros((len(CellType), len(names)), np.int64)
        self._castable = True
        self._grouped: Notice | None = None

    @cached_property
    def _marks(self) -> Marks:
        return self._find_marks()

    def add(self, cells: pa.Array, rows: Array) -> None:
        """Take trimmed cells, row after row. `rows` holds the number by which the user finds each row."""
        width = len(self._columns)
        kinds, values = self._read(cells)
        # Beyond this, float64 no longer tells whole numbers apart.
        kinds[(kinds == CellType.INTEGER) & ~((np.abs(values) <= 2**53) & (values == np.rint(values)))] = CellType.REAL
        kinds = kinds.reshape(-1, width)
        counts = np.stack([(kinds == kind).sum(axis=0) for kind in CellType])
        for position in np.flatnonzero((counts[CellType.MISSING] > 0) & (self._counts[CellType.MISSING] == 0)):
            row = np.argmax(kinds[:, position] == CellType.MISSING)
            self._columns[position].first_blank = self._place(rows[row], position)
        has_fault, had_fault = (each[CellType.TEXT :].any(axis=0) for each in (counts, self._counts))
        for position in np.flatnonzero(has_fault & ~had_fault):
            row = np.argmax(kinds[:, position] >= CellType.TEXT)
            text, complaint = cells[int(row * width + position)].as_py(), _COMPLAINTS[CellType(kinds[row, position])]
            self._columns[position].fault = f"In {self._place(rows[row], position)}, {quoted(text)} {complaint}"
        self._counts += counts
        self._spill.append(values.reshape(-1, width))

    def finish(self) -> Parsed:
        """Settle each column's type, and return the columns, their values and the warnings."""
        for position, (column, counts) in enumerate(zip(self._columns, self._counts.T, strict=True)):
            column.blanks = int(counts[CellType.MISSING])
            kinds = {kind for kind in CellType if counts[kind]} - {CellType.MISSING}
            if kinds == {CellType.TEXT}:
                column.dtype, column.fault = TEXT, None
            elif not column.blanks and kinds <= {CellType.BOOL, CellType.INTEGER}:
                column.dtype = "bool" if kinds == {CellType.BOOL} else "int64"
            column.index = is_index_name(column.name, column.dtype, position)
        return self._columns, self._spill.rows(), [self._grouped] if self._grouped else []

    def _place(self, row: int, position: int | np.integer) -> str:
        name = f" ({quoted(self._columns[position].name)})" if self._named else " (counting from 1)"
        return f"row {row}, column {position + 1}{name}"

    def _read(self, cells: pa.Array) -> tuple[Array, Array]:
        points, commas = (_mask(pc.match_substring(cells, mark)) for mark in ".,")
        marks = self._marks if points.any() or commas.any() else Marks()
        kinds = np.where(commas if marks.decimal == "," else points, CellType.REAL, CellType.INTEGER).astype(np.uint8)
        if self._castable and marks.decimal == "." and "." not in marks.doubtful:
            try:
                values = pc.cast(cells, pa.float64()).to_numpy()
            except pa.ArrowInvalid:
                self._castable = False
            else:
                kinds[np.isnan(values)] = CellType.MISSING
                return kinds, values
        plain = _mask(pc.match_substring_regex(cells, plain_pattern(marks.decimal)))
        if "." in marks.doubtful:
            plain &= ~_mask(pc.match_substring_regex(cells, doubtful_pattern(".")))
        values = np.empty(len(cells))
        numbers = cells.filter(plain)
        if marks.decimal == ",":
            numbers = pc.replace_substring(numbers, ",", ".")
        values[plain] = pc.cast(numbers, pa.float64()).to_numpy()
        # What remains is mostly labels and blanks, with few distinct values.
        rest = cells.filter(~plain).dictionary_encode()
        texts = rest.dictionary.to_pylist()
        readings = [read_cell(text, marks) for text in texts]
        if readings:
            kinds[~plain], values[~plain] = np.array(readings)[rest.indices.to_numpy()].T
        grouper = "," if marks.decimal == "." else "."
        for text, (kind, value) in zip(texts, readings, strict=True):
            if not self._grouped and grouper in text and kind <= CellType.REAL:
                message = (
                    f"The file's decimal mark is {marks.decimal!r}, so {grouper!r} is taken to group thousands: "
                    f"{quoted(text)} is read as {value:.15g}."
                )
                self._grouped = Notice("thousands_separator", message)
        return kinds, values


def _mask(flags: pa.Array) -> Array:
    mask: Array = flags.to_numpy(zero_copy_only=False)
    return mask
