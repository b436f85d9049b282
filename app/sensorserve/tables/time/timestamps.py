"""Parses text as timestamps: the date by a table of formats, then the clock and the zone."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array

DAY = 86400
DATE_ORDERS = ("dmy", "mdy", "ymd")

Seconds = Float64Array  # With NaN where a row has none.


def _with_separators(*formats: str, separators: str = "-/.") -> list[str]:
    return [form.replace("-", separator) for form in formats for separator in separators]


# A date is tidied first: "_" stands for spaces, and for whatever is next to a month's name.
_ANY_ORDER = [
    *_with_separators("%Y-%m-%d", separators="-/._"),
    *("%d_%b_%Y", "%b_%d_%Y", "%Y_%b_%d", "%b_%d_%y"),
]
_DATE_FORMATS = {
    "dmy": [*_with_separators("%d-%m-%Y", "%d-%m-%y"), "%d_%m_%Y", "%d_%b_%y"],
    "mdy": [*_with_separators("%m-%d-%Y", "%m-%d-%y"), "%m_%d_%Y", "%d_%b_%y"],
    "ymd": [*_with_separators("%y-%m-%d"), "%y_%b_%d"],
}
# Rare enough to need --date-order: the month first with dots, or a short year first without dashes.
_ONLY_IF_ASKED = {"%m.%d.%Y", "%m.%d.%y", "%y/%m/%d", "%y.%m.%d", "%y_%b_%d"}
_ISO_FORMATS = [
    f"%Y-%m-%d{t}%H:%M{seconds}{zone}"
    for t in " T"
    for seconds in (":%S", ":%S%.f", "")  # Polars is five times as fast without the fraction.
    for zone in ("", "Z")
]
_FOREIGN_MONTHS = {  # How the German, French and Spanish names start, where the English do not.
    **{"jän": "jan", "ene": "jan", "fév": "feb", "fev": "feb", "mär": "mar", "mrz": "mar"},
    **{"avr": "apr", "abr": "apr", "mai": "may", "juin": "jun", "juil": "jul", "aoû": "aug"},
    **{"aou": "aug", "ago": "aug", "okt": "oct", "dez": "dec", "déc": "dec", "dic": "dec"},
}
_MONTH = "|".join(["jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", *_FOREIGN_MONTHS])
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_AFTER_CLOCK = (
    r"(?:\s?(?P<half>[ap])(?:\.\s?)?m\.?)?"
    r"(?:\s?(?P<name>z|utc|[a-z]{1,3}t|mes?z|msk))?(?:\s?(?P<offset>[+-]\d\d?(?::?\d\d)?))?"
)
_PARTS = (
    r"(?i)^(?P<date>.*?)(?:(?:"
    r"(?:^|[t:-]|[_,\s]+)(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+|:\d{3})?)?)"
    r"|(?:t|[_,\s]+)(?P<dotted>\d\d?\.\d\d(?:\.\d\d(?:[.,]\d+)?)?)"
    rf"){_AFTER_CLOCK}(?:\s?\[?(?P<region>[a-z]+/[a-z_/-]+)\]?)?)?$"
)
# What to keep together as one cell, in a file that has spaces between its cells.
SPACED_TIMESTAMP = (
    rf"(?:{_WEEKDAY})?(?:\d+[-/.]\d+[-/.]\d+|(?:\d+[a-z]{{0,2}}[-/. ]*)?(?:{_MONTH})[a-zé]*\.?"
    rf"[-/, ]*(?:\d+[a-z]{{0,2}}[-/, ]+)?\d+) +\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?{_AFTER_CLOCK}"
)
_ZONE_HOURS = {
    **dict.fromkeys(("Z", "UTC", "GMT", "WET"), 0),
    **{"WEST": 1, "CET": 1, "MEZ": 1, "CEST": 2, "MESZ": 2, "EET": 2, "SAST": 2, "EEST": 3},
    **{"MSK": 3, "AWST": 8, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "ACST": 9.5, "AEST": 10},
    **{"ACDT": 10.5, "AEDT": 11, "NZST": 12, "NZDT": 13, "HST": -10, "AKST": -9, "AKDT": -8},
    **{"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4, "ADT": -3},
}
# Each of these is used in several countries. The other season's name tells which is meant.
_ZONE_HOURS_BESIDE = {"CST": ("CDT", -6), "AST": ("ADT", -4), "BST": ("GMT", 1), "IST": ("GMT", 1)}
# As pandas and Python write a length of time: "0 days 00:01:00", "2 days" or "1 day, 0:01:00".
_DURATION = r"^(?:(-?\d{1,6}) days?,? ?)?(?:\+?(\d\d?):(\d\d):(\d\d(?:\.\d+)?))?$"
_CHUNK_ROWS = 1 << 19


@dataclass(frozen=True)
class Timestamps:
    """A column of timestamps, parsed into its parts. A part that the column lacks is None."""

    days: dict[str, Seconds] | None  # Midnight's seconds since 1970, by the order of the date.
    clock: Seconds | None  # Since midnight.
    offset: Seconds | None = None  # East of UTC.
    regions: tuple[str, ...] = ()  # Such as Europe/Berlin.
    swapped: bool = False  # A spreadsheet has read the dates that it could in the wrong order.


def to_datetimes(seconds: Seconds) -> pl.Series:
    """Converts seconds since 1970 to Polars datetimes, with null for NaN."""
    microseconds = (pl.Series(seconds, nan_to_null=True) * 1e6).round().cast(pl.Int64)
    return microseconds.cast(pl.Datetime("us"))


def are_timestamps(text: pl.Series, time_format: str | None = None) -> pl.Series:
    """Returns which cells have the form of a date, a time or both, whatever their digits."""
    shapes = text.str.replace_all(r"\d", "1")
    shape, number = pl.first().str, r"(?i)^[+-]?1*[.,]?1*(?:e[+-]?1+)?$"
    is_possible = shape.contains(r"1.+1") & (shape.len_bytes() < 80) & ~shape.contains(number)
    possible = frozenset(shapes.unique().to_frame().filter(is_possible).to_series())
    find = _timestamp_shapes if len(possible) < 100 else _timestamp_shapes.__wrapped__
    matches = shapes.is_in(find(possible)).fill_null(False)
    return matches | _by_format(text, time_format).is_not_null() if time_format else matches


@functools.lru_cache(256)  # Reading one file asks about the same few shapes a dozen times.
def _timestamp_shapes(shapes: frozenset[str]) -> pl.Series:
    """Returns the shapes that are a date, a time or both, as a series of one list."""
    distinct = pl.Series([*shapes], dtype=pl.String)
    if shapes:
        parts = distinct.str.extract_groups(_PARTS).struct.unnest()
        is_date = _days(parts["date"], _DATE_FORMATS["dmy"]).is_not_null()
        distinct = distinct.filter(is_date | (parts["date"] == "") & parts["clock"].is_not_null())
    return distinct.implode()


def time_format_problem(time_format: str) -> str | None:
    """Returns why a user's format cannot give a date and time, if it cannot."""
    example = pl.Series([datetime(2024, 3, 13, 15, 30, tzinfo=UTC)])
    try:
        times = _by_format(example.dt.to_string(_for_polars(time_format)), time_format)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        return str(error).partition("\n")[0]
    if not times.count() or abs(times[0] - example.dt.epoch("us")[0]) > DAY * 1e6:
        return "it must give the year, the month and the day, as '%d.%m.%Y %H:%M' does"
    return None


def fits_format(text: pl.Series, time_format: str | None) -> bool:
    """Returns whether a format is given, and most of the column's first cells have it."""
    sample = text.drop_nulls().head(200)
    return bool(time_format and 2 * _by_format(sample, time_format).count() > len(sample))


def parse_timestamps(
    text: pl.Series, date_order: str | None = None, time_format: str | None = None
) -> Timestamps:
    """Parses a column by the given format, else by one ISO format, else part by part."""
    if time_format and fits_format(text, time_format):
        zoned = bool(re.search("%[:#]*[z+s]", time_format))
        return _from_microseconds(_by_format(text, time_format), zoned=zoned)
    first = text.drop_nulls().head(1)
    for iso in _ISO_FORMATS if first.str.contains(r"^\d{4}-").all() else ():
        if not _by_format(first, iso).count():
            continue
        if (times := _by_format(text, iso)).count() == text.count():
            return _from_microseconds(times, zoned=iso.endswith("Z"))
    parts = pl.concat(_split(text.slice(i, _CHUNK_ROWS)) for i in range(0, len(text), _CHUNK_ROWS))
    return Timestamps(
        _days_by_order(parts["date"], date_order),
        parts["clock"].to_numpy() if parts["clock"].count() else None,
        _offsets(parts),
        tuple(parts["region"].drop_nulls().unique().cast(pl.String)),
        _are_swapped(parts["date"].drop_nulls().unique().cast(pl.String)),
    )


def _are_swapped(dates: pl.Series) -> bool:
    """Detects dates that a spreadsheet converted to ISO up to the 12th, and left as text after."""
    iso = dates.str.to_date("%Y-%m-%d", strict=False).filter(dates.str.contains(r"^\d{4}-"))
    text = dates.filter(dates.str.contains(r"^\d\d?[-/.]\d\d?[-/.]"))
    unconvertible = text.str.contains(r"^(?:\d\d?[-/.])?(?:1[3-9]|[23]\d)[-/.]").all()
    changed = (iso.dt.day() != iso.dt.month()).any() and (iso.dt.day() <= 12).all()
    return bool(len(text) and unconvertible and changed)


def parse_dotted_clock(text: pl.Series) -> Seconds | None:
    """Returns the seconds since midnight if every cell is like 19.00.00."""
    times = text.str.to_time("%H.%M.%S", strict=False)
    return (times.cast(pl.Int64) / 1e9).to_numpy() if times.count() == text.count() else None


def parse_durations(text: pl.Series) -> Seconds | None:
    """Returns the seconds if most cells are like "0 days 00:01:00", and some count days."""
    if not text.str.contains(" day", literal=True).any():
        return None
    parts = text.str.extract_groups(_DURATION).struct.unnest().cast(pl.Float64)
    terms = [pl.nth(i) * seconds for i, seconds in enumerate((DAY, 3600, 60, 1))]
    is_duration = pl.coalesce(terms).is_not_null()
    seconds = parts.select(pl.when(is_duration).then(pl.sum_horizontal(terms))).to_series()
    return seconds.to_numpy() if 2 * seconds.count() > text.count() else None


def _for_polars(time_format: str) -> str:
    """Translates Python's .%f, a fraction of a second, which Polars would take for nanoseconds."""
    return time_format.replace(".%f", "%.f")


def _by_format(text: pl.Series, time_format: str) -> pl.Series:
    """Returns the microseconds since 1970, with null where %Y has matched a short year."""
    time_format = _for_polars(time_format)
    times = text.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    return times.dt.epoch("us").set((times.dt.year() < 1000).fill_null(False), None)


def _from_microseconds(microseconds: pl.Series, *, zoned: bool) -> Timestamps:
    days, clock = np.divmod(microseconds.to_numpy() / 1e6, DAY)
    offset = np.broadcast_to(0.0, len(days)) if zoned else None
    return Timestamps(dict.fromkeys(DATE_ORDERS, days * DAY), clock, offset)


def _split(text: pl.Series) -> pl.DataFrame:
    """Returns the clock and the offset in seconds, and the other parts as categories."""

    def number(part: pl.Expr) -> pl.Expr:
        return part.cast(pl.Float64, strict=False)

    digits = pl.coalesce("clock", "dotted").str.replace_all("[.,]", ":").str.split_exact(":", 3)
    parts = text.str.extract_groups(_PARTS).struct.unnest().with_columns(digits.alias("digits"))
    hour, minute, second, fraction = (pl.col("digits").struct[i] for i in range(4))
    half, sign = pl.col("half").str.to_lowercase(), pl.col("offset").str.head(1) + "1"
    hours = (number(hour) % 12 + 12 * (half == "p")).fill_null(number(hour))
    seconds = number(second).fill_null(0) + number("0." + fraction).fill_null(0)
    valid = (number(minute) < 60) & (seconds < 61) & ((hours <= 24) | (pl.col("date") == ""))
    clock = pl.when(valid).then(hours * 3600 + number(minute) * 60 + seconds)
    east = pl.col("offset").str.extract_groups(r"^.(\d\d??):?(\d\d)?$").struct
    return parts.select(
        pl.when(valid.fill_null(True)).then(pl.col("date").replace("", None)).cast(pl.Categorical),
        pl.col("name").str.to_uppercase().cast(pl.Categorical),
        pl.col("region").cast(pl.Categorical),
        clock=clock,
        offset=number(sign) * (number(east[0]) * 3600 + number(east[1]).fill_null(0) * 60),
    )


def _offsets(parts: pl.DataFrame) -> Seconds | None:
    names = set(parts["name"].unique())
    hours = _ZONE_HOURS | {n: h for n, (other, h) in _ZONE_HOURS_BESIDE.items() if other in names}
    east = {name: 3600.0 * count for name, count in hours.items()}
    named = parts["name"].cast(pl.String).replace_strict(east, default=None)
    offsets = parts["offset"].fill_null(named)
    return offsets.to_numpy() if offsets.count() else None


def _days_by_order(dates: pl.Series, date_order: str | None) -> dict[str, Seconds] | None:
    """Parses the dates under each order that fits any. Orders that agree share one array."""
    distinct = dates.drop_nulls().unique().cast(pl.String)
    arrays: dict[bytes, Seconds] = {}
    by_order: dict[str, Seconds] = {}
    for order in DATE_ORDERS:
        usual = [form for form in _DATE_FORMATS[order] if form not in _ONLY_IF_ASKED]
        days = _days(distinct, _DATE_FORMATS[date_order] if date_order else usual)
        if order == "ymd" and not date_order:
            days = _year_first_if_closer(distinct, days, list(by_order.values()))
        if not days.count():
            continue
        if (key := days.to_numpy().tobytes()) not in arrays:
            arrays[key] = dates.replace_strict(distinct, days, default=None).to_numpy()
        by_order[order] = arrays[key]
    if len(arrays) == 1 and not distinct.str.contains(r"^\d\d?[-/ ]\d\d?[-/ ]").any():
        # Such a column says nothing of other files' order.
        return dict.fromkeys(DATE_ORDERS, *arrays.values())
    return by_order or None


def _year_first_if_closer(dates: pl.Series, days: pl.Series, others: list[Seconds]) -> pl.Series:
    """Reads 25/03/17 and 25/03/18 year first, as they are then a day apart and not a year."""
    if days.count() == len(dates) or not others:
        return days
    year_first = _days(dates, _DATE_FORMATS["ymd"])
    span = np.ptp(year_first.to_numpy())  # NaN unless they all fit.
    return year_first if all(span < np.nanmax(o) - np.nanmin(o) for o in others) else days


def _days(dates: pl.Series, formats: Iterable[str]) -> pl.Series:
    """Returns midnight's seconds since 1970, by an unambiguous format or else one of these."""
    tidy = (
        pl.first()
        .str.to_lowercase()
        .str.replace(f"^{_WEEKDAY}", "")
        .str.replace(r"(\d)(?:st|nd|rd|th|er)\b", "${1}")
        .str.replace(rf"[-/., ]*(?:de )?({_MONTH})[a-zé]*[-/., ]*(?:de )?", "_${1}_")
        .str.replace(r"([a-z]_\d+)[-/., ]+", "${1}_")
        .str.replace_many(_FOREIGN_MONTHS)
        .str.replace_all(r"\. +", ".")
        .str.replace_all(" +", "_")
        .str.strip_chars("_")
    )
    parsed = (pl.first().str.to_date(f, strict=False, cache=False) for f in (*_ANY_ORDER, *formats))
    days = pl.coalesce(pl.when(date.dt.year() >= 1000).then(date) for date in parsed)
    return dates.to_frame().select(tidy).select(days.dt.epoch("s").cast(pl.Float64)).to_series()
