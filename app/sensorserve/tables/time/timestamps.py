"""Parses text as timestamps: the date by a table of formats, then the clock and the zone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array

DAY = 86400
ORDERS = ("dmy", "mdy", "ymd")

Seconds = Float64Array  # With NaN where a row has none.


def _each_separator(*formats: str, separators: str = "-/.") -> list[str]:
    return [each.replace("-", separator) for each in formats for separator in separators]


# A date is tidied first: "_" stands for spaces, and for whatever is next to a month's name.
_ANY_ORDER = [
    *_each_separator("%Y-%m-%d", separators="-/._"),
    *("%d_%b_%Y", "%b_%d_%Y", "%Y_%b_%d", "%b_%d_%y"),
]
_DATE_FORMATS = {
    "dmy": [*_each_separator("%d-%m-%Y", "%d-%m-%y"), "%d_%m_%Y", "%d_%b_%y"],
    "mdy": [*_each_separator("%m-%d-%Y", "%m-%d-%y"), "%m_%d_%Y", "%d_%b_%y"],
    "ymd": [*_each_separator("%y-%m-%d"), "%y_%b_%d"],
}
# Rare enough to need --date-order: the month first with dots, or a short year first without dashes.
_ONLY_IF_ASKED = {"%m.%d.%Y", "%m.%d.%y", "%y/%m/%d", "%y.%m.%d", "%y_%b_%d"}
_ISO_FORMATS = [
    f"%Y-%m-%d{t}%H:%M{seconds}{zone}"
    for t in " T"
    for seconds in (":%S%.f", "")
    for zone in ("", "Z")
]
_MONTH = r"jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz]"
_GERMAN = {"mär": "mar", "mai": "may", "okt": "oct", "dez": "dec"}
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_AFTER_CLOCK = (
    r"(?:\s?(?P<half>[ap])\.?m\.?)?"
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
    rf"(?:{_WEEKDAY})?(?:\d+[-/.]\d+[-/.]\d+|(?:\d+[a-z]{{0,2}}[-/. ]*)?(?:{_MONTH})[a-z]*\.?"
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
_ROWS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class Timestamps:
    """A column's parts. Most columns need only some, and the rest are None."""

    days: dict[str, Seconds] | None  # Midnight's seconds since 1970, by the order of the date.
    clock: Seconds | None  # Since midnight.
    offset: Seconds | None = None  # East of UTC.
    regions: tuple[str, ...] = ()  # Such as Europe/Berlin.
    swapped: bool = False  # A spreadsheet has read the dates that it could in the wrong order.


def are_timestamps(text: pl.Series, time_format: str | None = None) -> pl.Series:
    """Returns which cells have the form of a date, a time or both, whatever their digits."""
    shapes = text.str.replace_all(r"\d", "1")
    distinct = shapes.filter(shapes.str.contains(r"1.+1") & (shapes.str.len_bytes() < 80)).unique()
    distinct = distinct.filter(~distinct.str.contains(r"(?i)^[+-]?1*[.,]?1*(?:e[+-]?1+)?$"))
    if len(distinct):
        parts = distinct.str.extract_groups(_PARTS).struct.unnest()
        is_date = _days(parts["date"], [*_ANY_ORDER, *_DATE_FORMATS["dmy"]]).is_not_null()
        distinct = distinct.filter(is_date | (parts["date"] == "") & parts["clock"].is_not_null())
    found = shapes.is_in(distinct.implode()).fill_null(False)
    return found | _by_format(text, time_format).is_not_null() if time_format else found


def format_fault(time_format: str) -> str | None:
    """Returns why a user's format cannot give a date and time, if it cannot."""
    example = pl.Series([datetime(2024, 3, 13, 15, 30, tzinfo=UTC)])
    try:
        found = _by_format(example.dt.to_string(_for_polars(time_format)), time_format)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        return str(error).partition("\n")[0]
    if not found.count() or abs(found[0] - example.dt.epoch("us")[0]) > DAY * 1e6:
        return "it must give the year, the month and the day, as '%d.%m.%Y %H:%M' does"
    return None


def fits_format(text: pl.Series, time_format: str | None) -> bool:
    sample = text.drop_nulls().head(200)
    return bool(time_format and 2 * _by_format(sample, time_format).count() > len(sample))


def parse_timestamps(
    text: pl.Series, date_order: str | None = None, time_format: str | None = None
) -> Timestamps:
    if time_format and fits_format(text, time_format):
        return _whole(
            _by_format(text, time_format), zoned=bool(re.search("%[:#]*[z+s]", time_format))
        )
    first = text.drop_nulls().head(1)
    for each in _ISO_FORMATS if first.str.contains(r"^\d{4}-").all() else ():
        if _by_format(first, each).count():
            if (found := _by_format(text, each)).count() == text.count():
                return _whole(found, zoned=each.endswith("Z"))
            break
    parts = pl.concat(
        _split(text[i : i + _ROWS_AT_ONCE]) for i in range(0, len(text), _ROWS_AT_ONCE)
    )
    return Timestamps(
        _days_by_order(parts["date"], date_order),
        parts["clock"].to_numpy() if parts["clock"].count() else None,
        _offsets(parts),
        tuple(parts["region"].drop_nulls().unique().cast(pl.String)),
        _are_swapped(parts["date"].drop_nulls().unique().cast(pl.String)),
    )


def _are_swapped(dates: pl.Series) -> bool:
    """Dates that a spreadsheet took for its own come out as ISO, and the others stay text."""
    own = dates.str.to_date("%Y-%m-%d", strict=False).filter(dates.str.contains(r"^\d{4}-"))
    text = dates.filter(dates.str.contains(r"^\d\d?[-/.]\d\d?[-/.]"))
    unconvertible = text.str.contains(r"^(?:\d\d?[-/.])?(?:1[3-9]|[23]\d)[-/.]").all()
    changed = (own.dt.day() != own.dt.month()).any() and (own.dt.day() <= 12).all()
    return bool(len(text) and unconvertible and changed)


def parse_dotted_clock(text: pl.Series) -> Seconds | None:
    """Returns the seconds since midnight if every cell is like 19.00.00."""
    found = text.str.to_time("%H.%M.%S", strict=False)
    return (found.cast(pl.Int64) / 1e9).to_numpy() if found.count() == text.count() else None


def _for_polars(time_format: str) -> str:
    """Python writes a fraction of a second as .%f, which Polars would take for nanoseconds."""
    return time_format.replace(".%f", "%.f")


def _by_format(text: pl.Series, time_format: str) -> pl.Series:
    """Returns the microseconds since 1970. The parser takes 24 as a year in full; we do not."""
    found = text.str.to_datetime(
        _for_polars(time_format), time_unit="us", strict=False, cache=False
    )
    return found.dt.epoch("us").set((found.dt.year() < 1000).fill_null(False), None)


def _whole(microseconds: pl.Series, *, zoned: bool) -> Timestamps:
    days, clock = np.divmod(microseconds.to_numpy() / 1e6, DAY)
    offset = np.broadcast_to(0.0, len(days)) if zoned else None
    return Timestamps(dict.fromkeys(ORDERS, days * DAY), clock, offset)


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
    east = {name: 3600.0 * each for name, each in hours.items()}
    named = parts["name"].cast(pl.String).replace_strict(east, default=None)
    offsets = parts["offset"].fill_null(named)
    return offsets.to_numpy() if offsets.count() else None


def _days_by_order(dates: pl.Series, date_order: str | None) -> dict[str, Seconds] | None:
    """Orders that agree share one array."""
    distinct = dates.drop_nulls().unique().cast(pl.String)
    spread: dict[bytes, Seconds] = {}
    found: dict[str, Seconds] = {}
    for order in ORDERS:
        own = [
            f for f in _DATE_FORMATS[date_order or order] if date_order or f not in _ONLY_IF_ASKED
        ]
        days = _days(distinct, [*_ANY_ORDER, *own])
        if order == "ymd" and not date_order:
            days = _year_first_if_closer(distinct, days, list(found.values()))
        if not days.count():
            continue
        if (key := days.to_numpy().tobytes()) not in spread:
            spread[key] = dates.replace_strict(distinct, days, default=None).to_numpy()
        found[order] = spread[key]
    if len(spread) == 1 and not distinct.str.contains(r"^\d\d?[-/ ]\d\d?[-/ ]").any():
        return dict.fromkeys(ORDERS, *spread.values())  # It says nothing of other files' order.
    return found or None


def _year_first_if_closer(dates: pl.Series, days: pl.Series, others: list[Seconds]) -> pl.Series:
    """25/03/17 and 25/03/18 are more likely to be a day apart than a year."""
    if days.count() == len(dates) or not others:
        return days
    rare = _days(dates, [*_ANY_ORDER, *_DATE_FORMATS["ymd"]])
    span = np.ptp(rare.to_numpy())  # NaN unless they all fit.
    return rare if all(span < np.nanmax(each) - np.nanmin(each) for each in others) else days


def _days(dates: pl.Series, formats: Iterable[str]) -> pl.Series:
    """Returns midnight's seconds since 1970, by the first format that fits."""
    tidy = (
        pl.first()
        .str.to_lowercase()
        .str.replace(f"^{_WEEKDAY}", "")
        .str.replace(r"(\d)(?:st|nd|rd|th)\b", "${1}")
        .str.replace(rf"[-/., ]*({_MONTH})[a-z]*[-/., ]*", "_${1}_")
        .str.replace(r"([a-z]_\d+)[-/., ]+", "${1}_")
        .str.replace_many(_GERMAN)
        .str.replace_all(r"\. +", ".")
        .str.replace_all(" +", "_")
        .str.strip_chars("_")
    )
    parsed = (pl.first().str.to_date(each, strict=False, cache=False) for each in formats)
    days = pl.coalesce(pl.when(each.dt.year() >= 1000).then(each) for each in parsed)
    return dates.to_frame().select(tidy).select(days.dt.epoch("s").cast(pl.Float64)).to_series()
