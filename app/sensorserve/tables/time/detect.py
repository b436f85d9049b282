"""Chooses the columns that tell a table's time, and reads them.

Reads what the name of a time column says about whose time it is.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import polars as pl

from sensorserve.tables.columns.roles import is_timestamp
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, fixed_offset, is_zone
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time import numeric as numeric_times
from sensorserve.tables.time.daylight_saving import keep_repeated_hour_in_order, to_utc
from sensorserve.tables.time.timeline import Timeline
from sensorserve.tables.time.timestamps import (
    DAY,
    ORDERS,
    Seconds,
    Timestamps,
    are_timestamps,
    parse_dotted_clock,
    parse_timestamps,
)

_ZONE_IN_NAME = re.compile(r"(?i)(?<![a-z])(?:utc|gmt)(?![a-z]) ?([+\-\u2212\u2013] ?\d[\d:.,]*)?")
_EXCEL_CLOCK_DAYS = -25570 * DAY, -25566 * DAY  # Excel puts a bare time of day at the end of 1899.

_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_TIME_WORD = re.compile(r"(?:date|time|stamp|datum|zeit|uhrzeit|ts)+")
_FILLERS = {"at", "on", "of", "utc", "value", "valuey", "val", "wert", "x", "y"}
_SAMPLED = re.compile(r"sampl(?:e|ed|ing)(?: taken)?|taken|collect(?:ed|ion)|drawn|probe(?:nahme)?")
_PAPERWORK = re.compile(
    r"report(?:ed)?|results?|analy[sz](?:ed|is)|test(?:ed)?|received|approved|authori[sz]ed"
    r"|completed|entered|logged|login|export(?:ed)?|printed|modified|updated|created|due"
    r"|cal(?:ibrat\w+)?|(?:last|next) .+"
)


def find_timeline(
    table: Table, lines: pl.Series, options: ReadOptions, series: pl.Series | None = None
) -> Timeline | None:
    """Returns None if no column tells the time. `series` labels rows that belong together."""
    finder = _Finder(table.source, lines, options, series)
    if options.time_columns:
        return finder.of_named([table.find(name) for name in options.time_columns])
    fields = [field for field in table.fields if field.role is None]
    found = finder.of_text(fields)
    if found is None or is_paperwork(found.columns[0]):
        numeric = finder.of_numbers(fields)
        found = numeric if numeric and (numeric.kind == "dates" or not found) else found
    return found or finder.of_time_of_day(fields)


@dataclass(frozen=True)
class _Finder:
    source: str
    lines: pl.Series
    options: ReadOptions
    series: pl.Series | None

    def of_named(self, fields: list[Field]) -> Timeline:
        first = fields[0]
        if first.kind == "number" and len(fields) > 2:
            found = self._of_parts(fields)
        elif first.kind == "number":
            found = self._of_number(first, fields[1:])
        else:
            timed = [replace(f, kind="time") if f.kind == "text" else f for f in fields]
            found = self.of_text(timed) or self.of_time_of_day(timed)
        if found is None or len(found.columns) < len(fields):
            shown = " ".join(str(f.values.drop_nulls().first())[:40] for f in fields)
            raise TableError(
                f"{self.source}: --time-column has {shown!r}, which is not a known form of one "
                "date and time. Give --time-format, such as '%d.%m.%Y %H:%M'."
            )
        return found

    def of_text(self, fields: list[Field]) -> Timeline | None:
        """Takes the first column with dates. One that never changes is the last resort."""
        timed = [field for field in fields if field.kind == "time"]
        timed.sort(key=_unlikeliness)
        for field in timed:
            parts = self._parse(field)
            if parts.days and not _is_excel_clock(parts):
                return self._dated(field, parts, [f for f in fields if f is not field])
        return None

    def of_numbers(self, fields: list[Field]) -> Timeline | None:
        clocks = [f for f in fields if f.kind == "number" and is_timestamp(f)]
        clocks = [field for field in clocks if not numeric_times.is_countdown(field.name)]
        clocks.sort(key=lambda field: not numeric_times.is_named_time(field.name))
        found = [self._of_number(each, [f for f in fields if f is not each]) for each in clocks]
        dated = next((each for each in found if each.kind == "dates"), None)
        if dated := dated or self._of_parts(_named_parts(fields, numeric_times.PARTS)):
            return dated
        only_time = found and numeric_times.is_named_time(found[0].columns[0])
        return (None if only_time else self.of_time_of_day(fields)) or next(iter(found), None)

    def of_time_of_day(self, fields: list[Field]) -> Timeline | None:
        for field in sorted(fields, key=lambda each: bool(subject(each.name))):
            if field.kind == "time" and (clock := self._bare_clock(field)) is not None:
                seconds, known = clock.copy(), ~np.isnan(clock)
                seconds[known] = np.unwrap(clock[known], period=DAY)
                return replace(self._timeline([field], seconds), kind="time of day")
        return None

    def _parse(self, field: Field) -> Timestamps:
        return parse_timestamps(field.values, self.options.date_order, self.options.time_format)

    def _timeline(self, fields: Sequence[Field], seconds: Seconds) -> Timeline:
        columns, by_order = tuple(f.name for f in fields), dict.fromkeys(ORDERS, seconds)
        return Timeline(source=self.source, columns=columns, by_order=by_order)

    def _of_number(self, field: Field, others: list[Field]) -> Timeline:
        dates = numeric_times.dates_in(field.values)
        if dates is None or (field.unit and not dates[1]):
            return replace(self._timeline([field], field.values.to_numpy()), kind="elapsed")
        seconds, is_utc = dates
        if is_utc:
            return replace(self._timeline([field], seconds), zoned=True, offset=0)
        parts = Timestamps(dict.fromkeys(ORDERS, seconds // DAY * DAY), seconds % DAY)
        return self._dated(field, parts, others)

    def _of_parts(self, fields: list[Field]) -> Timeline | None:
        if len(fields) < 3 or any(field.kind != "number" for field in fields):
            return None
        seconds = numeric_times.dates_of_parts([field.values for field in fields])
        return None if seconds is None else self._localised(self._timeline(fields, seconds), None)

    def _bare_clock(self, field: Field) -> Seconds | None:
        if _is_dotted_clock(field):
            return parse_dotted_clock(field.values)
        parts = self._parse(field)
        return parts.clock if not parts.days or _is_excel_clock(parts) else None

    def _clock_beside(
        self, dates: Timestamps, others: list[Field]
    ) -> tuple[list[Field], Timestamps] | None:
        """Finds the time of day for dates that have none."""
        for field in others:
            if field.kind == "number":
                if field.name.lower() == "time" and field.values.is_between(0, 1).all():
                    return [field], Timestamps(None, (field.values * DAY).round(3).to_numpy())
            elif field.kind == "time" and _is_dotted_clock(field):
                return [field], Timestamps(None, parse_dotted_clock(field.values))
            elif field.kind == "time":
                parts = self._parse(field)
                fits = not parts.days or _is_excel_clock(parts) or _same_days(dates, parts)
                if fits and parts.clock is not None:
                    return [field], parts
        named = _named_parts(others, numeric_times.PARTS[3:])
        clock = numeric_times.clock_of_parts([field.values for field in named])
        return (named, Timestamps(None, clock)) if isinstance(clock, np.ndarray) else None

    def _dated(self, field: Field, dates: Timestamps, others: list[Field]) -> Timeline:
        assert dates.days
        fields, timed = [field], dates
        if dates.clock is None or not np.nanmax(dates.clock):
            others = sorted(others, key=lambda each: subject(each.name) != subject(field.name))
            more, timed = self._clock_beside(dates, others) or ([], dates)
            fields += more
        unread = {order: np.isnan(days).sum() for order, days in dates.days.items()}
        fitting = {o: days for o, days in dates.days.items() if unread[o] == min(unread.values())}
        days = next(iter(fitting.values()))
        timeline = replace(self._timeline(fields, days), by_order=fitting)
        timeline = self._with_unread(timeline, field, days)
        if dates.swapped:
            fault = (
                f"{self.source}: the dates in {field.name!r} have one form up to the 12th and "
                "another after it, so a spreadsheet has probably swapped their days and months. "
                "Use the file as it was exported, or import that column as text."
            )
            timeline = replace(timeline, fault=fault)
        if (clock := timed.clock) is not None:
            if timed is dates:  # Some programs write midnight as a bare date.
                clock = np.nan_to_num(clock)
            timeline = self._with_unread(timeline, fields[-1], clock).mapped(lambda s: s + clock)
        return self._localised(timeline, timed, " ".join(f"{f.header} {f.unit}" for f in fields))

    def _with_unread(self, timeline: Timeline, field: Field, seconds: Seconds) -> Timeline:
        """A wrong date is a fault. Other text with digits matters only where times are joined."""
        rows = np.flatnonzero(np.isnan(seconds))
        text = field.values.gather(rows).cast(pl.String)
        wrong, odd = are_timestamps(text), text.str.contains(r"\d")
        if self.options.bad_cells_missing or timeline.fault or not odd.any():
            return timeline
        at = (wrong if wrong.any() else odd).arg_true()[0]
        why = (
            f"{self.source}, line {self.lines[int(rows[at])]}: {text[at][:40]!r} is not a date or "
            "time in the same form as the others. Correct it, check --date-order and "
            "--time-format, or give --bad-cells missing."
        )
        return replace(timeline, doubt=why, fault=why if wrong.any() else None)

    def _localised(self, timeline: Timeline, parts: Timestamps | None, name: str = "") -> Timeline:
        """Takes the zone from the cells, else from the column's name, else from --time-zone."""
        offset, regions = (parts.offset, parts.regions) if parts else (None, ())
        local = next(iter(timeline.by_order.values()))
        if offset is not None:
            offsets = np.unique(offset[~np.isnan(local)])
            if np.isnan(offsets).any():
                doubt = f"{self.source}: only some of its times have a known zone. Correct them."
                timeline = replace(timeline, doubt=timeline.doubt or doubt)
            single = float(offsets[0]) if len(offsets) == 1 else None
            shift = np.nan_to_num(offset)
            return replace(timeline.mapped(lambda s: s - shift), zoned=True, offset=single)
        zone = regions[0] if regions else _zone_in(name)
        if zone is None or not is_zone(zone):
            zone = self.options.time_zone or zone
        if zone is None:
            return timeline.mapped(lambda s: keep_repeated_hour_in_order(s, self.series))
        if len(regions) > 1 or not is_zone(zone):
            listed = ", ".join(sorted(regions)[:5]) or zone
            why = f"{self.source}: its times must be in one known zone, not {listed}."
            why += " Give --time-zone." * (len(regions) < 2)
            return replace(timeline, doubt=why)
        if (east := fixed_offset(zone)) is not None:
            return replace(timeline.mapped(lambda s: s - east), zoned=True, offset=east)
        timeline = replace(timeline.mapped(lambda s: to_utc(s, zone, self.series)), zoned=True)
        skipped = np.isnan(next(iter(timeline.by_order.values()))) & ~np.isnan(local)
        if skipped.any() and not self.options.bad_cells_missing:
            fault = (
                f"{self.source}, line {self.lines[int(skipped.argmax())]}: the clocks in {zone} "
                "skipped that time. If the logger's never change, give --time-zone as +01:00 or so."
            )
            return replace(timeline, fault=fault)
        return timeline


def _unlikeliness(field: Field) -> tuple[bool, ...]:
    constant = (field.values == field.values.drop_nulls().first()).all()
    constant = constant and not is_sampling(field.name)
    return field.name != "_time", _is_dotted_clock(field), constant, is_paperwork(field.name)


def _zone_in(name: str) -> str | None:
    if (found := _ZONE_IN_NAME.search(name)) is None or not found[1]:
        return found and "UTC"
    return ("+" if found[1][0] == "+" else "-") + found[1][1:].strip(" ,.")


def _is_dotted_clock(field: Field) -> bool:
    """19.00.00 has the form of a date, so the name or an impossible month must tell."""
    sample = field.values.drop_nulls().head(200)
    if parse_dotted_clock(sample) is None:
        return False
    named = re.search(r"(?i)time|zeit|ora|heure|tijd|aika|tid", field.name)
    named_date = re.search(r"(?i)dat", field.name)
    return bool(named and not named_date) or sample.str.contains(r"\.(?:00|1[3-9]|[2-5]\d)\.").any()


def _is_excel_clock(parts: Timestamps) -> bool:
    days = next(iter((parts.days or {}).values()), np.zeros(1))
    return bool(_EXCEL_CLOCK_DAYS[0] <= np.nanmax(days) <= _EXCEL_CLOCK_DAYS[1])


def _same_days(one: Timestamps, other: Timestamps) -> bool:
    pairs = ((a, b) for a in (one.days or {}).values() for b in (other.days or {}).values())
    return any((a == b).mean() > 0.99 for a, b in pairs)


def _named_parts(fields: list[Field], names: Sequence[str]) -> list[Field]:
    """Returns the columns with these names, up to the first that is absent."""
    numeric = {field.name.lower(): field for field in fields if field.kind == "number"}
    return [numeric[name] for name in takewhile(numeric.__contains__, names)]


def subject(name: str) -> str:
    """Returns "flow" for "Flow Time", "time_flow" and "Flow ValueY" alike."""
    words = _words(name)
    return " ".join(w for w in words if w not in _FILLERS and not _TIME_WORD.fullmatch(w))


def mentions_time(name: str) -> bool:
    return any(map(_TIME_WORD.fullmatch, _words(name)))


def is_sampling(name: str) -> bool:
    return bool(_SAMPLED.fullmatch(subject(name)))


def is_paperwork(name: str) -> bool:
    """Returns whether it tells when a record was handled, rather than when it was true."""
    return bool(_PAPERWORK.fullmatch(subject(name)))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
