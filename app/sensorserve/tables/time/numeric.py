"""Recognises columns of numbers that hold times, and converts them to seconds."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from sensorserve.tables.time.names import (
    CLOCK_IN_NAME,
    is_named_time,
    is_sample_id,
    is_sample_timestamp,
    may_name_time,
)
from sensorserve.tables.time.timestamps import DAY, Seconds

_DATE_DIGITS = 8, 10, 12, 14  # From 20240131 to 20240131235959.
_UNIX_SECONDS = 3e8, 2.6e9  # 1979 to 2052.
_EXCEL_DAYS, _EXCEL_1970 = (32874, 54789), 25569  # 1990 to 2050.
DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")


def is_numeric_time(name: str, values: pl.Series) -> bool:
    """Returns whether a column is named like a clock, and is monotonic or holds dates."""
    is_dated = is_named_time(name) or (is_sample_timestamp(name) and not is_sample_id(name))
    if is_dated and parse_numeric_dates(values.drop_nulls().head(1000)):
        return True
    if may_name_time(name) and values.count() and values.is_between(1e9, _UNIX_SECONDS[1]).all():
        return True
    if not CLOCK_IN_NAME.search(name):
        return False
    return is_monotonic(values) or (is_named_time(name) and _counts_up_again(values))


def is_monotonic(values: pl.Series, assets: pl.Series | None = None) -> bool:
    """Returns whether each asset's numbers nearly always rise, or nearly always fall."""
    rows = values.to_frame("value").with_columns(asset=0 if assets is None else assets)
    steps = rows.drop_nulls("value").select(pl.col("value").diff().over("asset")).to_series()
    steps = steps.filter(steps != 0)
    return len(steps) > 1 and max((steps > 0).sum(), (steps < 0).sum()) >= 0.98 * len(steps)


def _counts_up_again(values: pl.Series) -> bool:
    """Returns whether the numbers move by one step in most rows, as a clock that restarts does."""
    steps = np.diff(values.drop_nulls().to_numpy())
    if len(steps := steps[steps != 0]) < 3:
        return False
    usual = np.quantile(steps, 0.5, method="nearest")
    return bool(np.mean(np.abs(steps / usual - 1) <= 0.1) >= 2 / 3)


def parse_numeric_dates(values: pl.Series) -> tuple[Seconds, bool] | None:
    """Reads 20240131, Unix time or Excel's dates. Returns the times, and whether they are UTC."""
    numbers = values.to_numpy()
    if not values.count():
        return None
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    if 19 <= low / 10 ** ((digits := len(f"{low:.0f}")) - 2) < 21 and digits in _DATE_DIGITS:
        text = values.cast(pl.Int64, strict=False).cast(pl.String).str.pad_end(14, "0")
        dates = text.str.to_datetime("%Y%m%d%H%M%S", time_unit="ms", strict=False)
        if dates.count() == values.count() and (values == values.floor()).all():
            return dates.dt.epoch("s").cast(pl.Float64).to_numpy(), False
    for scale in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS[0] <= low / scale and high / scale <= _UNIX_SECONDS[1]:
            return numbers / scale, True
    if _EXCEL_DAYS[0] <= low and high <= _EXCEL_DAYS[1]:
        seconds = (numbers - _EXCEL_1970) * DAY
        is_whole = np.nanmax(np.abs(seconds - seconds.round())) < 0.05  # To six decimals of a day.
        return seconds.round(0 if is_whole else 3), False
    return None


def dates_of_parts(parts: Sequence[pl.Series]) -> Seconds | None:
    """Joins a year, a month, a day and perhaps a clock. Returns None if any row is no date."""
    year, month, day = (part.cast(pl.Int64, strict=False).cast(pl.String) for part in parts[:3])
    text = year + "-" + month + "-" + day
    days = text.str.to_date("%Y-%m-%d", strict=False)
    clock = clock_of_parts(parts[3:])
    if clock is None or days.count() < text.count():
        return None
    return days.dt.epoch("s").to_numpy() + clock if (parts[0] >= 1000).all() else None


def clock_of_digits(values: pl.Series) -> Seconds | None:
    """Reads a time of day that is written as an hour, as 1830 or as 183000."""
    if not values.count() or not ((values >= 0) & (values == values.floor())).all():
        return None
    high = np.nanmax(values.to_numpy())
    if 24 < high < 100 or high > 240000:
        return None
    digits = values * (10000 if high <= 24 else 100 if high <= 2400 else 1)
    parts = [digits // 10000, digits // 100 % 100, digits % 100]
    return np.asarray(clock_of_parts(parts)) if all((p < 60).all() for p in parts) else None


def clock_of_parts(parts: Sequence[pl.Series]) -> Seconds | float | None:
    """Joins hours, minutes and seconds. Returns None if they are out of range."""
    if not all(p.is_between(0, most).all() for p, most in zip(parts, (24, 60, 61), strict=False)):
        return None
    return sum((part.to_numpy() * 60.0 ** (2 - i) for i, part in enumerate(parts)), 0.0)
