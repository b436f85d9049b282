"""Finds the rows that --where and --exclude-period remove."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from sensorserve.common.arrays import Mask
from sensorserve.common.conditions import Condition
from sensorserve.tables.columns.time_columns import find_timeline
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.select.where import rows_meeting
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.timeline import Timeline, exact_times
from sensorserve.tables.time.timestamps import parse_timestamps


@dataclass(frozen=True)
class Removal:
    """The rows that one filter removes. An earlier filter may remove some of them too."""

    flag: str
    rows: Mask
    undecided: Mask  # Among them, those with a missing value or time.


def where(table: Table, condition: Condition) -> Removal:
    """Removes the rows that fail a condition, or lack a value that it needs."""
    verdict = rows_meeting(condition, table)
    failed = ~verdict.fill_null(False).to_numpy()
    return Removal(f"--where {condition.text!r}", failed, verdict.is_null().to_numpy())


def exclude_period(table: Table, period: str, options: ReadOptions) -> Removal:
    """Removes the rows in FROM..TO, both included. Either may be absent; a bare TO is a day."""
    start, dots, end = (part.strip() for part in period.partition(".."))
    if not dots or not (start or end):
        raise TableError(f"The period {period!r} is not FROM..TO, such as 2025-03-01..2025-03-04.")
    timeline = dated_timeline(table, "Excluding a period")
    (seconds,) = exact_times([timeline])
    first = _parse_bound(start, timeline, options, last=False) if start else -np.inf
    last = _parse_bound(end, timeline, options, last=True) if end else np.inf
    if last < first:
        raise TableError(f"The period {period!r} ends before it starts.")
    outside = (seconds < first) | (seconds > last)
    return Removal(f"--exclude-period {period}", ~outside, np.isnan(seconds))


def apply_removals(removals: Sequence[Removal], rows: int) -> tuple[Mask, list[str]]:
    """Returns the kept rows, and a note for each filter that counts the rows it removed first."""
    kept, notes = np.ones(rows, bool), []
    for removal in removals:
        note = f"{removal.flag} removed {(kept & removal.rows).sum():,} rows"
        undecided = (kept & removal.undecided).sum()
        notes.append(note + (f", {undecided:,} of them for a missing value." if undecided else "."))
        kept &= ~removal.rows
    if not kept.any():
        raise TableError(" ".join(["Nothing is left.", *notes]))
    return kept, notes


def dated_timeline(table: Table, purpose: str) -> Timeline:
    """Returns the table's timeline, or refuses a table that has no dates for this purpose."""
    if table.timeline is None or table.timeline.kind != "dates":
        raise TableError(
            f"{purpose} needs dates, and {table.source} has none.",
            hint="If it has, give --time-column, and perhaps --time-format.",
        )
    return table.timeline


def _parse_bound(text: str, data: Timeline, options: ReadOptions, *, last: bool) -> float:
    """Parses one end of a period. With no zone, it is in --time-zone or else in the files' zone."""
    options = ReadOptions(date_order=options.date_order, time_zone=options.time_zone)
    end_of_day = last and parse_timestamps(pl.Series([text])).clock is None
    values = pl.Series([f"{text} 23:59:59.999999" if end_of_day else text])
    table = Table("--exclude-period", [Field(name="", header="", kind="time", values=values)], [])
    timeline = find_timeline(table, pl.Series([1]), options)
    if timeline is None or timeline.kind != "dates" or timeline.join_fault:
        raise TableError(
            f"{table.source}: {text!r} is not a date and time such as 2025-03-01 06:00."
        )
    if data.offset is not None and not timeline.zoned:
        return float(exact_times([timeline])[0][0] - data.offset)
    exact_times([timeline, data.take(np.arange(0))])  # It refuses if only one has a zone.
    return float(exact_times([timeline])[0][0])
