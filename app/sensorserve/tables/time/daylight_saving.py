"""Turns local times into UTC, and keeps the hour that repeats each autumn in order."""

from typing import Literal

import numpy as np
import polars as pl

from sensorserve.common.arrays import Indices
from sensorserve.tables.time.timestamps import DAY, Seconds

_MONTHS = 4, 10, 11  # In either hemisphere.
_HOUR = 3600


def to_utc(local: Seconds, zone: str, series: pl.Series | None) -> Seconds:
    """Gives NaN for a time that the clocks skipped. `series` labels rows that belong together.

    The order of the rows tells which pass of a repeated hour a time is in. Where it does not,
    the second is taken, so that no value is known before it was measured.
    """
    naive = (
        (pl.Series(local, nan_to_null=True) * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
    )

    def convert(times: pl.Series, which: Literal["earliest", "latest"]) -> Seconds:
        zoned = times.dt.replace_time_zone(zone, ambiguous=which, non_existent="null")
        return np.asarray(zoned.dt.epoch("us").to_numpy() / 1e6)

    early, utc = convert(naive, "earliest"), convert(naive, "latest")
    repeated = np.flatnonzero(early < utc)
    for night in _nights(local, repeated, series):
        steps = np.diff(local[night])
        if len(back := np.flatnonzero(steps < 0 if (steps < 0).any() else steps == 0)) == 1:
            utc[night[: back[0] + 1]] = early[night[: back[0] + 1]]
    for night in _nights(local, repeated, None) if series is not None else ():
        # In a file that is in time order, the other tags place one that is seldom logged.
        back = np.flatnonzero(np.diff(local[night]) < 0)
        if len(back) == 1 and np.ptp(night) < len(night):
            utc[night[: back[0] + 1]] = early[night[: back[0] + 1]]
    return utc


def keep_repeated_hour_in_order(local: Seconds, series: pl.Series | None) -> Seconds:
    """Without a zone, puts the hour's second pass a millisecond apart after its first."""
    repeats = _repeated_hours(local, series)
    local = local.copy() if repeats else local
    for last, again in repeats:
        local[again] = last + 0.001 * np.arange(1, len(again) + 1)
    return local


def _repeated_hours(local: Seconds, series: pl.Series | None) -> list[tuple[float, Indices]]:
    """Returns the last time before each step back, and the rows that repeat, earliest first.

    That is a single step of up to an hour, early on a Sunday of a month in which clocks go back,
    in a series that is otherwise in order.
    """
    rows = np.flatnonzero((local - 3 * DAY) % (7 * DAY) < 4 * _HOUR)  # 1970 began on a Thursday.
    months = local[rows].astype("datetime64[s]").astype("datetime64[M]").astype(int) % 12 + 1
    found = []
    for night in _nights(local, rows[np.isin(months, _MONTHS)], series):
        steps = np.diff(local[night])
        if len(back := np.flatnonzero(steps <= 0)) == 1 and steps[back[0]] > -_HOUR:
            last, later = local[night[back[0]]], night[back[0] + 1 :]
            found.append((float(last), later[local[later] <= last]))
    return found


def _nights(local: Seconds, rows: Indices, series: pl.Series | None) -> list[Indices]:
    """Returns these rows by series and date, as they were logged, where the clock steps back.

    A series that is out of order anyway is left out.
    """
    frame = pl.DataFrame({"time": local}, nan_to_null=True).with_row_index("row")
    frame = frame.with_columns(series=0 if series is None else series)
    step = pl.col("time").diff()
    groups = frame[rows].group_by("series", night=pl.col("time") // DAY)
    nights = groups.agg("row", up=(step >= 0).any(), down=(step <= 0).any())
    if nights.is_empty():
        return []
    whole = frame.group_by("series").agg(up=(step > 0).sum(), down=(step < 0).sum())
    whole = whole.filter(
        pl.min_horizontal("up", "down") <= 1 + (pl.col("up") + pl.col("down")) // 100
    )
    whole = whole.select("series", backwards=pl.col("down") > pl.col("up"))
    nights = nights.join(whole, "series").filter(pl.when("backwards").then("up").otherwise("down"))
    return [
        np.array(each[::-1] if backwards else each)
        for each, backwards in nights.select("row", "backwards").iter_rows()
    ]
