"""Reads files of any supported format and layout into tables of named columns.

Says where an ordinary table may really hold several times or several series.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import polars as pl

from sensorserve.tables.columns.parse import FieldParser, unparsed_table, with_roles
from sensorserve.tables.columns.quality_codes import without_bad_cells
from sensorserve.tables.columns.roles import TIME_PART, is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.delimited import read_delimited
from sensorserve.tables.formats.detect import format_of, unpacked
from sensorserve.tables.formats.grid import LINE, Grid
from sensorserve.tables.formats.parquet import as_grid, read_parquet
from sensorserve.tables.formats.workbook import read_workbook
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.long import find_long, is_named_tag, split_long, with_one_value
from sensorserve.tables.reshape.resample import pivot
from sensorserve.tables.reshape.series import Series, series_of
from sensorserve.tables.reshape.time_per_tag import split_time_per_tag
from sensorserve.tables.table import OTHER_FILES, Table
from sensorserve.tables.time.detect import find_timeline
from sensorserve.tables.time.periods import steps_within_assets
from sensorserve.tables.time.timeline import Timeline
from sensorserve.tables.time.timestamps import fits_format


def read_table(path: Path, options: ReadOptions) -> Table:
    """Reads a text, workbook or Parquet file. Its content decides the format, not its name."""
    (table,) = read_tables([path], options)
    return table


def read_tables(paths: Sequence[Path], options: ReadOptions, *, hold: bool = True) -> list[Table]:
    """Returns a table for each file, but one for all those whose tags have their own times.

    Those are put on a grid. Without `hold` they keep their times, as samples must.
    """
    tables, pivoted, series = list[Table](), list[Table](), list[Series]()
    try:
        for path in paths:
            table, own = _read_file(path, options)
            (tables if own is None else pivoted).append(table)
            series += own or []
        if pivoted:
            tables.append(_pivoted(pivoted, series, options, hold))
    except MemoryError as error:
        raise TableError(f"{path}: it is too large for the memory here.") from error
    return tables


def table_of_frame(frame: pl.DataFrame, *, timeline: bool = True) -> Table:
    """Reads a frame as it would a Parquet file, but keeps its rows as they are."""
    grid, options, source = as_grid(frame), ReadOptions(), "The frame"
    lines, table = grid.cells[LINE], unparsed_table(source, grid, options)
    fields = FieldParser(source, options, grid.decimal).parse(table.fields, repeat(lines))
    table = replace(table, fields=fields)
    return _with_timeline(table, lines, options) if timeline else table


def _pivoted(files: list[Table], series: list[Series], options: ReadOptions, hold: bool) -> Table:
    several = len(files) > 1
    table = pivot(files[0].source + OTHER_FILES * several, series, options, hold=hold)
    notes = [f"{each.source}: " * several + text for each in files for text in each.notes]
    warnings = [f"{each.source}: " * several + text for each in files for text in each.warnings]
    columns = frozenset().union(*(each.file_columns for each in files))
    notes, warnings = notes + table.notes, warnings + table.warnings
    return replace(table, notes=notes, warnings=warnings, file_columns=columns)


def _read_file(path: Path, options: ReadOptions) -> tuple[Table, list[Series] | None]:
    """Returns the table, or else its notes alone with the series that are to be pivoted."""
    grid = _read_grid(path, options)
    lines, parser = grid.cells[LINE], FieldParser(str(path), options, grid.decimal)
    table = unparsed_table(str(path), grid, options)
    if not table.fields:
        raise TableError(f"{path}: it has no rows of data.")
    _check_flags(table, options)
    table = with_one_value(table, options)
    if columns := find_long(table, parser, lines):
        series: list[Series] | None = split_long(table, columns, parser, lines)
    else:
        table = replace(table, fields=parser.parse(table.fields, repeat(lines)))
        series = split_time_per_tag(table, lines, options)
    if series is None:
        table = without_bad_cells(_with_timeline(table, lines, options), options.good_quality)
        if options.every is None:
            return table, None
        if table.timeline is None:
            raise TableError(f"{path} has no timestamps for --every. Give --time-column.")
        values = [field for field in table.fields if field.name not in table.timeline.columns]
        series = series_of(replace(table, fields=values), table.timeline)
    tags = {each.field.name: each.field for each in series}  # A tag may have several assets.
    flagged = with_roles(
        replace(table, fields=list(tags.values())), replace(options, asset_column=None)
    )
    given = {f.name: f for f in flagged.fields if f is not tags[f.name]}
    for i, each in enumerate(series):
        if new := given.get(each.field.name):
            series[i] = replace(each, field=replace(each.field, unit=new.unit, role=new.role))
    columns_seen = frozenset(n.casefold() for f in table.fields for n in (f.name, f.header))
    return replace(table, fields=[], file_columns=columns_seen), series


def _read_grid(path: Path, options: ReadOptions) -> Grid:
    try:
        with path.open("rb") as opened:
            file = unpacked(opened)
            match format_of(file):
                case "text":
                    grid = read_delimited(file, options)
                case "workbook":
                    grid = read_workbook(file.read(), options)
                case "parquet":
                    grid = read_parquet(file.read())
        if grid.cells.is_empty():
            raise TableError("it has no rows of data.")
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror or error}") from error
    except TableError as error:
        raise TableError(f"{path}: {error}") from error
    return grid


def _check_flags(table: Table, options: ReadOptions) -> None:
    if options.asset_column:
        table.find(options.asset_column)
    timed = (field.values for field in table.fields if field.kind == "time")
    if options.time_format and not any(fits_format(each, options.time_format) for each in timed):
        raise TableError(f"{table.source}: no column fits --time-format {options.time_format!r}.")


def _with_timeline(table: Table, lines: pl.Series, options: ReadOptions) -> Table:
    timeline = find_timeline(table, lines, options, table.assets)
    used = timeline.columns if timeline else ()
    fields = [
        replace(f, role="time") if f.name in used and why_not_an_input(f) != TIME_PART else f
        for f in table.fields
    ]
    fields = [replace(field, unit=None) if field.kind == "time" else field for field in fields]
    table = replace(table, fields=fields, timeline=timeline)
    if timeline is None or timeline.fault:
        return table
    if timeline.doubt:
        table.warnings.append(timeline.doubt.removeprefix(table.source).lstrip(":, "))
    if not options.time_columns:
        mention_other_times(table, timeline)
    warn_if_mixed(table, timeline)
    return table


def mention_other_times(table: Table, timeline: Timeline) -> None:
    """It is a warning if readings lie between the two, since they may belong to either."""
    at = next(i for i, field in enumerate(table.fields) if field.name == timeline.columns[0])
    used = [table.find(name).values for name in timeline.columns]
    for i, field in enumerate(table.fields):
        if field.role or not is_timestamp(field) or field.kind != table.fields[at].kind:
            continue
        if field.values.n_unique() < 2 or any(field.values.equals(each) for each in used):
            continue
        said = f"The rows' time is in {timeline.columns[0]!r}, not {field.name!r}."
        if any(not why_not_an_input(each) for each in table.fields[min(i, at) : max(i, at)]):
            table.warnings.append(
                f"{said} Give the right one to --time-column, or both if each has its own columns."
            )
        else:
            table.notes.append(f"{said} --time-column chooses.")
        return


def warn_if_mixed(table: Table, timeline: Timeline) -> None:
    """Warns of a label that may divide the rows into several series."""
    labels = [f for f in table.fields if not (f.role or is_remark(f))]
    labels = [f for f in labels if f.kind == "text" or is_named_tag(f)]
    labels = [field for field in labels if 1 < field.values.n_unique() <= table.rows / 2]
    steps = steps_within_assets(table, next(iter(timeline.by_order.values()))) if labels else None
    if steps is not None and (steps == 0).sum() < table.rows / 3:
        labels = [field for field in labels if is_named_tag(field)]
    for name in (field.name for field in labels[:1]):
        table.warnings.append(
            f"Its rows are taken as one series. If {name!r} names the asset, give --asset-column "
            f"{name!r}; if it names what was measured, give --tag-column {name!r}."
        )
