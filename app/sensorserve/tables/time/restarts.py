"""Orders one asset's rows by a clock without dates, which may restart."""

import numpy as np

from sensorserve.common.arrays import Indices
from sensorserve.tables.time.periods import median_step
from sensorserve.tables.time.timestamps import Seconds


def logging_order(seconds: Seconds) -> Indices:
    """Returns the rows as they are, or reversed if most come newest first."""
    steps, rows = np.diff(seconds), np.arange(len(seconds))
    return rows[::-1] if (steps < 0).sum() > (steps > 0).sum() else rows


def restarts(seconds: Seconds) -> bool:
    """Returns whether a clock that mostly runs one way starts again, unlike shuffled rows.

    It then jumps far back, or covers some times twice.
    """
    steps = np.diff(seconds[logging_order(seconds)])
    if not 0 < 2 * (steps < 0).sum() <= (steps > 0).sum():
        return False
    if (steps < -np.ptp(seconds) / 4).any() and (steps >= 0).mean() >= 0.9:
        return True
    close = median_step(steps) / 2
    if (seconds % 1 == 0).all() and (np.diff(np.sort(seconds)) == 1).mean() > 0.5:
        close = 0.5  # Counts that follow one another, in whatever order they come.
    return bool((np.diff(np.sort(seconds)) <= close).sum() > (np.abs(steps) <= close).sum())
