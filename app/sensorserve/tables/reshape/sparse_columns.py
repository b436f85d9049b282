"""Fills the empty cells of a wide table's columns that are written only when they change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from sensorserve.common.arrays import Indices, Mask
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.holds import FOREVER, Declared, doubt_about, notes_on_holds
from sensorserve.tables.reshape.on_change import SECOND, Activity, Logging, Trace
from sensorserve.tables.table import Field, Table, rows_by_asset


def empty_cells(table: Table) -> dict[str, pl.Series]:
    """Returns which cells are empty, before parsing makes words and sentinels missing too."""
    return {
        field.name: field.values.is_null() for field in table.fields if field.values.has_nulls()
    }


def hold_sparse_columns(
    table: Table, empty: Mapping[str, pl.Series], options: ReadOptions
) -> Table:
    """Returns the table with the last value in each `empty` cell of a column logged on change.

    A lab's column is as sparse, so a column needs a model, a flag or clear evidence to be filled.
    """
    if not empty or (table.timeline and not table.timeline.by_order):
        return table
    declared, fields = Declared.of(table.fields, options), []
    resampled = options.every is not None
    assets = list(rows_by_asset(table).values())
    if table.timeline:
        seconds = table.timeline.first_guess
        assets = [rows[~np.isnan(seconds[rows])] for rows in assets]
        assets = [rows[seconds[rows].argsort(kind="stable")] for rows in assets if len(rows)]
    for field in table.fields:
        is_reading = field.kind == "number" or field.discrete
        if field.name in empty and is_reading and not field.role:
            field = _judged(
                table, field, empty[field.name].to_numpy(), assets, declared, resampled=resampled
            )
        fields.append(field)
    notes = [] if resampled else notes_on_holds(fields)
    return replace(table, fields=fields, notes=table.notes + notes)


def steady_in_some(tables: Sequence[Table], options: ReadOptions) -> list[str]:
    """Returns the columns that one file shows to be written on change, and another left sparse."""
    fields = [field for table in tables for field in table.fields]
    steady = {field.name for field in fields if field.steady}.difference(options.steady)
    return sorted(steady & {f.name for f in fields if not f.steady and f.values.has_nulls()})


def _judged(
    table: Table,
    field: Field,
    empty: Mask,
    assets: list[Indices],
    declared: Declared,
    *,
    resampled: bool,
) -> Field:
    if (limit := declared.limits.get(field.name)) is not None:
        # Resampling applies the limit itself, from the time of each written value.
        return _filled(table, field, empty, assets, FOREVER if limit and resampled else limit)
    is_steady = field.name in declared.steady
    if not is_steady and 2 * empty.sum() <= len(empty):
        return field
    written = [np.flatnonzero(~empty[rows]) for rows in assets]
    traces = [Trace(field.take(rows[at]), at) for rows, at in zip(assets, written, strict=True)]
    if is_steady:  # Unless this file writes it in every row, where an empty cell is a lost value.
        repeats = any(((t.changes == 0) & (t.steps == 1)).any() for t in traces)
        return field if repeats else _filled(table, field, empty, assets, FOREVER)
    unclear = False
    for rows, trace in zip(assets, traces, strict=True):
        kind = trace.logging(Activity([np.arange(len(rows))]), 1)
        starts_full = not empty[rows[0]]  # A logger writes every value once as it starts.
        if kind is Logging.IN_RAMPS or (kind is Logging.ON_CHANGE and starts_full):
            return _filled(table, field, empty, assets, FOREVER)
        unclear |= kind in (Logging.ON_CHANGE, Logging.WITH_HEARTBEAT)
        unclear |= kind is Logging.PERHAPS_ON_CHANGE and starts_full
    if not unclear:
        return field
    return replace(field, doubt=doubt_about(table.source, field.name, "is mostly empty", "0s"))


def _filled(table: Table, field: Field, empty: Mask, assets: list[Indices], limit: int) -> Field:
    source, own = np.arange(len(empty)), np.arange(len(empty))
    for rows in assets if limit else ():
        latest = np.maximum.accumulate(np.where(empty[rows], 0, np.arange(len(rows))))
        source[rows] = rows[latest]
    if 0 < limit < FOREVER:
        if not (table.timeline and table.timeline.is_in_seconds):
            raise TableError(
                f"{table.source} has no timestamps to tell the age of {field.name!r} by.",
                hint="Give --time-column, or a --stale-after of never or 0s.",
            )
        seconds = table.timeline.first_guess
        source = np.where((seconds - seconds[source]) * SECOND <= limit + 0.5, source, own)
    values = field.values.gather(source)
    held = empty & values.is_not_null().to_numpy()
    return replace(field, values=values, held=held if held.any() else None, steady=limit == FOREVER)
