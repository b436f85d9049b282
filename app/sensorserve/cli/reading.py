"""Defines the flags that say how to read a file, for every command that reads one."""

import codecs
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import BadParameter, Option

from sensorserve.cli.options import flag_group, panel_flag
from sensorserve.common.durations import parse_duration
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, column_value_pairs, is_zone

if TYPE_CHECKING:
    from sensorserve.model.card import ModelCard
    from sensorserve.tables.table import Table

log = logging.getLogger(__name__)

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}
_Text = str | None
_Texts = list[str] | None
_DateOrder = Literal["dmy", "mdy", "ymd"]
_BadCells = Literal["refuse", "missing"]
_flag = partial(panel_flag, "Reading the file")
_time_flag = partial(panel_flag, "Times and tags")


def _parse_units(pairs: list[str] | None) -> dict[str, str]:
    units = {}
    for pair in pairs or []:
        column, _, unit = pair.rpartition("=")
        if not column:
            raise BadParameter(f"{pair!r} is not COLUMN=UNIT", param_hint="--unit")
        units[column] = unit
    return units


def duration_flag(text: str | None, flag: str, *, zero: bool = True) -> float | None:
    """Returns a flag's duration in seconds, or raises a usage error that names the flag."""
    try:
        seconds = None if text is None else parse_duration(text)
    except ValueError as error:
        raise BadParameter(str(error), param_hint=flag) from None
    if seconds == 0 and not zero:
        raise BadParameter("it must be above 0", param_hint=flag)
    return seconds


def _parse_lifetimes(texts: list[str] | None) -> dict[str, float]:
    """Returns each tag's --stale-after in seconds. That of all other tags is under ""."""
    lifetimes = {}
    for text in texts or []:
        tag, _, time = text.rpartition("=")
        lifetimes[tag] = math.inf if time == "never" else duration_flag(time, "--stale-after") or 0
    return lifetimes


def parse_read_options(
    missing: Annotated[
        _Texts,
        _flag(
            "A value that means no reading: -200, or Temp=0 for one column. "
            "With none, suspected sentinels are real. Repeatable.",
            "[COLUMN=]VALUE",
        ),
    ] = None,
    unit: Annotated[_Texts, _flag("A column's unit. Repeatable.", "COLUMN=UNIT")] = None,
    delimiter: Annotated[_Text, _flag("One character, tab or space.", "CHAR")] = None,
    decimal: Annotated[_Text, _flag("The decimal mark: . or ,", "MARK")] = None,
    header_line: Annotated[int | None, _flag("The header's line; 0 for none.", "N", min=0)] = None,
    encoding: Annotated[_Text, _flag("Such as cp1250 or shift_jis.", "NAME")] = None,
    sheet: Annotated[_Text, _flag("The workbook's sheet.", "NAME")] = None,
    skip_lines: Annotated[int, _flag("Lines to skip at the start.", "N", min=0, max=10**9)] = 0,
    bad_cells: Annotated[
        _BadCells, _flag("What to do with a cell that is nearly a number or a date.")
    ] = "refuse",
    ignore: Annotated[_Texts, _flag("A column or tag to leave out. Repeatable.", "COLUMN")] = None,
    asset_column: Annotated[_Text, _flag("The column that names the asset.", "COLUMN")] = None,
    one_asset: Annotated[
        bool,
        Option("--one-asset", help="All rows are one asset's.", rich_help_panel="Reading the file"),
    ] = False,
    date_order: Annotated[_DateOrder | None, _flag("How to read 01/02/03.")] = None,
    time_column: Annotated[
        _Texts, _time_flag("The rows' time. Repeat it for a date and a clock.", "COLUMN")
    ] = None,
    time_format: Annotated[_Text, _time_flag("Such as '%d.%m.%Y %H:%M'.", "FORMAT")] = None,
    time_zone: Annotated[
        _Text, _time_flag("For times with no zone: Europe/Berlin, UTC or +01:00.", "ZONE")
    ] = None,
    every: Annotated[_Text, _time_flag("Resample to this period, such as 1m.", "TIME")] = None,
    stale_after: Annotated[
        _Texts,
        _time_flag(
            "How long a resampled value holds: 10m, or Ratio=never for one tag. Repeatable.",
            "[TAG=]TIME",
        ),
    ] = None,
    tag_column: Annotated[_Texts, _time_flag("A long export's tag. Repeatable.", "COLUMN")] = None,
    value_column: Annotated[_Text, _time_flag("A long export's value.", "COLUMN")] = None,
    good_quality: Annotated[_Texts, _time_flag("A good quality code. Repeatable.", "CODE")] = None,
) -> ReadOptions:
    """Checks the file-reading flags, and returns them as ReadOptions."""
    if delimiter is not None:
        delimiter = _DELIMITERS.get(delimiter, delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
            raise BadParameter("give one ASCII character, tab or space", param_hint="--delimiter")
    if one_asset and asset_column:
        raise BadParameter("it contradicts --asset-column", param_hint="--one-asset")
    if decimal not in (None, ".", ","):
        raise BadParameter("give . or ,", param_hint="--decimal")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise BadParameter(f"{encoding!r} is not known", param_hint="--encoding") from None
    if time_zone is not None and not is_zone(time_zone):
        raise BadParameter("give one like Europe/Berlin, UTC or +01:00", param_hint="--time-zone")
    if time_format is not None:
        from sensorserve.tables.time.timestamps import time_format_problem

        if problem := time_format_problem(time_format):
            raise BadParameter(problem, param_hint="--time-format")
    lifetimes = _parse_lifetimes(stale_after)
    return ReadOptions(
        missing=tuple(missing or ()),
        units=_parse_units(unit),
        delimiter=delimiter,
        decimal=decimal,
        header_line=header_line,
        encoding=encoding and codecs.lookup(encoding).name,
        sheet=sheet,
        skip_lines=skip_lines,
        bad_cells_missing=bad_cells == "missing",
        ignore=tuple(ignore or ()),
        asset_column=asset_column,
        one_asset=one_asset,
        date_order=date_order,
        time_columns=tuple(dict.fromkeys(time_column or ())),
        time_format=time_format,
        time_zone=time_zone,
        every=duration_flag(every, "--every", zero=False),
        stale_after=lifetimes.pop("", None),
        stale_after_by_tag=lifetimes,
        tag_columns=tuple(dict.fromkeys(tag_column or ())),
        value_column=value_column,
        good_quality=tuple(good_quality or ()),
    )


reads_files = flag_group("options", parse_read_options)


def for_models(options: ReadOptions, *cards: "ModelCard") -> ReadOptions:
    """Returns the options with these versions' columns, so that discrete ones are read exactly."""
    columns = [column for card in cards for column in card.inputs + card.outputs]
    categories: dict[str, list[str]] = {}
    for column in columns:
        if column.labels:
            categories[column.name] = [*{*categories.get(column.name, ()), *column.labels}]
    inputs = {column.name for card in cards for column in card.inputs}
    return replace(
        options,
        model_outputs=tuple(column.name for column in columns if column.name not in inputs),
        model_columns=tuple(column.name for column in columns),
        categories=categories,
        whole_numbers=tuple(column.name for column in columns if column.type == "integer"),
        steady=tuple(column.name for card in cards for column in card.inputs if column.steady),
    )


def read_files(paths: Sequence[Path], options: ReadOptions) -> "list[Table]":
    """Reads the files, logs their notes, and checks the columns that the flags name."""
    tables = read_and_log(paths, options)
    check_named_columns(tables, options)
    return tables


def read_and_log(
    paths: Sequence[Path], options: ReadOptions, *, hold: bool = True
) -> "list[Table]":
    """Reads the files as `read_tables` does, and logs their notes."""
    from sensorserve.tables.read import read_tables

    resolved = [path.resolve() for path in paths]
    if repeated := [path for path in paths if resolved.count(path.resolve()) > 1]:
        raise TableError(f"{repeated[0]} is given twice.")
    tables = read_tables(paths, options, hold=hold)
    for table in tables:
        for note in table.notes:
            log.info("%s: %s", table.source, note)
    return tables


def check_named_columns(tables: "Sequence[Table]", options: ReadOptions) -> None:
    """Refuses a --unit, --ignore, --stale-after or --missing whose column is in no file."""
    for name in (*options.units, *options.ignore, *options.stale_after_by_tag):
        if not any(table.get(name) or name.casefold() in table.file_columns for table in tables):
            tables[0].find(name)  # It raises, with the nearest name.
    words = {word for table in tables for field in table.fields for word in field.missing_words}
    for text in options.missing:
        names = [] if text in words else [name for name, _ in column_value_pairs(text)]
        if names and not any(table.get(name) for table in tables for name in names):
            try:
                tables[0].find(names[-1])
            except TableError as error:
                raise TableError(f"--missing {text}: {error}", hint=error.hint) from error
