"""Finds the runs of consecutive rows in a file, which a model's window must keep within."""

import logging

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.tables.table import Table, TableError
from sensorserve.tables.times import Seconds, counts_time, time_of_day

log = logging.getLogger(__name__)

_DAY = 86400
_GAP = 1.5  # Times the usual step.


def other_clock(table: Table) -> Seconds | None:
    """Returns times in some unit for a table whose dates gave none, or None if it has no clock."""
    for field in table.fields:
        if field.kind == "number" and counts_time(field.name, field.values):
            return _filled(field.values)
    for field in table.fields:
        if field.kind == "time":
            if (seconds := time_of_day(field.values)) is None:
                raise TableError(
                    f"The dates in {table.source} do not say where its gaps are. Give every file "
                    "dates, and --date-order dmy, mdy or ymd."
                )
            return np.unwrap(_filled(pl.Series(seconds)), period=_DAY)
    log.warning("%s has no timestamps, so its rows are taken to be consecutive.", table.source)
    return None


def _filled(times: pl.Series) -> Seconds:
    """Lets a row without a time stay beside its neighbour."""
    return times.fill_nan(None).forward_fill().backward_fill().to_numpy()


def consecutive_runs(source: str, rows: int, seconds: Seconds | None) -> list[slice]:
    """Splits rows that are in time order at each gap. Without times they are one run."""
    steps: NDArray[np.float64] = np.diff(seconds) if seconds is not None else np.empty(0)
    if not len(steps):
        return [slice(0, rows)]
    if (usual := np.median(steps)) == 0:
        raise TableError(
            f"Most rows of {source} share their timestamp with another. "
            "A model with a window needs one row for each time: give each asset its own file."
        )
    starts = [0, *(np.flatnonzero((steps > _GAP * usual) | (steps == 0)) + 1).tolist(), rows]
    return [slice(starts[i], starts[i + 1]) for i in range(len(starts) - 1)]
