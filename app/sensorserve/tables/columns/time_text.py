"""Rewrites loggers' own forms of a timestamp as plain ones, and refuses those that stay unread."""

import re
from dataclasses import replace
from itertools import pairwise

import polars as pl

from sensorserve.tables.columns.roles import is_remark
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import NUMBER
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time import names
from sensorserve.tables.time.timeline import Timeline
from sensorserve.tables.time.timestamps import are_timestamps

_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
_DIGITS_DATE = r"((?:19|20)\d\d)([01]\d)(\d\d)"
_HOURS = r"^(\d\d?:\d\d) ?- ?\d\d?:\d\d$"  # As in an hourly report.
_REWRITES = {
    r"""^(?:="|'|L?DT#)|"$| Uhr$| \([A-Za-z ]+\)$""": "",  # Spreadsheets, PLCs and JavaScript.
    r" (?:@|at) ": " ",
    r"([+-]\d{4}) [A-Z]+$": "$1",  # Go repeats the zone.
    r"^(\d{4})[:年](\d\d?)[:月](\d\d?)日?": "$1-$2-$3",
    rf"^{_DIGITS_DATE}[:T_ -](\d\d):?(\d\d):?(\d\d)": "$1-$2-$3 $4:$5:$6",
    rf"^{_DIGITS_DATE}[:T_ ](\d\d):?(\d\d)": "$1-$2-$3 $4:$5",
    r"^(\d{4}-\d\d-\d\d)[T_ -](\d\d)-(\d\d)-(\d\d)": "$1 $2:$3:$4",
    r"^(\d{4}-\d\d)$": "$1-01",
    rf"^({_CLOCK}(?: ?[AP]M)?),? (\S+\d)$": "$2 $1",
    rf"^[A-Za-z]{{3}} ([A-Za-z]{{3}} +\d\d?) ({_CLOCK}(?: [A-Z]+)?) (\d{{4}})$": "$1 $3 $2",
    r"^([A-Za-z]{3,9})[- ](\d{4})$": "1 $1 $2",
    _HOURS: "$1",
    rf"^(\S+ {_CLOCK}) - \S+ {_CLOCK}$": "$1",  # An interval, by its start.
}
_HAS_YEAR_AND_CLOCK = re.compile(r"(?=.*(?<!\d)(?:19|20)\d\d(?!\d)).*\d:\d\d")
_TWO_PARTS = r"(?i)\d\D+\d|^(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W\d"
_FILE_NAME = re.compile(r"\.[A-Za-z]{3,4}$")
_SAMPLE_ROWS = 200


def with_plain_times(table: Table, options: ReadOptions) -> Table:
    """Returns the table with times such as 20240313:1800 as 2024-03-13 18:00.

    A column of AM and PM is added to the clock before it. It takes unparsed text.
    """
    fields = {field.name: field for field in table.fields}
    for field in table.fields:
        if _may_be_unread_time(field, table, options) or _holds_spans_of_hours(field):
            sample = _rewritten(field.values.drop_nulls().head(_SAMPLE_ROWS))
            if 2 * are_timestamps(sample).sum() > len(sample):
                fields[field.name] = replace(field, kind="time", values=_rewritten(field.values))
    for clock, half in pairwise(table.fields):
        is_pair = (clock.kind, half.kind) == ("time", "text")
        if is_pair and half.values.str.contains(r"(?i)^[ap]m$").all():
            values = clock.values.zip_with(
                clock.values.str.contains(r"(?i)m$") | half.values.is_null(),
                clock.values + " " + half.values,
            )
            if are_timestamps(values.drop_nulls().head(_SAMPLE_ROWS)).all():
                fields[clock.name] = replace(clock, values=values)
    return replace(table, fields=list(fields.values()))


def refuse_unread_time(
    table: Table, timeline: Timeline | None, options: ReadOptions, *, is_needed: bool = False
) -> None:
    """Raises TableError if a column of text looks like the time that the rows lack.

    Unless the time `is_needed`, the error offers to ignore the column.
    """
    if options.time_columns or (timeline and timeline.fault):
        return
    dated = timeline is not None and timeline.kind == "dates"
    if timeline and dated and not names.is_admin_timestamp(timeline.columns[0]):
        seconds = pl.Series(timeline.first_guess, nan_to_null=True)
        if 2 * seconds.n_unique() > len(seconds) or (seconds % 86400 != 0).any():
            return
    elif timeline and names.is_named_time(timeline.columns[0]) and timeline.kind == "elapsed":
        return
    for field in table.fields:
        if _may_be_unread_time(field, table, options) and field.values.n_unique() > 1:
            ignore = f", or give --ignore {field.name!r} if the rows come oldest first"
            raise TableError(
                f"{table.source}: {field.values.drop_nulls()[0][:40]!r} in {field.name!r} is not a "
                "known form of a date or time.",
                hint="Give its form with --time-format, such as '%d.%m.%Y %H:%M'"
                f"{'' if is_needed else ignore}.",
            )


def _may_be_unread_time(field: Field, table: Table, options: ReadOptions) -> bool:
    """Returns whether it is text with digits, and either its name or its text suggests a time."""
    if field.kind != "text" or field.role or field.discrete or field.values.dtype != pl.String:
        return False
    sample = field.values.head(10 * _SAMPLE_ROWS).drop_nulls().head(_SAMPLE_ROWS)
    if sample.is_empty() or len(sample[0]) > 80:
        return False
    if not (names.may_name_time(field.name) or names.is_sample_timestamp(field.name)):
        if not _HAS_YEAR_AND_CLOCK.match(sample[0]) or is_remark(field):
            return False
        if 2 * field.values.count() < table.rows or _FILE_NAME.search(sample[0]):
            return False
    elif not names.mentions_time(field.name) and not sample.str.contains(r"\d[:T]\d\d").any():
        return False  # As under "T" or "Sample".
    if any(table.get(name) is field for name in options.categories):
        return False
    is_number = sample.str.contains(rf"^{NUMBER}\s*\D*$") & ~sample.str.contains(r"\d \d{4}")
    is_time = sample.str.contains(_TWO_PARTS) & ~is_number
    return bool(2 * is_time.sum() > len(sample))


def _holds_spans_of_hours(field: Field) -> bool:
    """Returns whether it has spans such as 06:00-07:00, which only look like times with a zone."""
    if field.kind != "time":
        return False
    sample = field.values.drop_nulls().head(_SAMPLE_ROWS)
    return sample.str.contains(_HOURS).all() and sample.str.tail(5).n_unique() > 2


def _rewritten(text: pl.Series) -> pl.Series:
    cells = pl.first()
    for pattern, plain in _REWRITES.items():
        cells = cells.str.replace_all(pattern, plain)
    return text.to_frame().select(cells).to_series()
