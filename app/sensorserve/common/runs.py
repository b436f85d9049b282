"""Decides whether rows are consecutive, for files, frames, the prediction log and the stream.

A run is a stretch of rows that come once each period. No window or sensor check may reach across
the start of one. For a model that averages, a run goes on across a small gap, whose rows are blank.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask

_JITTER = 0.5  # How far a step between two rows may be from the period, as a share of it.
_PERIOD_TOLERANCE = 0.1


def run_starts(seconds: Float64Array, period: float) -> Mask:
    """Returns which rows do not follow the row before them. The times come oldest first.

    The first row starts a run, as does one that comes early, after a gap, or with NaN for a time.
    """
    steps = np.diff(seconds, prepend=np.nan)
    # One short step makes up for a late row. Two together are another sampling rate.
    short = np.pad(is_gap(period, steps), 1)
    faster = short[1:-1] & (short[:-2] | short[2:])
    return np.asarray(~(steps >= (1 - _JITTER) * period) | is_gap(steps, period) | faster)


def row_strides(seconds: Float64Array, period: float, averaged_rows: int = 1) -> Indices:
    """Returns how many places each row comes after the one before it, or 0 if it starts a run.

    Within an average, an early or a late row continues the run, as long as the time that is
    averaged has at least half of its rows, as training requires, and hardly more than all of them.
    So the blank rows grow no faster than the real ones.
    """
    starts = run_starts(seconds, period)
    if averaged_rows == 1 or not starts[1:].any():
        return (~starts).astype(np.intp)
    steps = np.diff(seconds, prepend=np.nan) / period
    breaks = ~((steps >= 0) & (steps < averaged_rows // 2 + 1 + _JITTER))
    strides = np.where(starts & ~breaks, np.rint(steps), 1).clip(1).astype(np.intp)
    clock, places = np.where(breaks, averaged_rows, steps).cumsum(), strides.cumsum()
    first = clock.searchsorted(clock - averaged_rows + _JITTER)
    due = np.minimum(clock - np.maximum.accumulate(clock * breaks) + 1, averaged_rows)
    is_sparse = 2 * (np.arange(len(clock)) + 1 - first) < due
    is_crowded = places + 1 - places[first] > (1 + _PERIOD_TOLERANCE) * np.ceil(due)
    return np.where(breaks | (starts & (is_sparse | is_crowded)), 0, strides)


def row_places(strides: Indices) -> Indices:
    """Returns each row's position once the blank rows are in place."""
    return np.asarray(np.maximum(strides, 1).cumsum() - 1)


def with_blank_rows(readings: Float64Array, strides: Indices) -> tuple[Float64Array, list[slice]]:
    """Returns the readings with a row of NaN for each that a run lacks, and the runs."""
    places = row_places(strides)
    if len(places) and places[-1] >= len(readings):
        given, readings = readings, np.full((places[-1] + 1, readings.shape[1]), np.nan)
        readings[places] = given
    edges = [0, *places[1:][strides[1:] == 0].tolist(), len(readings)]
    return readings, [slice(*ends) for ends in pairwise(edges)]


def last_run_length(seconds: Float64Array, period: float) -> int:
    """Returns how many of the latest rows are consecutive. The times come oldest first."""
    return len(seconds) - int(np.flatnonzero(run_starts(seconds, period)).max(initial=0))


def is_gap(step: Any, period: Any) -> Any:
    """Returns whether a row is missing within this step. It takes numbers, arrays or SQL."""
    return step > (1 + _JITTER) * period


def same_period(found: float, wanted: float) -> bool:
    """Returns whether rows at the period `found` can stand for rows at the period `wanted`."""
    return abs(found / wanted - 1) <= _PERIOD_TOLERANCE
