"""Fills the empty cells of a wide table's columns that are written only when they change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.common.runs import is_gap
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import join_fields
from sensorserve.tables.reshape.holds import FOREVER, Declared, doubt_about, notes_on_holds
from sensorserve.tables.reshape.on_change import SECOND, Activity, Logging, Trace
from sensorserve.tables.table import (
    OTHER_FILES,
    Field,
    Table,
    fold_name,
    rows_by_asset,
    steps_within_assets,
)
from sensorserve.tables.time.periods import usual_period
from sensorserve.tables.time.timeline import possible_times

_MANY_RESULTS = 8  # By then a set point has usually come back to an earlier level.


def empty_cells(table: Table) -> dict[str, pl.Series]:
    """Returns which cells are empty, before parsing makes words and sentinels missing too."""
    return {
        field.name: field.values.is_null() for field in table.fields if field.values.has_nulls()
    }


def hold_sparse_columns(
    tables: Sequence[Table], empty: Sequence[Mapping[str, pl.Series]], options: ReadOptions
) -> list[Table]:
    """Returns the tables with the last value in each `empty` cell of a column logged on change.

    A lab's column is as sparse, so a column needs a model, a flag or clear evidence to be filled.
    Files that follow each other with no gap are judged and filled as one.
    """
    tables = list(tables)
    for chain in _chains(tables) if any(empty) else ():
        filled = _fill_chain([tables[i] for i in chain], [empty[i] for i in chain], options)
        for i, table in zip(chain, filled, strict=True):
            notes = notes_on_holds(table.fields) if options.every is None else []
            tables[i] = replace(table, notes=table.notes + notes)
    return tables


def _chains(tables: Sequence[Table]) -> list[list[int]]:
    """Groups the tables' positions so that each starts one step after the one before it ends."""
    dated = {
        i: timeline
        for i, table in enumerate(tables)
        if (timeline := table.timeline) and timeline.kind == "dates" and not timeline.fault
        if timeline.by_order and not np.isnan(timeline.first_guess).all()
    }
    choices = possible_times([*dated.values()]) if len(dated) > 1 else []
    times = dict(zip(dated, choices[0], strict=True)) if len(choices) == 1 else {}
    chains = [[i] for i in range(len(tables)) if i not in times]
    order = sorted(times, key=lambda i: np.nanmin(times[i]))
    chains += [[i] for i in order[:1]]
    for before, i in pairwise(order):
        step = np.nanmin(times[i]) - np.nanmax(times[before])
        steps = steps_within_assets(tables[before], times[before])
        is_next = step >= 0 and steps.any() and not is_gap(step, usual_period(steps))
        if is_next and dated[before].zoned == dated[i].zoned:
            chains[-1].append(i)
        else:
            chains.append([i])
    return chains


def _fill_chain(
    tables: list[Table], empty: list[Mapping[str, pl.Series]], options: ReadOptions
) -> list[Table]:
    joined = _joined(tables)
    if joined.timeline and not joined.timeline.by_order:
        return tables
    assets = list(rows_by_asset(joined).values())
    if joined.timeline:
        seconds = joined.timeline.first_guess
        assets = [rows[~np.isnan(seconds[rows])] for rows in assets]
        assets = [rows[seconds[rows].argsort(kind="stable")] for rows in assets if len(rows)]
    declared, resampled = Declared.of(joined.fields, options), options.every is not None
    fields = [{field.name: field for field in table.fields} for table in tables]
    starts = np.cumsum([0, *(table.rows for table in tables)])
    opens = np.zeros(joined.rows, bool)  # The rows at the time that a later file starts.
    for start, end in pairwise(starts[1:]) if joined.timeline else ():
        opens[start:end] = seconds[start:end] == np.nanmin(seconds[start:end])
    for field in joined.fields:
        if field.role or not (field.kind == "number" or field.discrete):
            continue
        parts = [table.get(field.name) for table in tables] if tables[1:] else [field]
        is_empty = np.zeros(joined.rows, bool)  # A file that lacks the column ends the hold.
        for part, cells, start in zip(parts, empty, starts, strict=False):
            if part and part.name in cells:
                is_empty[start : start + len(part.values)] = cells[part.name].to_numpy()
        if not is_empty.any():
            continue
        judged = _judged(joined, field, is_empty, opens, assets, declared, resampled=resampled)
        for part, own, span in zip(parts, fields, pairwise(starts), strict=True):
            if part and judged is not field:
                new = judged.take(np.arange(*span))
                own[part.name] = replace(
                    part,
                    kind=new.kind,
                    values=new.values,
                    held=new.held,
                    steady=new.steady,
                    doubt=new.doubt,
                )
    return [replace(t, fields=[*own.values()]) for t, own in zip(tables, fields, strict=True)]


def _joined(tables: list[Table]) -> Table:
    """Returns the rows of a chain's files as one table."""
    if len(tables) == 1:
        return tables[0]
    timelines = [table.timeline for table in tables if table.timeline]
    timeline = timelines[0].with_times(np.concatenate(possible_times(timelines)[0]))
    names = {fold_name(field.name): field.name for table in tables for field in table.fields}
    columns = ([table.get(name) for table in tables] for name in names.values())
    fields = [join_fields(parts, tables) for parts in columns]
    return Table(tables[0].source + OTHER_FILES, fields, [], timeline)


def steady_in_some(tables: Sequence[Table], options: ReadOptions) -> list[str]:
    """Returns the columns that one file shows to be written on change, and another left sparse."""
    fields = [field for table in tables for field in table.fields]
    steady = {field.name for field in fields if field.steady}.difference(options.steady)
    return sorted(steady & {f.name for f in fields if not f.steady and f.values.has_nulls()})


def _judged(
    table: Table,
    field: Field,
    empty: Mask,
    opens: Mask,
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
    traces = [_trace(field, rows, empty, opens) for rows in assets]
    if is_steady:  # Unless this file writes it in every row, where an empty cell is a lost value.
        repeats = any(((t.changes == 0) & (t.steps == 1)).any() for t in traces)
        return field if repeats else _filled(table, field, empty, assets, FOREVER)
    unclear = False
    for rows, trace in zip(assets, traces, strict=True):
        kind = trace.logging(Activity([np.arange(len(rows))]), 1)
        starts_full = not empty[rows[0]]  # A logger writes every value once as it starts.
        if starts_full and kind in (Logging.SCANNED, Logging.PERHAPS_ON_CHANGE):
            kind = _by_its_levels(trace, kind)
        if kind is Logging.IN_RAMPS or (kind is Logging.ON_CHANGE and starts_full):
            return _filled(table, field, empty, assets, FOREVER)
        unclear |= kind in (Logging.ON_CHANGE, Logging.WITH_HEARTBEAT)
        unclear |= kind is Logging.PERHAPS_ON_CHANGE and starts_full
    if not unclear:
        return field
    return replace(field, doubt=doubt_about(table.source, field.name, "is mostly empty", "0s"))


def _trace(field: Field, rows: Indices, empty: Mask, opens: Mask) -> Trace:
    """Returns the written values by their row, but not those that each new file only restates."""
    at = np.flatnonzero(~empty[rows])
    trace, is_first = Trace(field.take(rows[at]), at), opens[rows[at[1:]]]
    restated = is_first & (trace.changes == 0)
    if (is_first & ~restated).sum() >= min(restated.sum(), (~is_first).sum()):
        return trace  # As for a lab's result at midnight, which repeats by chance.
    at = at[np.r_[True, ~restated]]
    return Trace(field.take(rows[at]), at)


def _by_its_levels(trace: Trace, kind: Logging) -> Logging:
    """Tells a set point from a lab result by its values, where its times leave that open.

    People set round numbers and return to them. A lab's results seldom recur.
    """
    values = trace.values[np.isfinite(trace.values)]
    levels = np.unique(values)
    if (trace.changes == 0).any() or len(levels) < 3:
        return kind
    if _are_round(levels):
        return Logging.ON_CHANGE if trace.would_have_repeated() else Logging.PERHAPS_ON_CHANGE
    return Logging.SCANNED if len(levels) >= max(_MANY_RESULTS, 0.8 * len(values)) else kind


def _are_round(levels: Float64Array) -> bool:
    """Returns whether the last digit that any of them needs is 0 or 5 in all."""
    digits = next((n for n in range(5) if (levels.round(n) == levels).all()), None)
    return digits is not None and not (np.round(levels * 10**digits) % 5).any()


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
