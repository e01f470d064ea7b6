"""JSON rows: a list of lists or of objects, JSON Lines, or an object of columns."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stretchmap_core.inputs.dataset import Dataset, Unusable
from stretchmap_core.inputs.rows import Array, DerivedRows, Rows
from stretchmap_core.inputs.scratch import Scratch, Spill
from stretchmap_core.inputs.table import Table
from stretchmap_core.inputs.tables.cells import TableBuilder
from stretchmap_core.inputs.tables.numerals import CellType, Marks, is_value, read_cell
from stretchmap_core.inputs.wording import dimensions, invalid, listing, quoted
from stretchmap_core.spec.errors import Notice

BLOCK_CHARACTERS = 1 << 18

_BATCH_CELLS = 1 << 16
_SPACE = re.compile(r"[ \t\n\r]*")
# Short enough for float64 to hold exactly.
_WHOLE = r"^(-?[0-9]{1,15}|true|false)$"
# JSON's own decimal mark is the point, so "1,234" in a string could be either kind of number.
_MARKS = Marks(".", ",")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise invalid(f"A JSON row has the name {quoted(name)} twice, so one of its values would be lost.")
    return record


# Numbers stay as they were written, so that one parser reads the cells of every kind of text.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_object)


def read_json(path: Path, scratch: Scratch) -> Dataset:
    """Parse JSON rows into a table on `scratch`. A field that holds a list in each row becomes an array of its own."""
    notices: list[Notice] = []
    rows = _rows(path, notices)
    number, first = next(rows, (0, {}))
    if not first:
        raise invalid("The JSON has no rows, or its first row is empty.")
    names = [name for name, value in first.items() if not isinstance(value, list)]
    lists = {name: _ListColumn(name, scratch) for name, value in first.items() if isinstance(value, list)}
    named = names != [str(position) for position in range(len(names))]
    builder = TableBuilder(names, named, lambda: _MARKS, scratch)
    rows = itertools.chain([(number, first)], rows)
    size = len(first) + sum(np.array(first[name], dtype=object).size for name in lists)
    while batch := list(itertools.islice(rows, _BATCH_CELLS // size + 1)):
        for number, row in batch:
            if not named and len(row) != len(first):
                raise invalid(f"Row {number} has {len(row)} values, but the first row has {len(first)}.")
            if unknown := row.keys() - first.keys():
                raise invalid(f"Row {number} has {listing(sorted(unknown))}, which the first row lacks.")
            for name, values in lists.items():
                values.add(number, row.get(name))
        if names:
            cells = _texts([row.get(name) for _, row in batch for name in names])
            builder.add(cells, np.array([number for number, _ in batch]))

    def column(position: int, count: int | None = None) -> Array:
        return np.array(
            [_text(row.get(names[position])).strip() for _, row in itertools.islice(_rows(path, []), count)], object
        )

    table, remarks = None, list[Notice]()
    if names:
        columns, numbers, remarks = builder.finish()
        table = Table(columns, numbers, column, column)
    return Dataset("json", {name: values.finish() for name, values in lists.items()}, table, notices + remarks)


class _ListColumn:
    """A field that holds a list, flat or nested, in each row."""

    def __init__(self, name: str, scratch: Scratch) -> None:
        self._name, self._scratch = name, scratch
        self._spill: Spill | None = None
        self._whole = True
        self._problem: str | None = None

    def add(self, number: int, value: Any) -> None:
        if self._problem:
            return
        cells = np.array(value, dtype=object)
        self._spill = self._spill or Spill(self._scratch, cells.shape)
        if cells.shape != self._spill.shape or not cells.size:
            shapes = f"{dimensions(cells.shape)} in row {number}, and {dimensions(self._spill.shape)} in the first"
            self._problem = f"needs lists of one shape that are not empty, but has the shape {shapes}"
            return
        texts = _texts(cells.ravel().tolist())
        try:
            values = pc.cast(texts, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            kinds, values = np.array([read_cell(text, _MARKS) for text in texts.to_pylist()]).T
            for at in np.flatnonzero(kinds >= CellType.TEXT)[:1]:
                index = dimensions(map(int, np.unravel_index(at, cells.shape)))
                self._problem = f"has {quoted(texts[at].as_py())}, which is not a number, at {index} in row {number}"
        self._whole = self._whole and not pc.match_substring_regex(texts, _WHOLE).false_count
        self._spill.append(values[None])

    def finish(self) -> Rows | Unusable:
        if self._problem or not self._spill:
            return Unusable(self._problem or "is empty")
        rows = self._spill.rows()
        return DerivedRows(rows, lambda batch: batch, rows.shape, np.int64) if self._whole else rows


def _texts(values: list[Any]) -> pa.Array:
    try:
        texts = pa.array(values, pa.string()).fill_null("")
    except (pa.ArrowTypeError, UnicodeEncodeError):
        texts = pa.array(map(_text, values), pa.string())
    return pc.utf8_trim_whitespace(texts)


def _text(value: Any) -> str:
    # A lone surrogate is valid in JSON, but not in UTF-8.
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    return "" if value is None else json.dumps(value)


def _rows(path: Path, notices: list[Notice]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row as a record, with its number in the file."""
    names: list[str] | None = None
    positions: list[str] = []
    for number, item in enumerate(_items(path, notices), 1):
        if isinstance(item, dict):
            yield number, item
        elif not isinstance(item, list):
            yield number, {"0": item}
        elif item and isinstance(item[0], list):
            yield number, {"array": item}
        elif number == 1 and item and all(isinstance(cell, str) and is_value(cell) is False for cell in item):
            names = item
        elif names:
            yield number, _record(names, item, number)
        else:
            positions += map(str, range(len(positions), len(item)))
            yield number, dict(zip(positions, item, strict=False))


def _record(names: list[Any], values: Any, number: int) -> dict[str, Any]:
    if not isinstance(values, list) or len(values) != len(names):
        raise invalid(f"Row {number} must be a list of {len(names)} values, one for each column.")
    return _object(list(zip(map(_text, names), values, strict=True)))


def _items(path: Path, notices: list[Notice]) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as file:
        lines = _is_json_lines(file)
        file.seek(0)
        stream = _Stream(file)
        if lines:
            while stream.peek():
                yield stream.value()
        elif stream.accept("["):
            while not stream.accept("]"):
                yield stream.value()
                if not stream.accept(",") and stream.peek() != "]":
                    raise stream.error("a comma or ] is missing" if stream.peek() else "it is cut short")
        else:
            yield from _object_rows(stream.value(), notices)
        if stream.peek():
            raise stream.error("there is more after its end")


def _is_json_lines(file: TextIO) -> bool:
    """Whether a bracket ends the first line and another starts the second. In one document, a comma parts them."""
    last = ""
    # In pieces, since the first line may be the whole file.
    while piece := file.readline(BLOCK_CHARACTERS):
        last = piece.rstrip()[-1:] or last
        if last and piece.endswith("\n"):
            break
    return last in ("]", "}") and _Stream(file).peek() in ("[", "{")


def _object_rows(document: dict[str, Any], notices: list[Notice]) -> Iterator[Any]:
    """The rows in a top-level object, in the arrangements that pandas' `to_json` and `to_dict` write."""
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        yield from (_record(document["columns"], row, number) for number, row in enumerate(document["data"], 1))
        return
    if document and all(isinstance(value, dict) for value in document.values()):
        inner = dict.fromkeys(key for value in document.values() for key in value)
        by_row, by_column = (all(key.isdecimal() for key in keys) for keys in (document, inner))
        if by_row == by_column:
            raise invalid(
                'The JSON does not show whether its keys name rows or columns. Save it with orient="records".'
            )
        if by_row:
            yield from document.values()
        else:
            yield from ({name: column.get(key) for name, column in document.items()} for key in inner)
        return
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if not lists:
        yield document
        return
    nested = [value for value in lists.values() if isinstance(value[0], list | dict)]
    count = max(map(len, nested or lists.values()))
    columns = {name: value for name, value in lists.items() if len(value) == count}
    if skipped := [name for name in document if name not in columns]:
        notices.append(
            Notice("skipped_arrays", f"Skipped, as they are no lists of {count:,} rows: {listing(skipped)}.")
        )
    if len(columns) == 1 and isinstance((only := next(iter(columns.values())))[0], dict):
        yield from only
    else:
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


class _Stream:
    """JSON values from a file, one at a time, with only the current one in memory."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self._line, self._column = 1, 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._refill():
                return self._text[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Only an error at the end of what has been read, or in a string, can be cured by reading on.
                at_end = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if at_end and self._refill():
                    continue
                self._at = error.pos
                raise self.error(error.msg.lower() if self._text[self._at :].strip() else "it is cut short") from error
            except RecursionError as error:
                raise self.error("it is nested too deeply") from error
            # A number near the end of the block may go on in the next, as 1.5 does in 1.5e-3.
            if end < len(self._text) - 2 or not self._refill():
                self._at = end
                return value

    def error(self, reason: str) -> Exception:
        line, column = self._place()
        near = f" at {quoted(self._text[self._at : self._at + 20])}" if self._at < len(self._text) else ""
        return invalid(f"The file is not valid JSON: {reason}, in line {line}, column {column}{near}.")

    def _place(self) -> tuple[int, int]:
        breaks = self._text.count("\n", 0, self._at)
        column = self._at - self._text.rfind("\n", 0, self._at) if breaks else self._column + self._at
        return self._line + breaks, column

    def _refill(self) -> bool:
        # Doubling keeps the repeated attempts at one large value linear in its size.
        more = self._file.read(max(BLOCK_CHARACTERS, len(self._text) - self._at))
        if more:
            self._line, self._column = self._place()
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
