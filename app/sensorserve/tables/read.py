"""Reads a file of any supported format into named columns."""

import io
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import polars as pl

from sensorserve.missing import mark_missing
from sensorserve.tables.cells import MISSING
from sensorserve.tables.delimited import read_delimited
from sensorserve.tables.grid import LINE, Grid
from sensorserve.tables.numbers import decimal_marks, to_numbers
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import MAX_COLUMNS, Field, Table, TableError
from sensorserve.tables.times import holds_timestamps
from sensorserve.tables.units import names_and_units
from sensorserve.tables.workbook import read_workbook

_WORKBOOK_MAGIC = (b"PK\3\4", b"\xd0\xcf\x11\xe0")


def read_table(path: Path, options: ReadOptions) -> Table:
    """Reads a text, workbook or Parquet file. Its content decides the format, not its name."""
    try:
        grid = _read_grid(path, options)
        if grid.cells.is_empty():
            raise TableError("it has no rows of data.")
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror or error}") from error
    except TableError as error:
        raise TableError(f"{path}: {error}") from error
    table = Table(str(path), _fields(path, grid, options), grid.notes)
    for name, unit in options.units.items():
        if found := table.get(name):
            table.fields[:] = [replace(f, unit=unit) if f is found else f for f in table.fields]
    return table


def sentinels(missing: Iterable[str]) -> list[float]:
    """Returns the values of --missing that are finite numbers, sorted."""
    values = pl.Series(list(missing), dtype=pl.String).str.replace(",", ".")
    return sorted(
        {v for v in values.cast(pl.Float64, strict=False).drop_nulls() if math.isfinite(v)}
    )


def _read_grid(path: Path, options: ReadOptions) -> Grid:
    with path.open("rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        magic = file.read(4)
        file.seek(0)
        if magic in _WORKBOOK_MAGIC:
            return read_workbook(file.read(), options)
        if magic != b"PAR1" or b"\0" not in file.read(4096):
            file.seek(0)
            return read_delimited(file, options)
        file.seek(0)
        try:
            frame = pl.read_parquet(file.read())
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise TableError(f"it is not a whole Parquet file: {error}") from error
    if frame.width > MAX_COLUMNS:
        raise TableError(f"it has {frame.width:,} columns; the limit is {MAX_COLUMNS:,}.")
    cells = pl.DataFrame(_from_parquet(each).alias(str(i)) for i, each in enumerate(frame))
    return Grid(frame.columns, [""] * frame.width, cells.with_row_index(LINE, 1), [])


def _from_parquet(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Float32:  # Through text, so that 0.1 does not become 0.10000000149.
        column = column.cast(pl.String).cast(pl.Float64)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        return column.clear(len(column)).is_null().cast(pl.String).replace("true", None)
    return column.cast(pl.String).str.strip_chars().replace("", None)


def _fields(path: Path, grid: Grid, options: ReadOptions) -> list[Field]:
    """Converts the grid's columns to typed fields, removing each from the grid to free its text."""
    lines = grid.cells.drop_in_place(LINE)
    is_text = {each.name: each.dtype == pl.String for each in grid.cells}
    is_time = {key: text and holds_timestamps(grid.cells[key]) for key, text in is_text.items()}
    marks = {k: decimal_marks(grid.cells[k]) for k in is_text if is_text[k] and not is_time[k]}
    in_file = set().union(*marks.values()) or set(grid.decimal or "")
    markers, fields = sentinels(options.missing), []
    for key, header, unit_row, (name, unit) in zip(
        is_text, grid.headers, grid.units, names_and_units(grid.headers), strict=True
    ):
        cells = grid.cells.drop_in_place(key)
        field = Field(name=name, header=header, unit=unit_row or unit, kind="number", values=cells)
        if not cells.count():
            field = replace(field, kind="empty")
        elif is_time[key]:
            field = replace(field, kind="time", unit=None)
        elif is_text[key]:
            proven = marks[key] or in_file
            mark = options.decimal or (next(iter(proven)) if len(proven) == 1 else None)
            field = _parse_field(field, mark, options, path, lines)
        if field.kind == "number":
            values = pl.Series(mark_missing(field.values.to_numpy(), markers))
            field = replace(field, values=values.set(~values.is_finite(), None))
        if header or field.kind != "empty":
            fields.append(field)
    if not fields:
        raise TableError(f"{path}: it has no rows of data.")
    return fields


def _parse_field(
    field: Field, mark: str | None, options: ReadOptions, path: Path, lines: pl.Series
) -> Field:
    text = field.values
    if options.missing:
        text = text.set(text.is_in(list(options.missing)).fill_null(False), None)
    found = to_numbers(text, mark, forced=options.decimal is not None)
    if not found.values.count():
        all_missing = text.str.contains(f"(?i)^{MISSING}$").all()
        return replace(field, kind="empty" if all_missing else "text")
    fault = None
    if found.ambiguity:
        row, why = found.ambiguity
        fault = f"{path}, line {lines[row]}: {text[row][:40]!r} in column {field.name!r} {why}"
    unit = field.unit or found.unit
    return replace(field, values=found.values, unit=unit, words=found.words, fault=fault)
