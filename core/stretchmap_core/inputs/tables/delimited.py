"""CSV, TSV and space-separated text, streamed."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stretchmap_core.inputs.dataset import Dataset
from stretchmap_core.inputs.rows import Array
from stretchmap_core.inputs.scratch import Scratch
from stretchmap_core.inputs.table import Table
from stretchmap_core.inputs.tables.cells import TableBuilder
from stretchmap_core.inputs.tables.kept import Parsed, parsed_once
from stretchmap_core.inputs.tables.numerals import Marks, find_marks
from stretchmap_core.inputs.tables.outline import WHITESPACE, Outline, find_outline, records
from stretchmap_core.inputs.wording import invalid, quoted
from stretchmap_core.spec.errors import Notice

BATCH_CHARACTERS = 1 << 19

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 1 << 16
_SUMMARIES = frozenset({"total", "totals", "grand total", "sum", "mean", "average"})


def first_lines(path: Path) -> list[str]:
    """Enough of a file to tell its outline."""
    with path.open(encoding="utf-8-sig") as file:
        head = file.readlines(_SAMPLE_CHARACTERS)[:_SAMPLE_LINES]
        # However long the rows are, a header can be told only by comparing it with a few of them.
        return [*head, *itertools.islice(file, max(0, 8 - len(head)))]


def read_delimited(path: Path, scratch: Scratch, known: Outline | None = None) -> Dataset:
    """Parse delimited text into a table on `scratch`, with a warning for each row that is skipped or in doubt."""
    outline = known or find_outline(first_lines(path))

    def column(position: int, count: int | None = None) -> Array:
        batches = _batches(path, outline, [])
        found = (cell for cells, _ in batches for cell in cells[position :: outline.width].to_pylist())
        return np.array(list(itertools.islice(found, count)), object)

    columns, values, notices = parsed_once(path, outline, scratch, lambda: _parse(path, outline, scratch))
    name = {"\t": "tsv", WHITESPACE: "text"}.get(outline.separator, "csv")
    return Dataset(name, {}, Table(columns, values, column, column), notices)


def _parse(path: Path, outline: Outline, scratch: Scratch) -> Parsed:
    notices = list(outline.notices)

    def marks() -> Marks:
        # Semicolons suggest a region where 1.234 is more than a thousand.
        doubtful = ".," if outline.separator == ";" else ","
        found = find_marks((cells for cells, _ in _batches(path, outline, [])), doubtful)
        if found.doubtful and outline.separator in "\t|":
            message = "If the file has numbers such as 1.234, the point is read as decimal: no other number tells."
            notices.append(Notice("assumed_decimal_point", message))
        return found

    names = outline.names or [str(position) for position in range(outline.width)]
    builder = TableBuilder(names, outline.names is not None, marks, scratch)
    comments: list[int] = []
    last = ""
    for cells, lines in _batches(path, outline, comments):
        builder.add(cells, lines)
        last = cells[-outline.width].as_py()
    if comments:
        message = f"Comment rows in or below the data are skipped: {len(comments):,}, from row {comments[0]} on."
        notices.append(Notice("skipped_rows", message))
    if last.lower().rstrip(":") in _SUMMARIES:
        message = f"The last row starts with {quoted(last)}, and is taken as a point. If it is a summary, delete it."
        notices.append(Notice("summary_row", message))
    columns, values, remarks = builder.finish()
    return columns, values, notices + remarks


def _batches(path: Path, outline: Outline, comments: list[int]) -> Iterator[tuple[pa.Array, Array]]:
    """The trimmed cells of the data rows, and the line on which each row starts. Fills in `comments`."""
    width = outline.width
    for rows, lines in _split(path, outline):
        cells = pc.utf8_trim_whitespace(rows.flatten())
        offsets = rows.offsets.to_numpy()
        lengths = np.diff(offsets)
        filled = pc.binary_length(cells).to_numpy() > 0
        if (lengths == width).all() and filled.reshape(-1, width).any(axis=1).all():
            yield cells, lines
            continue
        row = np.repeat(np.arange(len(rows)), lengths)
        inside = np.arange(len(cells)) - offsets[row] < width
        keep, too_long = (np.bincount(row[flags], minlength=len(rows)) > 0 for flags in (filled, filled & ~inside))
        for at in np.flatnonzero(keep & ((lengths < width) | too_long)):
            ragged = rows[int(at)].as_py()
            if not outline.separator.join(ragged).lstrip().startswith(("# ", "```")):
                raise _ragged(int(lines[at]), ragged, outline)
            keep[at] = False
            comments.append(int(lines[at]))
        if keep.any():
            yield cells.filter(keep[row] & inside), lines[keep]


def _ragged(line: int, cells: list[str], outline: Outline) -> Exception:
    cause = "A cell is missing, or the file is cut short."
    if len(cells) > outline.width:
        cause = "A cell that holds the separator needs quotes."
    text = quoted(outline.separator.join(cells).strip())
    return invalid(f"The table has {outline.width} columns, but row {line} has {len(cells)}: {text}. {cause}")


def _split(path: Path, outline: Outline) -> Iterator[tuple[pa.Array, Array]]:
    # pyarrow.csv cannot say on which line a row stands once there are blank rows or line breaks in cells.
    with path.open(encoding="utf-8-sig") as file:
        done = sum(1 for _ in itertools.islice(file, outline.first_line - 1))
        while lines := file.readlines(BATCH_CHARACTERS):
            if not any('"' in line for line in lines):
                text = pa.array(lines, pa.string())
                if outline.separator == WHITESPACE:
                    rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
                else:
                    rows = pc.split_pattern(text, outline.separator)
                yield rows, done + 1 + np.arange(len(lines))
                done += len(lines)
                continue
            starts, split, last = [], [], 0
            try:
                # A quoted cell may run on past the end of the batch.
                for first, last, cells in records(itertools.chain(lines, file), outline.separator, strict=True):
                    starts.append(done + first)
                    split.append(cells)
                    if last >= len(lines):
                        break
            except csv.Error as error:
                raise invalid(
                    f"In row {done + last + 1}, a quotation mark is misplaced or never closed, or a cell has more "
                    f"than {csv.field_size_limit():,} characters."
                ) from error
            yield pa.array(split, pa.list_(pa.string())), np.array(starts)
            done += last
