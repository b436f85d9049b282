"""Finds the values of a target that are no measurements, but were copied from earlier ones.

A historian holds or interpolates a lab result until the next, and a stuck analyser repeats itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.tables.columns.relations import MIN_FIT_ROWS, Readings, find_stuck, runs_of
from sensorserve.tables.columns.sentinels import count_of, is_reading
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.table import rows_by_asset

KEEP_HELD_HINT = "If it was measured in every row, give --keep-held."
_MIN_LEVELS = 10  # A target that keeps returning to fewer values is a state or a set point.
_BETTER = 0.9

# Says whether the readings explain the target better at the first positions than at the second.
_Evidence = Callable[[Indices, Indices], bool]


def blank_held_targets(
    history: History, targets: Sequence[str], *, keep_stuck: bool = False
) -> tuple[History, dict[str, str]]:
    """Returns the history with the copies missing, and a note for each such target."""
    table, notes = history.table, {}
    fields = {field.name: field for field in table.fields}
    names = [field.name for name in targets if (field := table.get(name))]
    for name in names:
        target = fields[name].measured()
        if target.discrete or target.fault or target.kind != "number":
            continue
        values = target.numbers()
        parts = [rows[~np.isnan(values[rows])] for rows in rows_by_asset(table).values()]
        if len(rows := np.concatenate(parts)) < MIN_FIT_ROWS:
            continue
        series, is_fresher = values[rows], _evidence(history, name, names, rows)
        starts = np.isin(rows, [part[0] for part in parts if len(part)])
        if (copies := _held(series, starts, is_fresher)).any():
            cause = "holds each result until the next"
        elif (copies := _interpolated(series, starts, is_fresher)).any():
            cause = "is interpolated between its results"
        else:
            copies, cause = find_stuck(series) & (not keep_stuck), "is stuck for a time"
        if count := int(history.kept[rows[copies]].sum()):
            fields[name] = replace(target, values=target.values.clone().scatter(rows[copies], None))
            notes[name] = f"{name!r} {cause}, so it is left out of {count_of(count, 'row')}."
    return replace(history, table=replace(table, fields=[*fields.values()])), notes


def _evidence(history: History, name: str, targets: Sequence[str], rows: Indices) -> _Evidence:
    """Returns the test that spares a real step, or a result stamped on its batch's earlier rows."""

    def is_fresher(fresh: Indices, stale: Indices) -> bool:
        table, errors = history.table, []
        others = [f for f in table.fields if f.name not in targets and not f.doubt]
        inputs = {field.name: field.numbers() for field in others if is_reading(field)}
        readings = Readings(inputs | {name: table.find(name).measured().numbers()})
        for positions in fresh, stale:
            chosen = np.zeros(table.rows, bool)
            chosen[rows[positions]] = True
            errors.append(readings.error(name, inputs, *[chosen & history.kept] * 2))
        return not errors[0] >= _BETTER * errors[1]  # With too few results, the pattern decides.

    return is_fresher


def _held(series: Float64Array, starts: Mask, is_fresher: _Evidence) -> Mask:
    """Returns the repeats, if the series is a staircase. A series' first value has no known age.

    One that moves to its next level is only rounded, and so is right in every row.
    """
    changes = (np.diff(series, prepend=np.nan) != 0) | starts
    first = np.flatnonzero(changes)
    last = np.append(first[1:], len(series)) - 1
    levels, ranks = np.unique(series[first], return_inverse=True)
    inner = ~starts[first]
    is_held = (
        np.mean(last > first) > 0.75
        and len(levels) >= min(_MIN_LEVELS, len(first))
        and np.count_nonzero(np.abs(np.diff(ranks))[inner[1:]] > 1) > inner.sum() / 2
        and is_fresher(first[inner], last[inner])
    )
    return np.asarray((~changes | starts) & is_held)


def _interpolated(series: Float64Array, starts: Mask, is_fresher: _Evidence) -> Mask:
    """Returns the rows between the corners, if the series is made of joined straight lines."""
    resolution = np.diff(np.unique(series)).min(initial=np.inf)
    rounding = 2.5 * max(resolution, float(np.finfo(np.float32).eps * np.abs(series).max()))
    bends = np.pad(np.diff(series, 2), 1)
    bends[(np.abs(bends) <= rounding) | starts | np.roll(starts, -1)] = 0
    corners, runs = bends != 0, runs_of(bends != 0)
    jumps = np.count_nonzero(np.sign(bends[1:]) * np.sign(bends[:-1]) < 0)  # As at a reset.
    if len(runs) < MIN_FIT_ROWS or corners.mean() > 0.5 or jumps > len(runs) / 10:
        return np.zeros(len(series), bool)
    known = np.flatnonzero(corners)
    lines = np.interp(np.arange(len(series)), known, series[known])
    is_straight = np.median(np.abs(series - lines)) <= rounding
    middles = (runs[:-1, 1] + runs[1:, 0]) // 2
    return np.asarray(~corners & (is_straight and is_fresher(runs[:-1, 0], middles)))
