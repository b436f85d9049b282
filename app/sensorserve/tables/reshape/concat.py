"""Concatenates tables into a History: their rows in time order, divided into consecutive runs."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, pairwise
from typing import Protocol

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.common.durations import format_duration
from sensorserve.common.runs import is_gap, row_strides, same_period
from sensorserve.common.units import same_unit
from sensorserve.tables.columns.discrete import label_indices
from sensorserve.tables.columns.quality_codes import is_quality
from sensorserve.tables.columns.roles import NotAnInput, is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.clocks import (
    Clocks,
    count_rows,
    fill_missing_times,
    separate_clocks,
)
from sensorserve.tables.table import (
    OTHER_FILES,
    Field,
    Lines,
    Table,
    rows_by_asset,
    steps_within_assets,
)
from sensorserve.tables.time.daylight_saving import HOUR, SQUEEZED_STEP
from sensorserve.tables.time.periods import median_step, usual_period
from sensorserve.tables.time.restarts import logging_order, restarts
from sensorserve.tables.time.timeline import (
    DATE_ORDER_HINT,
    ZONE_HINT,
    Timeline,
    clock_mismatch,
    format_times,
    joined_timeline,
    possible_times,
)
from sensorserve.tables.time.timestamps import DATE_ORDERS, Seconds

log = logging.getLogger(__name__)

_READINGS = None, NotAnInput.CONSTANT, NotAnInput.MOSTLY_MISSING, NotAnInput.EMPTY


class _ColumnSpec(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def unit(self) -> str | None: ...
    @property
    def labels(self) -> Sequence[str] | None: ...


@dataclass(frozen=True)
class History:
    """The rows of all the files, earliest first."""

    table: Table
    order: Indices  # For each row, where it was in the files.
    kept: Mask  # The other rows are filtered out, and only mark where a run ends.
    sampled: Seconds | None = None  # After a join with a lab's file, the time of a row's sample.
    clocks: Clocks | None = None  # Only if the files are not all on one clock.

    @property
    def seconds(self) -> Seconds | None:
        """The rows' times, if they are dates that can be read in only one way."""
        timeline = self.table.timeline
        if timeline is None or timeline.kind != "dates" or timeline.seconds is None:
            return None
        return fill_missing_times(timeline.seconds)

    def take(self, rows: Indices) -> "History":
        """Returns the history with only these rows, in this order."""
        if len(rows) == self.table.rows and (np.diff(rows) > 0).all():
            return self
        sampled = None if self.sampled is None else self.sampled[rows]
        clocks = self.clocks and self.clocks.take(rows)
        return History(self.table.take(rows), self.order[rows], self.kept[rows], sampled, clocks)

    def only_kept(self) -> "History":
        """Returns the history with only its kept rows."""
        return self.take(np.flatnonzero(self.kept))

    @property
    def period(self) -> float | None:
        """The usual seconds between an asset's rows, if its clock is in seconds."""
        timeline = self.table.timeline
        if self.clocks:
            steps, repeated = self._steps(self.clocks.times)
        elif timeline and timeline.is_in_seconds and timeline.seconds is not None:
            steps, repeated = self._steps(timeline.seconds)
        else:
            return None
        steps = steps[~repeated & (steps > 0)]
        return usual_period(steps) if len(steps) else None

    def in_runs(
        self, period: float | None, *, quiet: bool = False
    ) -> tuple["History", list[slice]]:
        """Returns the kept rows by asset, and the runs of consecutive ones."""
        history, strides = self.with_strides(period, quiet=quiet)
        edges = [0, *(np.flatnonzero(strides[1:] == 0) + 1).tolist(), len(strides)]
        return history, [slice(*ends) for ends in pairwise(edges)]

    def with_strides(
        self, period: float | None = None, averaged_rows: int = 1, *, quiet: bool = False
    ) -> tuple["History", Indices]:
        """Returns the kept rows by asset, and their `row_strides` at `period` or the median step.

        `period` is the model's, if it has one. Rows that come at another rate are refused.
        """
        if (actual := self.period) and period and not same_period(actual, period):
            raise TableError(
                f"{self.table.source} has a row every {format_duration(actual)}, but the model "
                f"needs one every {format_duration(period)}.",
                hint=f"Give --every {format_duration(period)}.",
            )
        source = self.table.source
        if self.table.timeline is None and not quiet:
            log.info("%s has no timestamps, so its rows are taken to be consecutive.", source)
        clock, series = self._clock(), self._series()
        steps, repeated = self._steps(clock)
        if (timeline := self.table.timeline) and 2 * repeated.sum() > len(steps):
            last = format_times(np.array(min(timeline.repeats)), zoned=False)[0]
            raise TableError(
                f"{source} repeats its times up to {last}, as when the clocks go back. Without "
                "their time zone, most of its rows cannot be placed.",
                hint=ZONE_HINT,
            )
        if 2 * (steps == 0).sum() > len(steps):
            raise TableError(
                f"Most rows of {source} share their timestamp with another. A model with a window "
                "needs one row for each time.",
                hint="Give each asset its own file, or give --asset-column.",
            )
        steps = steps[~repeated]
        period = (actual and period) or (median_step(steps) if (steps > 0).any() else 1)
        if self.clocks:
            clock = np.where(self.clocks.in_seconds, clock, clock * period)
        strides = np.concatenate([row_strides(clock[s], period, averaged_rows) for s in series])
        rows = np.concatenate(series)
        if timeline and is_gap(period + HOUR, period):  # The times hide an hour there.
            strides[1:] *= ~timeline.touches_repeat(clock[rows])
        kept = self.kept[rows]
        run = np.cumsum((strides == 0) | ~kept)[kept]
        return self.take(rows[kept]), strides[kept] * (np.diff(run, prepend=-1) == 0)

    def _series(self) -> list[Indices]:
        """Returns the rows of each asset on each clock."""
        assets = list(rows_by_asset(self.table).values())
        return (
            [part for rows in assets for part in self.clocks.split(rows)] if self.clocks else assets
        )

    def _steps(self, clock: Seconds) -> tuple[Seconds, Mask]:
        """Returns the steps between each asset's times, and which a repeated hour makes false."""
        series = self._series()
        rows, owners = np.concatenate(series), np.repeat(range(len(series)), [*map(len, series)])
        timed = ~np.isnan(clock[rows]) & (self.clocks.in_seconds[rows] if self.clocks else True)
        times, within = clock[rows[timed]], np.diff(owners[timed]) == 0
        steps, timeline = np.diff(times), self.table.timeline
        repeated = timeline.touches_repeat(times) if timeline else np.zeros(len(steps), bool)
        return steps[within], (repeated & (steps < 2 * SQUEEZED_STEP))[within]

    def _clock(self) -> Seconds:
        source, timeline = self.table.source, self.table.timeline
        if self.clocks:
            return self.clocks.times
        if timeline is None:
            return count_rows(self.table)
        if timeline.seconds is None:
            raise TableError(
                f"The gaps in {source} cannot be found, since its dates are ambiguous.",
                hint=DATE_ORDER_HINT,
            )
        return fill_missing_times(timeline.seconds)


def combine(tables: Sequence[Table], *, samples: bool = False) -> History:
    """Concatenates the tables and sorts the rows by their timestamps, if they have any.

    A column that a file lacks is missing in that file's rows. Files with no reading in common are
    refused, unless they hold a lab's `samples`.
    """
    if tables[1:] and not samples:
        _refuse_disjoint(tables)
    source = tables[0].source
    if tables[1:] and not source.endswith(OTHER_FILES):
        source += OTHER_FILES
    order, timeline = _order(tables, source)
    notes, fields, taken = [], [], set()
    if (np.diff(order) < 0).any():
        notes.append("Sorted the rows by their timestamps.")
    for table in tables:
        for field in table.fields:
            if id(field) in taken:
                continue
            parts = [other.get(field.name) for other in tables]
            parts = [None if id(part) in taken else part for part in parts]
            taken |= {id(part) for part in parts if part}
            if lacking := [t.source for t, part in zip(tables, parts, strict=True) if not part]:
                notes.append(f"{field.name!r} is not in {', '.join(lacking)}.")
            fields.append(join_fields(parts, tables))
    rows = np.arange(len(order))
    columns = frozenset().union(*(table.file_columns for table in tables))
    lines = Lines.joined([table.lines for table in tables])
    joined = Table(source, fields, notes, timeline, file_columns=columns, lines=lines)
    return History(joined, rows, np.ones(len(rows), bool), clocks=separate_clocks(tables)).take(
        order
    )


def _order(tables: Sequence[Table], source: str) -> tuple[Indices, Timeline | None]:
    """Returns the order that sorts the rows, and the timeline of the rows before they are sorted.

    Only dates can interleave files. Without them, the files are taken to be in order already.
    """
    timelines = [table.timeline for table in tables if table.timeline]
    if not timelines:
        return np.arange(sum(table.rows for table in tables)), None
    choices, first = possible_times(timelines), timelines[0]
    all_timed = len(timelines) == len(tables) and len({t.kind for t in timelines}) == 1
    orders = []
    for choice in choices:
        times, parts, start = iter(choice), [], 0
        for table in tables:
            rows = _order_in_file(table, next(times)) if table.timeline else np.arange(table.rows)
            parts.append(rows + start)
            start += table.rows
        order = np.concatenate(parts)
        if all_timed and first.kind == "dates":
            seconds = np.concatenate([*map(fill_missing_times, choice)])
            order = order[np.argsort(seconds[order], kind="stable")]
        orders.append(order)
    if any(not np.array_equal(order, orders[0]) for order in orders):
        raise TableError(
            f"The dates in {tables[0].source} could have the day or the month first, and the order "
            "of the rows depends on which.",
            hint=DATE_ORDER_HINT,
        )
    if mismatch := clock_mismatch(timelines):
        log.info("%s No window or sensor check reaches from one to the other.", mismatch)
    if untimed := [table.source for table in tables if not table.timeline]:
        mismatch = TableError(f"{untimed[0]} has no timestamps.")
    joined = [np.concatenate(choice) for choice in choices] if all_timed else []
    by_order = dict(zip(DATE_ORDERS, joined, strict=False))
    fault = next((t.join_fault for t in timelines if t.join_fault), mismatch)
    return orders[0], replace(
        joined_timeline(timelines, source), by_order=by_order, join_fault=fault
    )


def _order_in_file(table: Table, seconds: Seconds) -> Indices:
    """Sorts one file's rows. Equal times, and a clock that restarts, keep the order of logging."""
    seconds, dated = fill_missing_times(seconds), table.timeline and table.timeline.kind == "dates"

    def in_order(times: Seconds) -> Indices:
        rows = logging_order(times)
        return rows if not dated and restarts(times) else rows[times[rows].argsort(kind="stable")]

    order = in_order(seconds)
    if not dated and table.assets is not None:  # Each asset has a clock of its own.
        places = order.argsort()
        for rows in rows_by_asset(table).values():
            order[np.sort(places[rows])] = rows[in_order(seconds[rows])]
    return order


def _refuse_disjoint(tables: Sequence[Table]) -> None:
    """Refuses files with different readings, since no stacked row would have them all."""
    joined, apart = [tables[0]], list(tables[1:])
    for table in joined:  # It grows by each file that shares a reading with one before.
        shares = [_has_a_reading_of(table, t) or _has_a_reading_of(t, table) for t in apart]
        joined += compress(apart, shares)
        apart = [other for other, shared in zip(apart, shares, strict=True) if not shared]
    if not apart:
        return
    shorter, longer = sorted((apart[0], tables[0]), key=lambda table: table.rows)
    hint = "Put their columns side by side in one file, or give each a column of timestamps."
    if shorter.timeline and longer.timeline:
        steps = steps_within_assets(longer, longer.timeline.first_guess)
        hint = (
            f"To put their columns side by side, give --every "
            f"{format_duration(usual_period(steps) if steps.any() else 1)}. To join lab "
            f"results by time, give --lab {shlex.quote(shorter.source)} in place of that file."
        )
    message = f"{tables[0].source} and {apart[0].source} have no column of readings in common."
    raise TableError(message, hint=hint)


def _has_a_reading_of(table: Table, other: Table) -> bool:
    """Returns whether it has a column of the other's readings, unlike an index or a comment."""
    fields = [f for f in other.fields if not (f.role or is_timestamp(f))]
    readings = (
        field
        for field in fields
        if field.discrete or why_not_an_input(field) in _READINGS
        if not (is_quality(field) or is_remark(field))
    )
    if (first := next(readings, None)) is None:
        return any(table.get(field.name) for field in fields)
    return any(table.get(field.name) for field in chain([first], readings))


def readings_for(
    table: Table, columns: Sequence[_ColumnSpec], *, measured: bool = False
) -> Float64Array:
    """Returns a [rows, columns] array in the order of `columns`, with NaN for a missing value.

    A category is the index of its label. `measured` leaves out values that are only held from an
    earlier row.
    """
    readings = np.empty((table.rows, len(columns)))
    for i, column in enumerate(columns):
        field = table.find(column.name)
        if not same_unit(field.unit, column.unit):
            raise _unit_mismatch(table, field, column.unit, "the model")
        if field.role == "ignored":
            message = f"The model needs {field.name!r}, which is ignored."
            raise TableError(message, hint="Take it out of --ignore.")
        field = field.measured() if measured else field
        readings[:, i] = label_indices(field, column.labels) if column.labels else field.numbers()
        if field.kind == "text" and field.values.count() and np.isnan(readings[:, i]).all():
            example = field.values.drop_nulls()[0][:40]
            raise TableError(
                f"{table.source}: the column {field.name!r} holds no number, only text such as "
                f"{example!r}.",
                hint="If that means a missing reading, give it to --missing.",
            )
    return readings


def join_fields(parts: Sequence[Field | None], tables: Sequence[Table]) -> Field:
    """Concatenates each table's part of one column. It is missing where a table has none."""
    present = [part for part in parts if part]
    kind = min((part.kind for part in present), key=("number", "time", "text", "empty").index)
    unit = next((part.unit for part in present if part.unit), None)
    fault = next((part.fault for part in present if part.fault), None)
    values, held, words = [], [], Counter[str]()
    for part, table in zip(parts, tables, strict=True):
        if part and not same_unit(part.unit, unit):
            fault = fault or _unit_mismatch(table, part, unit, "an earlier file")
        if part and part.kind == kind:
            values.append(part.values if kind == "number" else part.values.cast(pl.String))
            words.update(part.missing_words)
        else:
            dtype = pl.Float64 if kind == "number" else pl.String
            values.append(pl.Series(dtype=dtype).clear(table.rows))
        held.append(part.held if part and part.held is not None else np.zeros(table.rows, bool))
    return replace(
        present[0],
        kind=kind,
        unit=unit,
        values=pl.concat(values),
        missing_words=words,
        fault=fault,
        steady=any(part.steady for part in present),
        doubt=next((part.doubt for part in present if part.doubt), None),
        target_fault=next((part.target_fault for part in present if part.target_fault), None),
        held=np.concatenate(held) if any(map(np.any, held)) else None,
    )


def _unit_mismatch(table: Table, field: Field, unit: str | None, other: str) -> TableError:
    return TableError(
        f"{table.source} has {field.name!r} in {field.unit}, but {other} has it in {unit}.",
        hint=f"Convert it or, if they are the same unit, give --unit '{field.name}={unit}'.",
    )
