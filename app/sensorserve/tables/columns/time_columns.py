"""Chooses the columns that hold a table's time, and reads them into a Timeline."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
import polars as pl

from sensorserve.common.zones import fixed_offset
from sensorserve.tables.columns.roles import is_timestamp
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, is_zone
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time import names, numeric, timestamps
from sensorserve.tables.time.counters import find_counter
from sensorserve.tables.time.daylight_saving import is_skipped, keep_repeated_hour_in_order, to_utc
from sensorserve.tables.time.timeline import Timeline
from sensorserve.tables.time.timestamps import DATE_ORDERS, DAY, Seconds, Timestamps

_ZONE_IN_NAME = re.compile(r"(?i)(?<![a-z])(?:utc|gmt)(?![a-z]) ?([+\-\u2212\u2013] ?\d[\d:.,]*)?")
_PART_NAMES = (
    "#?y[yr]|yyyy|year|jahr",
    "m[mo]|mon|month|monat",
    "d[dy]|day|tag",
    "h[hr]|hour|stunde",
    "m[mn]|min|minute",
    "ss|sec|second",
)
_MILLISECONDS = re.compile(r"(?i)ms|msec|millitm|milli(?:s|seconds?)?")
_EXCEL_CLOCK_DAYS = -25570 * DAY, -25566 * DAY  # Excel puts a bare time of day at the end of 1899.


def find_timeline(
    table: Table, lines: pl.Series, options: ReadOptions, series: pl.Series | None = None
) -> Timeline | None:
    """Returns the rows' times, or None if no column has them. `series` labels each row's series."""
    reader = _TimelineReader(table.source, lines, options, series)
    predicted = filter(None, map(table.get, options.model_outputs))
    outputs = {field.name for field in predicted if field.kind != "time"}  # No model gives dates.
    if options.time_columns:
        named = [_as_part(table.find(name)) for name in options.time_columns]
        if taken := [field.name for field in named if field.name in outputs]:
            message = f"{table.source}: {taken[0]!r} is what the model predicts, not the time."
            raise TableError(message, hint="Check --time-column, or rename that column.")
        return reader.from_named(named)
    fields = [_as_part(f) for f in table.fields if f.role is None and f.name not in outputs]
    timeline = reader.from_text(fields)
    if timeline is None or names.is_admin_timestamp(timeline.columns[0]):
        counted = reader.from_numbers(fields)
        timeline = counted if counted and (counted.kind == "dates" or not timeline) else timeline
    timeline = timeline or reader.from_time_of_day(fields) or reader.from_durations(fields)
    may_count = (options.model_columns or options.has_lags) and options.every is None
    return timeline or (reader.from_counter(fields) if may_count else None)


def _as_part(field: Field) -> Field:
    """Returns a category such as "Hour" as numbers, since it may be a part of the rows' time."""
    if field.discrete != "category" or field.name.lower() not in numeric.DATE_PARTS:
        return field
    values = field.values.cast(pl.Float64, strict=False)
    return replace(field, kind="number", values=values) if values.count() else field


@dataclass(frozen=True)
class _TimelineReader:
    source: str
    lines: pl.Series
    options: ReadOptions
    series: pl.Series | None

    def from_named(self, fields: list[Field]) -> Timeline:
        first = fields[0]
        if first.kind == "number" and len(fields) > 2:
            timeline = self._from_parts(fields)
        elif first.kind == "number":
            timeline = self._from_number(first, fields[1:])
        else:
            timed = [replace(f, kind="time") if f.kind == "text" else f for f in fields]
            timeline = self.from_text(timed) or self.from_time_of_day(timed)
        if timeline is None or len(timeline.columns) < len(fields):
            example = " ".join(str(f.values.drop_nulls().first())[:40] for f in fields)
            raise TableError(
                f"{self.source}: the time {example!r} is not a known form of one date and time.",
                hint="Check --time-column, or give --time-format, such as '%d.%m.%Y %H:%M'.",
            )
        return timeline

    def from_text(self, fields: list[Field]) -> Timeline | None:
        """Takes the first column with dates. One that never changes is the last resort."""
        timed = [field for field in fields if field.kind == "time"]
        if timed[1:]:  # Ranking a column takes as long as parsing it.
            timed.sort(key=lambda f: _preference(f, self.series))
        for field in timed:
            parts = self._parse(field)
            if parts.days and not _is_excel_clock(parts):
                return self._with_clock(field, parts, [f for f in fields if f is not field])
        return None

    def from_numbers(self, fields: list[Field]) -> Timeline | None:
        clocks = [f for f in fields if f.kind == "number" and is_timestamp(f)]
        clocks = [field for field in clocks if not names.COUNTDOWN_IN_NAME.search(field.name)]
        clocks.sort(key=lambda field: not names.is_named_time(field.name))
        timelines = [self._from_number(c, [f for f in fields if f is not c]) for c in clocks]
        dated = next((timeline for timeline in timelines if timeline.kind == "dates"), None)
        parts = max(_named_parts(fields, numeric.DATE_PARTS), _abbreviated_parts(fields), key=len)
        if dated := dated or self._from_parts(parts):
            return dated
        only_time = clocks and names.is_named_time(timelines[0].columns[0])
        return (None if only_time else self.from_time_of_day(fields)) or next(iter(timelines), None)

    def from_counter(self, fields: list[Field]) -> Timeline | None:
        """Takes each asset's count of cycles or steps."""
        numbers = {field.name: field for field in fields if field.kind == "number"}
        columns = (field.values.alias(name) for name, field in numbers.items())
        if (counts := find_counter(columns, self.series)) is None:
            return None
        field = numbers[counts.name]
        if names.is_named_time(field.name):
            return self._from_number(field, [])
        return replace(self._timeline([field], field.numbers()), kind="elapsed", is_counter=True)

    def from_durations(self, fields: list[Field]) -> Timeline | None:
        """Takes text such as "0 days 00:01:00", if it is named like a clock or runs one way."""
        for field in fields:
            if field.kind != "text" or field.discrete or names.COUNTDOWN_IN_NAME.search(field.name):
                continue
            if (seconds := timestamps.parse_durations(field.values)) is not None:
                named = names.is_named_time(field.name) or "elapsed" in field.name.lower()
                if named or numeric.is_monotonic(pl.Series(seconds, nan_to_null=True), self.series):
                    return replace(self._timeline([field], seconds), kind="duration")
        return None

    def from_time_of_day(self, fields: list[Field]) -> Timeline | None:
        for field in sorted(fields, key=lambda f: bool(names.subject(f.name))):
            if field.kind != "time":
                continue
            if (durations := timestamps.parse_durations(field.values)) is not None:
                return replace(self._timeline([field], durations), kind="duration")
            if (clock := self._bare_clock(field)) is not None:
                seconds, known = clock.copy(), ~np.isnan(clock)
                seconds[known] = np.unwrap(clock[known], period=DAY)
                return replace(self._timeline([field], seconds), kind="time of day")
        return None

    def _parse(self, field: Field) -> Timestamps:
        options = self.options
        return timestamps.parse_timestamps(field.values, options.date_order, options.time_format)

    def _timeline(self, fields: Sequence[Field], seconds: Seconds) -> Timeline:
        columns, by_order = tuple(f.name for f in fields), dict.fromkeys(DATE_ORDERS, seconds)
        return Timeline(source=self.source, columns=columns, by_order=by_order)

    def _from_number(self, field: Field, others: list[Field]) -> Timeline:
        dates = numeric.parse_numeric_dates(field.values)
        if dates is None or (field.unit and not dates[1]):
            unit = names.seconds_in_unit(field.name, field.unit)
            timeline = self._timeline([field], field.values.to_numpy() * (unit or 1))
            return replace(timeline, kind="elapsed", unit_seconds=unit)
        seconds, is_utc = dates
        if is_utc:
            return replace(self._timeline([field], seconds), zoned=True, offset=0)
        parts = Timestamps(dict.fromkeys(DATE_ORDERS, seconds // DAY * DAY), seconds % DAY)
        return self._with_clock(field, parts, others)

    def _from_parts(self, fields: list[Field]) -> Timeline | None:
        if len(fields) < 3 or any(field.kind != "number" for field in fields):
            return None
        seconds = numeric.dates_of_parts([field.values for field in fields])
        return None if seconds is None else self._with_zone(self._timeline(fields, seconds), None)

    def _bare_clock(self, field: Field) -> Seconds | None:
        if _is_dotted_clock(field):
            return timestamps.parse_dotted_clock(field.values)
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
                if (digits := self._clock_in_digits(dates, field)) is not None:
                    return [field], Timestamps(None, digits)
            elif field.kind == "time" and _is_dotted_clock(field):
                return [field], Timestamps(None, timestamps.parse_dotted_clock(field.values))
            elif field.kind == "time":
                parts = self._parse(field)
                fits = not parts.days or _is_excel_clock(parts) or _same_days(dates, parts)
                if fits and parts.clock is not None:
                    return [field], parts
        named = _named_parts(others, numeric.DATE_PARTS[3:])
        clock = numeric.clock_of_parts([field.values for field in named])
        return (named, Timestamps(None, clock)) if isinstance(clock, np.ndarray) else None

    def _clock_in_digits(self, dates: Timestamps, field: Field) -> Seconds | None:
        """Reads a "Time" such as 1830, if it puts the rows of repeated dates in order."""
        if field.unit or not (names.is_named_time(field.name) or field.name.lower() == "hhmm"):
            return None
        if (clock := numeric.clock_of_digits(field.values)) is None:
            return None
        for days in (dates.days or {}).values():
            times = pl.Series(days + clock, nan_to_null=True)
            is_finer = times.n_unique() >= 2 * len(np.unique(days))
            if is_finer and numeric.is_monotonic(times, self.series):
                return clock
        return None

    def _with_milliseconds(self, timeline: Timeline, others: list[Field]) -> Timeline:
        """Adds a column of milliseconds to times that repeat without it."""
        for field in others:
            if field.kind != "number" or not _MILLISECONDS.fullmatch(field.name):
                continue
            rows = pl.DataFrame({"time": timeline.first_guess, "ms": field.values})
            rows = rows.with_columns(series=0 if self.series is None else self.series)
            repeats = rows.n_unique() > 1.1 * rows.n_unique(["time", "series"])
            if repeats and field.values.is_between(0, 999).all():
                timeline = replace(timeline, columns=(*timeline.columns, field.name))
                return timeline.map(partial(np.add, field.values.fill_null(0).to_numpy() / 1000))
        return timeline

    def _with_clock(self, field: Field, dates: Timestamps, others: list[Field]) -> Timeline:
        assert dates.days
        fields, timed = [field], dates
        if dates.clock is None or not np.nanmax(dates.clock):
            others = sorted(
                others, key=lambda f: names.subject(f.name) != names.subject(field.name)
            )
            more, timed = self._clock_beside(dates, others) or ([], dates)
            fields += more
        unparsed = {order: np.isnan(days).sum() for order, days in dates.days.items()}
        fitting = {
            o: days for o, days in dates.days.items() if unparsed[o] == min(unparsed.values())
        }
        days = next(iter(fitting.values()))
        timeline = replace(self._timeline(fields, days), by_order=fitting)
        timeline = self._check_unparsed(timeline, field, days)
        if dates.swapped:
            fault = TableError(
                f"{self.source}: the dates in {field.name!r} have one form up to the 12th and "
                "another after it, so a spreadsheet has probably swapped their days and months. "
                "Use the file as it was exported, or import that column as text."
            )
            timeline = replace(timeline, fault=fault)
        if (clock := timed.clock) is not None:
            if timed is dates:  # Some programs write midnight as a bare date.
                clock = np.nan_to_num(clock)
            timeline = self._check_unparsed(timeline, fields[-1], clock).map(lambda s: s + clock)
            timeline = self._with_milliseconds(timeline, others)
        return self._with_zone(timeline, timed, " ".join(f"{f.header} {f.unit}" for f in fields))

    def _check_unparsed(self, timeline: Timeline, field: Field, seconds: Seconds) -> Timeline:
        """Gives the timeline a `fault` if a cell with digits is no date or time."""
        rows = np.flatnonzero(np.isnan(seconds))
        text = field.values.gather(rows).cast(pl.String)
        impossible, has_digits = timestamps.are_timestamps(text), text.str.contains(r"\d")
        if self.options.bad_cells_missing or timeline.fault or not has_digits.any():
            return timeline
        at = (impossible if impossible.any() else has_digits).arg_true()[0]
        fault = TableError(
            f"{self.source}, line {self.lines[int(rows[at])]}: {text[at][:40]!r} is not a date or "
            "time in the same form as the others.",
            hint="Correct it, check --date-order and --time-format, or give --bad-cells missing.",
        )
        return replace(timeline, join_fault=fault, fault=fault)

    def _without_zone(self, timeline: Timeline) -> Timeline:
        repeats: set[tuple[float, float]] = set()

        def in_order(local: Seconds) -> Seconds:
            ordered, spans = keep_repeated_hour_in_order(local, self.series)
            repeats.update(spans)
            return ordered

        timeline = timeline.map(in_order)
        return replace(timeline, repeats=tuple(repeats))

    def _with_zone(self, timeline: Timeline, parts: Timestamps | None, name: str = "") -> Timeline:
        """Takes the zone from the cells, else from the column's name, else from --time-zone."""
        offset, regions = (parts.offset, parts.regions) if parts else (None, ())
        local = timeline.first_guess
        if offset is not None:
            shift, offsets = np.nan_to_num(offset), np.unique(offset[~np.isnan(local)])
            single = float(offsets[0]) if len(offsets) == 1 else None
            shifted = replace(timeline.map(lambda s: s - shift), zoned=True, offset=single)
            if not np.isnan(offsets).any():
                return shifted
            lacking = np.isnan(offset)
            rest = self._with_zone(timeline.map(lambda s: np.where(lacking, s, np.nan)), None, name)
            if not rest.zoned:
                line = self.lines[int((lacking & ~np.isnan(local)).argmax())]
                message = (
                    f"{self.source}, line {line}: that time has no known zone, but others have."
                )
                fault = TableError(message, hint="Give its zone with --time-zone.")
                return replace(shifted, fault=timeline.fault or fault)
            for order, seconds in shifted.by_order.items():
                seconds[lacking] = rest.by_order[order][lacking]
            return replace(shifted, fault=rest.fault)
        zone = regions[0] if regions else _zone_in(name)
        if zone is None or not is_zone(zone):
            zone = self.options.time_zone or zone
        if zone is None:
            return self._without_zone(timeline)
        if len(regions) > 1 or not is_zone(zone):
            listed = ", ".join(sorted(regions)[:5]) or zone
            message = f"{self.source}: its times must be in one known zone, not {listed}."
            if len(regions) > 1:
                return replace(timeline, fault=TableError(f"{message} Export them in UTC."))
            return replace(timeline, join_fault=TableError(message, hint="Give --time-zone."))
        if (east := fixed_offset(zone)) is not None:
            return replace(timeline.map(lambda s: s - east), zoned=True, offset=east)
        timeline = replace(timeline.map(lambda s: to_utc(s, zone, self.series)), zoned=True)
        lost = np.isnan(timeline.first_guess) & ~np.isnan(local)
        skipped = is_skipped(local, zone) if lost.any() else lost
        if skipped.any() and not self.options.bad_cells_missing:
            line = self.lines[int(skipped.argmax())]
            fault = TableError(
                f"{self.source}, line {line}: the clocks in {zone} skipped that time.",
                hint="If the logger's clock never changes, give an offset, as --time-zone +01:00.",
            )
            return replace(timeline, fault=fault)
        if 2 * (lost & ~skipped).sum() > len(local):
            fault = TableError(
                f"{self.source}: most of its times are in the hour that {zone} repeats, and their "
                "order does not show in which pass.",
                hint="Give that pass's offset, as --time-zone +02:00.",
            )
            return replace(timeline, fault=fault)
        return timeline


def _preference(field: Field, series: pl.Series | None) -> tuple[bool, ...]:
    """Returns a sort key that puts the likeliest time column first. `_time` is InfluxDB's."""
    rows = field.values.to_frame("time").with_columns(series=0 if series is None else series)
    rows = rows.drop_nulls("time")
    is_fixed = len(rows) > rows.n_unique() == rows["series"].n_unique()  # One for each asset.
    constant = is_fixed or rows["time"].n_unique() < 2
    constant = constant and not names.is_sample_timestamp(field.name)
    admin = names.is_admin_timestamp(field.name)
    return field.name != "_time", _is_dotted_clock(field), constant, admin


def _zone_in(name: str) -> str | None:
    if (match := _ZONE_IN_NAME.search(name)) is None or not match[1]:
        return match and "UTC"
    return ("+" if match[1][0] == "+" else "-") + match[1][1:].strip(" ,.")


def _is_dotted_clock(field: Field) -> bool:
    """Tells a clock such as 19.00.00 from a date, by its name or an impossible month."""
    sample = field.values.drop_nulls().head(200)
    if timestamps.parse_dotted_clock(sample) is None:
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


def _abbreviated_parts(fields: list[Field]) -> list[Field]:
    """Returns adjacent columns such as YY, MM, DD, hh and mm, whose order shows what each is."""
    start = next(
        (i for i, f in enumerate(fields) if re.fullmatch(_PART_NAMES[0], f.name.lower())), 0
    )
    pairs = zip(_PART_NAMES, fields[start:], strict=False)
    named = takewhile(lambda pair: re.fullmatch(pair[0], pair[1].name.lower()), pairs)
    return [field for _, field in named]


def _named_parts(fields: list[Field], parts: Sequence[str]) -> list[Field]:
    """Returns the columns with these names, up to the first that is absent."""
    numbers = {field.name.lower(): field for field in fields if field.kind == "number"}
    return [numbers[name] for name in takewhile(numbers.__contains__, parts)]
