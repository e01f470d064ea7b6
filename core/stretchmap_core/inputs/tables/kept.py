"""Keeps a large table as it was parsed, so that each analysis need not parse the text again.

What is kept was written by a process that had opened the upload, so it is trusted no more than the upload is. It holds
only numbers and JSON, and if they do not fit together the text is parsed anew.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from stretchmap_core.inputs.rows import DerivedRows, FileRows, Rows, pieces
from stretchmap_core.inputs.scratch import Scratch
from stretchmap_core.inputs.table import Column
from stretchmap_core.spec.errors import Notice

# A smaller file is parsed in about the time that storing and fetching the result would take.
SMALLEST_BYTES = 4 << 20
_TYPES = ("uint8", "float32", "float64")

Parsed = tuple[list[Column], Rows, list[Notice]]


class _Facts(BaseModel):
    columns: list[Column]
    notices: list[Notice]
    count: int
    dtype: str


def parsed_once(path: Path, options: object, scratch: Scratch, parse: Callable[[], Parsed]) -> Parsed:
    """Return what `parse` gave for a file with this content and these `options`, calling it only if nothing is kept."""
    if scratch.kept is None or path.stat().st_size < SMALLEST_BYTES:
        return parse()
    with path.open("rb") as file:
        name = hashlib.file_digest(file, lambda: hashlib.sha256(repr(options).encode())).hexdigest()
    facts, values = (scratch.kept / f"{name}.{suffix}" for suffix in ("json", "rows"))
    with suppress(OSError, ValueError):
        return _load(facts, values)
    found = parse()
    if scratch.may_keep:
        _save(facts, values, *found)
    return found


def _load(facts: Path, values: Path) -> Parsed:
    known = _Facts.model_validate_json(facts.read_bytes())
    width = len(known.columns)
    if (
        known.dtype not in _TYPES
        or not 0 < known.count * width * np.dtype(known.dtype).itemsize == values.stat().st_size
    ):
        raise ValueError("the numbers do not fit their description")
    stored = FileRows(values, 0, known.dtype, (known.count, width))
    return known.columns, DerivedRows(stored, lambda batch: batch, (width,), np.float64), known.notices


@np.errstate(invalid="ignore", over="ignore")
def _save(facts: Path, values: Path, columns: list[Column], rows: Rows, notices: list[Notice]) -> None:
    everything = range(rows.count)
    # The smallest type that loses nothing: pixels take an eighth of the room.
    dtype = next(
        each
        for each in _TYPES
        if all(np.array_equal(part.astype(each), part, equal_nan=True) for part in pieces(rows, everything))
    )
    with values.open("wb") as file:
        file.writelines(part.astype(dtype).data for part in pieces(rows, everything))
    facts.write_text(_Facts(columns=columns, notices=notices, count=rows.count, dtype=dtype).model_dump_json(), "utf-8")
