"""Reads Parquet files."""

import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.detect import require_memory
from sensorserve.tables.formats.grid import LINE, Grid
from sensorserve.tables.table import MAX_COLUMNS

_VALUE_BYTES = 16  # As it is stored, and as a float.


def read_parquet(content: bytes) -> Grid:
    try:
        scan = pl.scan_parquet(content)
        if (width := len(scan.collect_schema())) > MAX_COLUMNS:
            raise TableError(f"it has {width:,} columns; the limit is {MAX_COLUMNS:,}.")
        require_memory(scan.select(pl.len()).collect().item() * width * _VALUE_BYTES)
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise TableError(f"it is not a whole Parquet file: {error}") from error
    return as_grid(frame)


def as_grid(frame: pl.DataFrame) -> Grid:
    cells = pl.DataFrame(_as_cells(each).alias(str(i)) for i, each in enumerate(frame))
    return Grid(frame.columns, [""] * frame.width, cells.with_row_index(LINE, 1), [])


def _as_cells(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Float32:  # Through text, so that 0.1 does not become 0.10000000149.
        column = column.cast(pl.String).cast(pl.Float64)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        return column.clear(len(column)).is_null().cast(pl.String).replace("true", None)
    return column.cast(pl.String).str.strip_chars().replace("", None)
