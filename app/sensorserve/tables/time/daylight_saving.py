"""Turns local times into UTC, and keeps the hour that repeats each autumn in order."""

import numpy as np
import polars as pl

from sensorserve.common.arrays import Indices, Mask
from sensorserve.tables.time.timestamps import DAY, Seconds, to_datetimes

_MONTHS = 4, 10, 11  # When clocks go back, in either hemisphere.
HOUR = 3600
SQUEEZED_STEP = 0.001  # Seconds between the rows of a second pass that has no zone.


def to_utc(local: Seconds, zone: str, series: pl.Series | None) -> Seconds:
    """Converts local times to UTC. `series` labels each row's series.

    The order of the rows shows which pass of a repeated hour a time is in. Where it does not, the
    result is NaN, as it is for a time that the clocks skipped.
    """
    naive = to_datetimes(local).dt
    early, late = (
        naive.replace_time_zone(zone, ambiguous=which, non_existent="null").dt.epoch().to_numpy()
        / 1e6
        for which in ("earliest", "latest")
    )
    repeated, utc = np.flatnonzero(early < late), np.where(early < late, np.nan, late)

    def place(night: Indices, last_of_first_pass: int) -> None:
        first, second = np.split(night, [last_of_first_pass + 1])
        utc[first], utc[second] = early[first], late[second]

    for night in _nights(local, repeated, series):
        steps = np.diff(local[night])
        if len(back := np.flatnonzero(steps < 0 if (steps < 0).any() else steps == 0)) == 1:
            place(night, back[0])
    for night in _nights(local, repeated, None) if series is not None else ():
        # In a file that is in time order, the other tags place one that is seldom logged.
        back = np.flatnonzero(np.diff(local[night]) < 0)
        if len(back) == 1 and np.ptp(night) < len(night):
            place(night, back[0])
    return np.asarray(utc)


def is_skipped(local: Seconds, zone: str) -> Mask:
    """Returns which local times do not exist, since the clocks went forward."""
    zoned = to_datetimes(local).dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
    return np.asarray(zoned.is_null().to_numpy() & ~np.isnan(local))


def rows_that_may_repeat(local: Seconds) -> Indices:
    """Returns the times that are early on a Sunday, in a month in which clocks go back."""
    rows = np.flatnonzero((local - 3 * DAY) % (7 * DAY) < 4 * HOUR)  # 1970 began on a Thursday.
    months = local[rows].astype("datetime64[s]").astype("datetime64[M]").astype(int) % 12 + 1
    return np.asarray(rows[np.isin(months, _MONTHS)])


def keep_repeated_hour_in_order(
    local: Seconds, series: pl.Series | None
) -> tuple[Seconds, set[tuple[float, float]]]:
    """Moves the second pass of a repeated hour to just after its first, a millisecond apart.

    With no zone, the hour is known by a single step back of up to an hour, early on a Sunday of a
    month in which clocks go back, in a series that is otherwise in order. It also returns
    the spans of time that the moved rows are in.
    """
    ordered, spans = local.copy(), set()
    for night in _nights(local, rows_that_may_repeat(local), series):
        steps = np.diff(local[night])
        if len(back := np.flatnonzero(steps <= 0)) == 1 and steps[back[0]] > -HOUR:
            last, later = local[night[back[0]]], night[back[0] + 1 :]
            repeated = later[local[later] <= last]
            ordered[repeated] = last + SQUEEZED_STEP * np.arange(1, len(repeated) + 1)
            spans.add((float(last), float(ordered[repeated[-1]])))
    return ordered, spans


def _nights(local: Seconds, rows: Indices, series: pl.Series | None) -> list[Indices]:
    """Groups these rows by series and date, oldest first, for the dates whose clock steps back.

    A series that is out of order anyway is left out.
    """
    if not len(rows):
        return []
    frame = pl.DataFrame({"time": local}, nan_to_null=True).with_row_index("row")
    frame = frame.with_columns(series=0 if series is None else series)
    step = pl.col("time").diff()
    groups = frame[rows].group_by("series", night=pl.col("time") // DAY)
    nights = groups.agg("row", up=(step >= 0).any(), down=(step <= 0).any())
    if nights.is_empty():
        return []
    trends = frame.group_by("series").agg(up=(step > 0).sum(), down=(step < 0).sum())
    in_order = pl.min_horizontal("up", "down") <= 1 + pl.sum_horizontal("up", "down") // 100
    trends = trends.filter(in_order).select("series", backwards=pl.col("down") > pl.col("up"))
    nights = nights.join(trends, "series").filter(pl.when("backwards").then("up").otherwise("down"))
    oldest_first = pl.when("backwards").then(pl.col("row").list.reverse()).otherwise("row")
    return [np.array(night) for night in nights.select(oldest_first).to_series()]
