"""Simulates what the service would have answered, given a lab value every so many rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sensorserve.feedback.alarm import alarm
from sensorserve.feedback.bias_filter import BiasFilter, ValidationResiduals

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Backtest:
    """One output's results from a backtest. The arrays have a value for each row."""

    offsets: Array
    margins: Array  # NaN where there is none.
    held: Array  # The last lab value, or NaN before the first.
    lab_values: int
    refused: int
    first_alarm: int | None  # A row, counted from 0.


def backtest(
    raw: Array, truth: Array, validation: ValidationResiduals | None, every: int, delay: int
) -> Backtest:
    """Feeds a bias filter the true value of one row in `every`, and records its state at each row.

    Row i's value is known from row i + delay, and never corrects row i itself.
    """
    bias_filter, points, first_alarm = BiasFilter(validation), [], None
    starts, states = [0], [(bias_filter.offset, bias_filter.margin, np.nan)]
    for row in range(0, len(raw) - max(delay, 1), every):
        if np.isfinite(truth[row] - raw[row]):
            points.append(bias_filter.add(float(truth[row] - raw[row])))
            starts.append(row + max(delay, 1))
            states.append((bias_filter.offset, bias_filter.margin, truth[row]))
            if first_alarm is None and alarm(bias_filter):
                first_alarm = starts[-1]
    offsets, margins, held = np.repeat(np.array(states, float), np.diff([*starts, len(raw)]), 0).T
    refused = sum(point.refusal is not None for point in points)
    return Backtest(offsets, margins, held, len(points), refused, first_alarm)
