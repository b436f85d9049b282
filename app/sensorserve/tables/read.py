"""Reads files of any supported format and layout into tables of named columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import polars as pl

from sensorserve.tables.columns.discrete import with_discrete_fields
from sensorserve.tables.columns.parse import FieldParser, unparsed_table, with_roles
from sensorserve.tables.columns.quality_codes import NO_QUALITY, apply_table_quality
from sensorserve.tables.columns.roles import NotAnInput, why_not_an_input
from sensorserve.tables.columns.time_columns import find_timeline
from sensorserve.tables.columns.time_text import refuse_unread_time, with_plain_times
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.delimited import read_delimited
from sensorserve.tables.formats.detect import decompress, detect_format
from sensorserve.tables.formats.parquet import from_frame, read_parquet
from sensorserve.tables.formats.raw_table import LINE, RawTable
from sensorserve.tables.formats.workbook import read_workbook
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.ambiguous import check_other_time_column, refuse_several_series
from sensorserve.tables.reshape.long import (
    find_long,
    merge_typed_values,
    split_long,
    with_one_value_per_tick,
    without_events,
)
from sensorserve.tables.reshape.resample import pivot
from sensorserve.tables.reshape.sparse_columns import (
    empty_cells,
    hold_sparse_columns,
    steady_in_some,
)
from sensorserve.tables.reshape.time_per_tag import split_time_per_tag
from sensorserve.tables.table import (
    OTHER_FILES,
    Lines,
    Table,
    TagSeries,
    series_of,
)
from sensorserve.tables.time.timestamps import fits_format

_READERS = {"text": read_delimited, "workbook": read_workbook, "parquet": read_parquet}


class _File(NamedTuple):
    table: Table  # Only its notes, if it has `series`.
    series: list[TagSeries] | None  # If its tags have their own times.
    empty: dict[str, pl.Series]  # Which cells of a wide table are empty.


def read_tables(paths: Sequence[Path], options: ReadOptions, *, hold: bool = True) -> list[Table]:
    """Returns a table for each file, but one for all the files whose tags have their own times.

    Those are resampled onto a grid. Without `hold` they keep their times, as lab samples must.
    """
    tables, pivoted, series = list[Table](), list[Table](), list[TagSeries]()
    try:
        for table, file_series in _read_files(paths, options, is_lab=not hold):
            (tables if file_series is None else pivoted).append(table)
            series += file_series or []
        if tables + pivoted and all(NO_QUALITY in file.notes for file in tables + pivoted):
            codes = " or ".join(map(repr, options.good_quality))
            raise TableError(
                f"{paths[0]}: no quality column has the code {codes}.",
                hint="Check --good-quality, or leave it out.",
            )
        if names := steady_in_some([*tables, Table("", [s.field for s in series], [])], options):
            del tables, series, table, file_series  # They are freed before the second reading.
            return read_tables(paths, replace(options, steady=(*options.steady, *names)))
        if pivoted:
            tables.append(_pivot_files(pivoted, series, options, hold))
    except MemoryError as error:
        source = f"{paths[0]}{OTHER_FILES * (len(paths) > 1)}"
        raise TableError(f"{source}: it is too large for the memory here.") from error
    return tables


def table_of_frame(frame: pl.DataFrame, *, timeline: bool = True) -> Table:
    """Reads a frame as it would a Parquet file, but never pivots or resamples it."""
    options, source = ReadOptions(), "The frame"
    raw = from_frame(frame, options)
    lines, table = raw.cells[LINE], unparsed_table(source, raw, options)
    fields = FieldParser(source, options, raw.decimal).parse(table.fields, repeat(lines))
    table = replace(table, fields=fields)
    return _with_timeline(table, lines, options) if timeline else table


def _pivot_files(
    files: list[Table], series: list[TagSeries], options: ReadOptions, hold: bool
) -> Table:
    several = len(files) > 1
    table = pivot(files[0].source + OTHER_FILES * several, series, options, hold=hold)
    notes = [f"{file.source}: " * several + text for file in files for text in file.notes]
    columns = frozenset().union(*(file.file_columns for file in files))
    return replace(table, notes=notes + table.notes, file_columns=columns)


def _read_files(
    paths: Sequence[Path], options: ReadOptions, *, is_lab: bool
) -> Iterator[tuple[Table, list[TagSeries] | None]]:
    """Yields each file's table or, if it is to be pivoted, a table of its notes and its series."""
    files = [_read_file(path, options, is_lab=is_lab) for path in paths]
    wide = [file for file in files if file.series is None]
    held = hold_sparse_columns([f.table for f in wide], [f.empty for f in wide], options)
    del wide
    while files:  # Each is freed once it is split.
        table, series, _ = files.pop(0)
        if series is None:
            table = held.pop(0)
            if options.every is not None:
                series = _with_tag_roles(_series_to_resample(table), options)
                table = _without_columns(table)
        yield table, series


def _read_file(path: Path, options: ReadOptions, *, is_lab: bool) -> _File:
    raw = _read_raw(path, options)
    lines, parser = raw.cells[LINE], FieldParser(str(path), options, raw.decimal)
    table = replace(unparsed_table(str(path), raw, options), lines=Lines((str(path),), lines))
    if not table.fields:
        raise TableError(f"{path}: it has no rows of data.")
    _check_options(table, options)
    table, lines = without_events(table, lines)
    table = merge_typed_values(with_plain_times(table, options), options)
    series: list[TagSeries] | None
    if columns := find_long(table, parser, lines):
        series = split_long(table, columns, parser, lines)
        series = series if is_lab else with_one_value_per_tick(table, series)
    else:
        empty = {} if is_lab else empty_cells(table)
        table.fields[:] = with_discrete_fields(table.fields, options)
        table = replace(table, fields=parser.parse(table.fields, repeat(lines)))
        series = split_time_per_tag(table, lines, options)
    if series is not None:
        return _File(_without_columns(table), _with_tag_roles(series, options), {})
    table = _with_timeline(table, lines, options)
    refuse_unread_time(table, table.timeline, options)
    check_other_time_column(table, options)
    refuse_several_series(table, options, is_lab=is_lab)
    return _File(apply_table_quality(table, options, empty), None, empty)


def _series_to_resample(table: Table) -> list[TagSeries]:
    if table.timeline is None:
        hint = "Give --time-column, or leave out --every."
        raise TableError(f"{table.source} has no timestamps to resample by.", hint=hint)
    values = [field for field in table.fields if field.name not in table.timeline.columns]
    return series_of(replace(table, fields=values), table.timeline)


def _without_columns(table: Table) -> Table:
    names = frozenset(name.casefold() for f in table.fields for name in (f.name, f.header))
    return replace(table, fields=[], file_columns=names)


def _with_tag_roles(series: list[TagSeries], options: ReadOptions) -> list[TagSeries]:
    """Applies --unit and --ignore to the tags. A tag has one series for each asset."""
    tags = {s.field.name: s.field for s in series}
    table = with_roles(Table("", list(tags.values()), []), replace(options, asset_column=None))
    changed = {field.name: field for field in table.fields if field is not tags[field.name]}
    for i, tag in enumerate(series):
        if new := changed.get(tag.field.name):
            series[i] = replace(tag, field=replace(tag.field, unit=new.unit, role=new.role))
    return series


def _read_raw(path: Path, options: ReadOptions) -> RawTable:
    try:
        with path.open("rb") as opened:
            file = decompress(opened)
            raw = _READERS[detect_format(file)](file, options)
        if raw.cells.is_empty():
            raise TableError("it has no rows of data.")
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror or error}") from error
    except TableError as error:
        raise TableError(f"{path}: {error}", hint=error.hint) from error
    return raw


def _check_options(table: Table, options: ReadOptions) -> None:
    if options.asset_column:
        table.find(options.asset_column)
    times = (field.values for field in table.fields if field.kind == "time")
    if options.time_format and not any(fits_format(text, options.time_format) for text in times):
        message = f"{table.source}: no column fits the time format {options.time_format!r}."
        raise TableError(message, hint="Check --time-format.")


def _with_timeline(table: Table, lines: pl.Series, options: ReadOptions) -> Table:
    timeline, fields = find_timeline(table, lines, options, table.assets), []
    for field in table.fields:
        used = timeline and field.name in timeline.columns
        if timeline and timeline.is_counter and options.has_lags:  # It may still be an input.
            used = False
        if used and why_not_an_input(field) is not NotAnInput.TIME_PART:
            field = replace(field, role="time")
        fields.append(replace(field, unit=None) if field.kind == "time" else field)
    if timeline and not timeline.fault and (fault := timeline.join_fault):
        # Whoever shows a note puts the source before it.
        table.notes.append(fault.with_hint().removeprefix(table.source).lstrip(":, "))
    return replace(table, fields=fields, timeline=timeline)
