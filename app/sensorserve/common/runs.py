"""Decides whether rows are consecutive, for files, frames, the prediction log and the stream.

A run is a stretch of rows that come once each period. No window or sensor check may reach across
the start of one.
"""

from typing import Any

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask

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


def last_run_length(seconds: Float64Array, period: float) -> int:
    """Returns how many of the latest rows are consecutive. The times come oldest first."""
    return len(seconds) - int(np.flatnonzero(run_starts(seconds, period)).max(initial=0))


def is_gap(step: Any, period: Any) -> Any:
    """Returns whether a row is missing within this step. It takes numbers, arrays or SQL."""
    return step > (1 + _JITTER) * period


def same_period(found: float, wanted: float) -> bool:
    """Returns whether rows at the period `found` can stand for rows at the period `wanted`."""
    return abs(found / wanted - 1) <= _PERIOD_TOLERANCE
