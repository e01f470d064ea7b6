"""Parquet tables, streamed. A column with a list in each row becomes an array."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stretchmap_core.inputs.dataset import Dataset, Unusable
from stretchmap_core.inputs.library_errors import raised_in
from stretchmap_core.inputs.rows import WINDOW_BYTES, Array, JoinedRows, Rows
from stretchmap_core.inputs.scratch import Scratch, Spill
from stretchmap_core.inputs.table import TEXT, Column, Table, is_index_name
from stretchmap_core.inputs.wording import invalid, quoted
from stretchmap_core.spec.errors import StretchmapError

# Each open column holds a page and a dictionary of up to 1 MB each, so a wide table is read in strips.
_STRIP = 16


def read_parquet(path: Path, scratch: Scratch) -> Dataset:
    """Copy a Parquet file's numbers to `scratch`, a few columns at a time, and open them as a dataset."""
    try:
        with _open(path) as file:
            return _read(file, path, scratch)
    except pa.ArrowMemoryError as error:
        # Arrow allocates whatever a page's header states. It is never asked for more than a few MB of values.
        raise StretchmapError(
            "limit_exceeded",
            "A page or a single row of the Parquet file needs more memory than the limit, STRETCHMAP_JOB_MEMORY. "
            "The file may be damaged: write it again, or save the points with numpy.save.",
        ) from error
    except (pa.ArrowException, OSError, ValueError) as error:
        # Arrow reports damage as an OSError without an errno. A full disk is no fault of the file.
        if getattr(error, "errno", None) or not raised_in(error, "pyarrow"):
            raise
        raise invalid(f"The Parquet file is cut short or damaged: {str(error).strip().rstrip('.')}.") from error


def _open(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)


def _read(file: pq.ParquetFile, path: Path, scratch: Scratch) -> Dataset:
    schema, count = file.schema_arrow, file.metadata.num_rows
    if not count:
        raise invalid("The Parquet file has no rows.")
    if len(set(schema.names)) < len(schema.names):
        raise invalid("Two columns of the Parquet file have the same name.")
    fields = [field for field in schema if not _is_list(field.type)]
    scratch.check_room(8 * count * len(fields))
    arrays = {field.name: _read_lists(file, field.name, scratch) for field in schema if _is_list(field.type)}
    if not fields:
        return Dataset("parquet", arrays)
    match schema.pandas_metadata:
        case {"index_columns": list(index)}:
            pass
        case _:
            index = []
    columns = [Column(field.name, _dtype(field.type)) for field in fields]
    for position, column in enumerate(columns):
        column.index = column.name in index or is_index_name(column.name, column.dtype, position)
    strips = [_read_strip(file, columns[at : at + _STRIP], scratch) for at in range(0, len(columns), _STRIP)]

    def cells(position: int, count: int | None = None) -> Array:
        with _open(path) as again:
            name = columns[position].name
            stored = (cell for batch in _batches(again, [name], 4096) for cell in batch[name].to_pylist())
            return np.array(["" if cell is None else str(cell) for cell in islice(stored, count)], object)

    return Dataset("parquet", arrays, Table(columns, JoinedRows(strips), cells, cells))


def _batches(file: pq.ParquetFile, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
    count = 0
    # One row group at a time: a reader of them all keeps the buffers of those it has passed.
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(size, [group], names, use_threads=False):
            count += len(batch)
            yield batch
    if count != file.metadata.num_rows:
        raise invalid(f"The Parquet file is damaged: it states {file.metadata.num_rows:,} rows, but has {count:,}.")


def _read_strip(file: pq.ParquetFile, columns: list[Column], scratch: Scratch) -> Rows:
    spill = Spill(scratch, (len(columns),))
    # The others may hold whole documents or images.
    numeric = {position: column for position, column in enumerate(columns) if column.dtype != TEXT}
    for batch in _batches(file, [column.name for column in numeric.values()], 1 << 14):
        values = np.full((len(batch), len(columns)), np.nan)
        for position, column in numeric.items():
            values[:, position] = _floats(batch[column.name])
            if len(blanks := np.flatnonzero(np.isnan(values[:, position]))):
                column.first_blank = (
                    column.first_blank or f"row {spill.count + blanks[0] + 1}, column {quoted(column.name)}"
                )
                column.blanks += len(blanks)
            # The table is kept in float64, which would round these and could wrap them on the way back.
            if "int" in column.dtype and (np.abs(values[:, position]) >= 2**53).any():
                column.dtype = "float64"
        spill.append(values)
    return spill.rows()


def _read_lists(file: pq.ParquetFile, name: str, scratch: Scratch) -> Rows | Unusable:
    spill: Spill | None = None
    # The footer has the number of values too, but pyarrow aborts the process when that part of it is damaged.
    first_row = next(_batches(file, [name], 1))
    # At most about 1,000 rows, since the others may be far longer than the first.
    for batch in _batches(file, [name], 1 + WINDOW_BYTES // max(8 << 10, 8 * first_row.nbytes)):
        cells, shape = batch[name], []
        is_tensor = isinstance(cells.type, pa.FixedShapeTensorType)
        if is_tensor and cells.type.permutation in (None, list(range(len(cells.type.shape)))):
            shape, cells = cells.type.shape, cells.storage.flatten()
        while _is_list(cells.type):
            if isinstance(cells.type, pa.BaseExtensionType):
                return Unusable("is a tensor with permuted axes; save it in C order")
            lengths = pc.min_max(pc.list_value_length(cells)).as_py()
            if cells.null_count or lengths["min"] != lengths["max"] or not lengths["min"]:
                return Unusable("has lists that are missing, empty or of different lengths; pad them to one length")
            shape.append(lengths["min"])
            cells = cells.flatten()
        if (dtype := _dtype(cells.type)) == TEXT:
            return Unusable(f"holds lists of {cells.type}, not of numbers")
        if spill is None:
            scratch.check_room(file.metadata.num_rows * math.prod(shape) * np.dtype(dtype).itemsize)
            spill = Spill(scratch, tuple(shape), dtype)
        if spill.shape != tuple(shape):
            return Unusable("has lists of different lengths; pad them to one length")
        if cells.null_count and "float" not in dtype:
            return Unusable("has nulls among its whole numbers")
        values = _floats(cells) if "float" in dtype else cells.to_numpy(zero_copy_only=False)
        spill.append(values.reshape(len(batch), -1))
    return spill.rows() if spill else Unusable("is empty")


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.FixedShapeTensorType)


def _dtype(kind: pa.DataType) -> str:
    if pa.types.is_dictionary(kind):
        return _dtype(kind.value_type)
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return "float64"
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else TEXT


def _floats(cells: pa.Array) -> Array:
    values: Array = pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values
