"""Estimates a table's sampling period. common/runs.py decides which rows are consecutive."""

import numpy as np

from sensorserve.common.runs import same_period
from sensorserve.tables.time.timestamps import DAY, Seconds

_SIXTIETHS = np.array([1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30])
_ROUND_PERIODS = np.concatenate(
    [_SIXTIETHS, 60 * _SIXTIETHS, 3600 * np.array([1, 2, 3, 4, 6, 8, 12, 24])]
)


def median_step(steps: Seconds) -> float:
    """Returns the median of the positive steps. It is the lower one, so a real step."""
    return float(np.quantile(steps[steps > 0], 0.5, method="lower"))


def round_period(steps: Seconds) -> float:
    """Returns the median of the positive steps. If they vary, it is the nearest round period."""
    median = median_step(steps)
    if np.isclose(steps[steps > 0], median, rtol=0, atol=1e-6).mean() > 0.5 or median > DAY:
        return round(median, 6) or median
    if median < 0.9:
        return float(f"{median:.1g}")
    return float(_ROUND_PERIODS[np.abs(np.log(_ROUND_PERIODS / median)).argmin()])


def usual_period(steps: Seconds) -> float:
    """Returns the sampling period: a round one if the steps fit it, and else their median."""
    median, rounded = median_step(steps), round_period(steps)
    return rounded if same_period(median, rounded) else float(f"{median:.2g}")
