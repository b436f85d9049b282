"""Keeps files apart whose times cannot be compared, so that no run of rows mixes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from sensorserve.common.arrays import Indices, Mask
from sensorserve.tables.table import Table, rows_by_asset, steps_within_assets
from sensorserve.tables.time.periods import median_step
from sensorserve.tables.time.timeline import possible_times
from sensorserve.tables.time.timestamps import Seconds


@dataclass(frozen=True)
class Clocks:
    """For each row of several files, the clock that it is on and its time there."""

    which: Indices
    times: Seconds  # NaN for a lab's sample, which follows no other row.
    in_seconds: Mask  # The other rows' times are in periods.

    def take(self, rows: Indices) -> "Clocks":
        """Returns the clocks of only these rows, in this order."""
        return Clocks(self.which[rows], self.times[rows], self.in_seconds[rows])

    def split(self, rows: Indices) -> list[Indices]:
        """Divides the rows by their clock, and keeps their order on each."""
        rows = rows[self.which[rows].argsort(kind="stable")]
        return np.split(rows, np.flatnonzero(np.diff(self.which[rows])) + 1)


def separate_clocks(tables: Sequence[Table]) -> Clocks | None:
    """Returns the clocks of the tables' rows, or None if they share one or a date is ambiguous."""
    exports = [is_export_of_lab_values(table) for table in tables]
    exports = [False] * len(tables) if all(exports) else exports
    timelines = [table.timeline for table in tables if table.timeline]
    if len(timelines) == len(tables) and len({timeline.kind for timeline in timelines}) == 1:
        keys = [2 if export else int(t.zoned) for t, export in zip(timelines, exports, strict=True)]
    else:
        keys = list(range(len(tables)))
    if len(set(keys)) == 1:
        return None
    choice, *others = possible_times(timelines) if timelines else [[]]
    if others:
        return None
    seconds, times, in_seconds = iter(choice), [], []
    for table, export in zip(tables, exports, strict=True):
        timeline = table.timeline
        own = fill_missing_times(next(seconds)) if timeline else count_rows(table)
        if timeline and not timeline.is_in_seconds:
            steps = steps_within_assets(table, own)
            own = own / (median_step(steps) if steps.any() else 1)
        times.append(np.full(table.rows, np.nan) if export else own)
        in_seconds.append(bool(timeline and timeline.is_in_seconds and not export))
    counts = [table.rows for table in tables]
    return Clocks(np.repeat(keys, counts), np.concatenate(times), np.repeat(in_seconds, counts))


def is_export_of_lab_values(table: Table) -> bool:
    """Returns whether the service wrote it, with each value beside the readings that it is for."""
    return [field.name for field in table.fields[:3]] == ["time", "asset", "id"]


def count_rows(table: Table) -> Seconds:
    """Returns each row's position among its asset's rows, as the clock of a table with none."""
    clock = np.empty(table.rows)
    for rows in rows_by_asset(table).values():
        clock[rows] = np.arange(len(rows))
    return clock


def fill_missing_times(seconds: Seconds) -> Seconds:
    """Gives a row without a time its neighbour's, so that sorting keeps the two together."""
    return pl.Series(seconds, nan_to_null=True).forward_fill().backward_fill().to_numpy()
