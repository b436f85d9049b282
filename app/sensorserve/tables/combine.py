"""Joins several files' rows, matching their columns by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.tables.runs import consecutive_runs, other_clock
from sensorserve.tables.table import Field, Table, TableError
from sensorserve.tables.times import Seconds, timeline
from sensorserve.tables.units import same_unit


class ColumnSpec(Protocol):
    """The name and unit of a column that a caller needs from a table."""

    @property
    def name(self) -> str: ...
    @property
    def unit(self) -> str | None: ...


@dataclass(frozen=True)
class History:
    """The rows of all the files, earliest first."""

    table: Table
    seconds: Seconds | None
    order: NDArray[np.intp]  # For each row, where it was in the files.

    def in_runs(self, window: int) -> tuple["History", list[slice]]:
        """Returns the rows in time order, and the runs that a window must keep within.

        A window needs the order more than training does, so any kind of clock sets it.
        """
        table, seconds, order = self.table, self.seconds, self.order
        if window == 1:
            return self, [slice(0, table.rows)]
        if seconds is None and (seconds := other_clock(table)) is not None:
            chosen = np.argsort(seconds, kind="stable")
            fields = [replace(field, values=field.values[chosen]) for field in table.fields]
            table, seconds, order = replace(table, fields=fields), seconds[chosen], order[chosen]
        return History(table, seconds, order), consecutive_runs(table.source, table.rows, seconds)


def combine(tables: Sequence[Table], date_order: str | None) -> History:
    """Concatenates the tables and sorts the rows by their timestamps, if they have any.

    A column that a file lacks is missing in that file's rows.
    """
    times = timeline(tables, date_order)
    notes, fields, taken = [], [], set()
    in_order = bool((np.diff(times.order) > 0).all())
    if not in_order:
        notes.append("Sorted the rows by their timestamps.")
    for table in tables:
        for field in table.fields:
            if id(field) in taken:
                continue
            parts = [each.get(field.name) for each in tables]
            parts = [None if id(part) in taken else part for part in parts]
            taken |= {id(part) for part in parts if part}
            if lacking := [t.source for t, part in zip(tables, parts, strict=True) if not part]:
                notes.append(f"{field.name!r} is not in {', '.join(lacking)}.")
            joined = _join(field, parts, tables)
            fields.append(
                joined if in_order else replace(joined, values=joined.values[times.order])
            )
    source = tables[0].source + (" (with the other files)" if len(tables) > 1 else "")
    return History(Table(source, fields, notes), times.seconds, times.order)


def _join(first: Field, parts: list[Field | None], tables: Sequence[Table]) -> Field:
    found = [part for part in parts if part]
    kind = next(k for k in ("number", "time", "text", "empty") if any(p.kind == k for p in found))
    unit = next((part.unit for part in found if part.unit), None)
    fault = next((part.fault for part in found if part.fault), None)
    values, words = [], Counter[str]()
    for part, table in zip(parts, tables, strict=True):
        if part and not same_unit(part.unit, unit):
            fault = fault or _unit_mismatch_message(table, part, unit, "an earlier file")
        if part and part.kind == kind:
            values.append(part.values if kind == "number" else part.values.cast(pl.String))
            words.update(part.words)
        else:
            dtype = pl.Float64 if kind == "number" else pl.String
            values.append(pl.Series(dtype=dtype).clear(table.rows))
    return replace(first, kind=kind, unit=unit, values=pl.concat(values), words=words, fault=fault)  # type: ignore[arg-type]


def readings_for(table: Table, columns: Sequence[ColumnSpec]) -> NDArray[np.float64]:
    """Returns a [rows, columns] array in the order of `columns`, with NaN for a missing value."""
    readings = np.empty((table.rows, len(columns)))
    for i, column in enumerate(columns):
        field = table.find(column.name)
        if not same_unit(field.unit, column.unit):
            raise TableError(_unit_mismatch_message(table, field, column.unit, "the model"))
        if field.kind == "text":
            example = field.values.drop_nulls()[0][:40]
            raise TableError(
                f"{table.source}: the column {field.name!r} holds no number, only text such as "
                f"{example!r}. If that means a missing reading, give it to --missing."
            )
        readings[:, i] = field.numbers()
    return readings


def _unit_mismatch_message(table: Table, field: Field, unit: str | None, other: str) -> str:
    return (
        f"{table.source} has {field.name!r} in {field.unit}, but {other} has it in {unit}. "
        f"Convert it or, if they are the same unit, give --unit '{field.name}={unit}'."
    )
