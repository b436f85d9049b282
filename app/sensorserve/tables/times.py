"""Recognises timestamps, and puts rows in time order."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import dateutil.parser
import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.tables.cells import CLOCK, DATE
from sensorserve.tables.table import Table, TableError

ORDERS = ("dmy", "mdy", "ymd")
_TIMESTAMP = rf"(?i)^(?P<date>{DATE})?[t, ]*(?:{CLOCK})?$"
_TIME_NAME = re.compile(
    r"(?i)(?:^|[\W_])(?:date|time|datetime|timestamp|epoch|ts|datum|zeit)(?:$|[\W_])"
)
_EPOCH = date(1970, 1, 1)

Seconds = NDArray[np.float64]  # Since 1970, with NaN where a row has no timestamp.


@dataclass(frozen=True)
class Timeline:
    order: NDArray[np.intp]  # The rows of all the tables, earliest first.
    seconds: Seconds | None  # In that order; None if the dates are absent or uncertain.


def holds_timestamps(text: pl.Series) -> bool:
    sample = text.drop_nulls().head(200)
    return 2 * sample.str.contains(_TIMESTAMP).sum() > len(sample)


def counts_time(name: str, values: pl.Series) -> bool:
    """Returns whether a numeric column is a clock: it is named like one and runs one way.

    It may hold Unix time, Excel dates, dates such as 20240131, or elapsed time.
    """
    if not _TIME_NAME.search(name):
        return False
    steps = values.drop_nulls().diff().drop_nulls()
    steps = steps.filter(steps != 0)
    return len(steps) > 1 and max((steps > 0).sum(), (steps < 0).sum()) >= 0.98 * len(steps)


def timeline(tables: Sequence[Table], date_order: str | None) -> Timeline:
    """Returns the order that sorts all the tables' rows by time, and their times in that order.

    Without dates in every table, the rows are taken to be in time order already.
    """
    candidates = [_times_by_date_order(table, date_order) for table in tables]
    if not all(candidates):
        return Timeline(np.arange(sum(table.rows for table in tables)), None)
    shared = [order for order in ORDERS if all(order in each for each in candidates)]
    choices = [[each[order] for each in candidates] for order in shared] or [
        [list(each.values())[i] for each in candidates] for i in (0, -1)
    ]
    choices = [choice for choice in choices if all(map(_is_ordered, choice))] or choices
    # A row without a timestamp stays beside its neighbour.
    joined = [
        np.concatenate([pl.Series(s).fill_nan(None).forward_fill().backward_fill() for s in choice])
        for choice in choices
    ]
    orders = [np.argsort(seconds, kind="stable") for seconds in joined]
    if any(not np.array_equal(order, orders[0]) for order in orders):
        raise TableError(
            f"The dates in {tables[0].source} could have the day or the month first, and the order "
            "of the rows depends on which. Give --date-order dmy, mdy or ymd."
        )
    certain = all(np.array_equal(seconds, joined[0]) for seconds in joined)
    return Timeline(orders[0], joined[0][orders[0]] if certain else None)


def time_of_day(text: pl.Series) -> Seconds | None:
    """Returns the seconds since midnight, or None if the timestamps also have dates."""
    parts = text.str.extract_groups(_TIMESTAMP).struct.unnest()
    if parts["date"].count():
        return None
    return np.where(parts["hour"].is_null().to_numpy(), np.nan, _seconds_of_day(parts))


def _is_ordered(seconds: Seconds) -> bool:
    steps = np.diff(seconds[~np.isnan(seconds)])
    return bool((steps >= -3600).all() or (steps <= 3600).all())  # The clocks may change.


def _times_by_date_order(table: Table, date_order: str | None) -> dict[str, Seconds]:
    """Returns the rows' times under each order of day, month and year that fits every date."""
    parts = [
        each.values.str.extract_groups(_TIMESTAMP).struct.unnest()
        for each in table.fields
        if each.kind == "time"
    ]
    dated = next((each for each in parts if each["date"].count()), None)
    if dated is None:
        return {}
    timed = next((each for each in (dated, *parts) if each["hour"].count()), dated)
    clock, texts = _seconds_of_day(timed), dated["date"].drop_nulls().unique().to_list()
    days = {order: {text: _days_since_epoch(text, order) for text in texts} for order in ORDERS}
    if date_order:
        days = dict.fromkeys(ORDERS, days[date_order])
    elif all(re.fullmatch(r"\d\d?\.\d\d?\.\d+", text) for text in texts):
        days = dict.fromkeys(ORDERS, days["dmy"])  # No one writes the month first with dots.
    elif all(re.fullmatch(r"\d\d?/\d\d?/\d+", text) for text in texts):
        days["ymd"] = dict.fromkeys(texts)  # Nor a short year first with slashes.
    valid = {order: found for order, found in days.items() if None not in found.values()}
    if not valid:
        best = min(days.values(), key=lambda found: list(found.values()).count(None))
        wrong = min(text for text, day in best.items() if day is None)
        raise TableError(
            f"{table.source}: {wrong!r} is not a date in the same order as the others. "
            "Correct it, or check --date-order."
        )
    return {
        order: dated["date"].replace_strict(found, return_dtype=pl.Float64).to_numpy() * 86400
        + clock
        for order, found in valid.items()
    }


def _days_since_epoch(text: str, order: str) -> int | None:
    with contextlib.suppress(ValueError, OverflowError):
        numbers = re.split(r"[-/.]", text)
        if not all(map(str.isdigit, numbers)):
            english = re.sub(r"(?i)mär\w*|mai|okt\w*|dez\w*", _in_english, text)
            return (dateutil.parser.parse(english).date() - _EPOCH).days
        part = dict(zip("ymd" if len(numbers[0]) == 4 else order, map(int, numbers), strict=True))
        year = part["y"] + (0 if part["y"] > 99 else 2000 if part["y"] < 70 else 1900)
        return (date(year, part["m"], part["d"]) - _EPOCH).days
    return None


def _in_english(month: re.Match[str]) -> str:
    return {"mär": "mar", "mai": "may", "okt": "oct", "dez": "dec"}[month[0][:3].lower()]


def _seconds_of_day(parts: pl.DataFrame) -> Seconds:
    def number(text: pl.Expr) -> pl.Expr:
        return text.str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)

    hour, half = number(pl.col("hour")), pl.col("half").str.to_lowercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "p"))
    zone = pl.col("zone").str.replace(":", "")
    offset = number(zone.str.slice(1, 2)) * 3600 + number(zone.str.slice(3)) * 60
    offset = pl.when(zone.str.starts_with("-")).then(-offset).otherwise(offset)
    total = hour * 3600 + number(pl.col("minute")) * 60 + number(pl.col("second")) - offset
    return parts.select(total).to_series().to_numpy()
