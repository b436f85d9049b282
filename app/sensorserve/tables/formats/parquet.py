"""Reads Parquet files and Polars frames."""

from typing import IO

import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.detect import require_memory
from sensorserve.tables.formats.raw_table import LINE, RawTable
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import MAX_COLUMNS, numbered_frame

_VALUE_BYTES = 16  # As it is stored, and as a float.


def read_parquet(file: IO[bytes], options: ReadOptions) -> RawTable:
    """Reads a Parquet file, after it checks that the file fits in memory."""
    try:
        scan = pl.scan_parquet(file.read())
        if (width := len(scan.collect_schema())) > MAX_COLUMNS:
            raise TableError(f"it has {width:,} columns; the limit is {MAX_COLUMNS:,}.")
        require_memory(scan.select(pl.len()).collect().item() * width * _VALUE_BYTES)
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise TableError(f"it is a damaged Parquet file: {error}") from error
    return from_frame(frame, options)


def from_frame(frame: pl.DataFrame, options: ReadOptions) -> RawTable:
    """Converts a frame's numbers and durations to floats, and its other columns to text."""
    exact = {frame.columns[i] for i in options.categories_among(frame.columns)}
    cells = numbered_frame(_as_text(c) if c.name in exact else _as_cells(c) for c in frame)
    units = ["s" if dtype == pl.Duration else "" for dtype in frame.dtypes]
    return RawTable(frame.columns, units, cells.with_row_index(LINE, 1), [])


def _as_text(column: pl.Series) -> pl.Series:
    """Returns a category's values as the text of its labels, which a float64 might not give."""
    if column.dtype.is_integer() or column.dtype in (pl.Boolean, pl.String):
        return column.cast(pl.String).replace("", None)
    if column.dtype == pl.Binary:
        return pl.Series(
            [c.decode(errors="replace") if c else None for c in column], dtype=pl.String
        )
    return _as_cells(column)


def _as_cells(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Float32:  # Through text, so that 0.1 does not become 0.10000000149.
        column = column.cast(pl.String).cast(pl.Float64)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        return pl.Series(dtype=pl.String).clear(len(column))
    return column.cast(pl.String).str.strip_chars().replace("", None)
