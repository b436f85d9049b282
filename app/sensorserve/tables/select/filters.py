"""Leaves out the rows that --where and --exclude-period name."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from sensorserve.common.arrays import Mask
from sensorserve.common.conditions import Condition
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.select.where import rows_meeting
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.detect import find_timeline
from sensorserve.tables.time.timeline import Timeline, exact_times
from sensorserve.tables.time.timestamps import parse_timestamps


@dataclass(frozen=True)
class Removal:
    """The rows that one filter removes. An earlier filter may remove some of them too."""

    flag: str
    rows: Mask
    undecided: Mask  # Among them, those with a missing value or time.


def where(table: Table, condition: Condition) -> Removal:
    verdict = rows_meeting(condition, table)
    failed = ~verdict.fill_null(False).to_numpy()
    return Removal(f"--where {condition.text!r}", failed, verdict.is_null().to_numpy())


def exclude_period(table: Table, period: str, options: ReadOptions) -> Removal:
    """Both ends are in the period, and either may be absent. A bare date ends with its day."""
    start, dots, end = (each.strip() for each in period.partition(".."))
    if not dots or not (start or end):
        raise TableError(
            f"--exclude-period {period!r} is not FROM..TO, as 2025-03-01..2025-03-04 is."
        )
    timeline = dated_timeline(table, "--exclude-period")
    (seconds,) = exact_times([timeline])
    first = _moment(start, timeline, options, last=False) if start else -np.inf
    last = _moment(end, timeline, options, last=True) if end else np.inf
    if last < first:
        raise TableError(f"--exclude-period {period!r} ends before it starts.")
    outside = (seconds < first) | (seconds > last)
    return Removal(f"--exclude-period {period}", ~outside, np.isnan(seconds))


def describe(removals: Sequence[Removal], rows: int) -> tuple[Mask, list[str]]:
    """Returns the kept rows, and a note for each filter on those that it was first to remove."""
    kept, notes = np.ones(rows, bool), []
    for each in removals:
        note = f"{each.flag} removed {(kept & each.rows).sum():,} rows"
        undecided = (kept & each.undecided).sum()
        notes.append(note + (f", {undecided:,} of them for a missing value." if undecided else "."))
        kept &= ~each.rows
    if not kept.any():
        raise TableError(" ".join(["Nothing is left.", *notes]))
    return kept, notes


def dated_timeline(table: Table, flag: str) -> Timeline:
    if table.timeline is None or table.timeline.kind != "dates":
        raise TableError(
            f"{flag} needs dates, and {table.source} has none. If it does, give --time-column, "
            "and perhaps --time-format."
        )
    return table.timeline


def _moment(text: str, data: Timeline, options: ReadOptions, *, last: bool) -> float:
    """A time with no zone is in --time-zone, or else as the files write theirs."""
    source, own = (
        "--exclude-period",
        ReadOptions(date_order=options.date_order, time_zone=options.time_zone),
    )
    if last and parse_timestamps(pl.Series([text])).clock is None:
        text += " 23:59:59.999999"
    field = Field(name="", header="", unit=None, kind="time", values=pl.Series([text]))
    timeline = find_timeline(Table(source, [field], []), pl.Series([1]), own)
    if timeline is None or timeline.kind != "dates" or timeline.doubt:
        shown = text.removesuffix(" 23:59:59.999999")
        raise TableError(f"{source}: {shown!r} is not a date and time such as 2025-03-01 06:00.")
    if data.offset is not None and not timeline.zoned:
        return float(exact_times([timeline])[0][0] - data.offset)
    exact_times([timeline, data.take(np.arange(0))])  # It refuses if only one has a zone.
    return float(exact_times([timeline])[0][0])
