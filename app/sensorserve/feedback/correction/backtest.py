"""Simulates what the service would have answered, given a lab value every so many rows."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.feedback.correction.bias_filter import ValidationResiduals
from sensorserve.feedback.correction.drift import TOO_MANY_UNUSABLE, alarm
from sensorserve.feedback.correction.loop import CorrectionLoop
from sensorserve.model.card import CorrectionSettings


@dataclass
class Backtest:
    """One output's results from a backtest. The arrays have a value for each row."""

    offsets: Float64Array
    margins: Float64Array  # NaN where there is none.
    held: Float64Array  # The last lab value, or NaN before the first.
    lab_values: int
    not_applied: int = 0
    doubtful: int = 0  # How many of those had doubtful readings.
    first_alarm: int | None = None  # A row, counted from 0.


@dataclass(frozen=True)
class RowDetails:
    """What the correction needs to know of each row, besides its residual."""

    doubtful: Mask
    operating_points: Float64Array
    relative_widths: Float64Array


def backtest(
    raw: Float64Array,
    truth: Float64Array,
    validation: ValidationResiduals | None,
    every: int,
    delay: int,
    details: RowDetails | None = None,
    settings: CorrectionSettings | None = None,
) -> Backtest:
    """Feeds the loop the true value of one row in `every`, and notes its state at each row.

    Row i's value is known from row i + delay, and never corrects row i itself.
    """
    count, delay, loop = len(raw), max(delay, 1), CorrectionLoop(validation)
    details = details or RowDetails(np.zeros(count, bool), np.empty((count, 0)), np.ones(count))
    points, residuals = details.operating_points, truth - raw
    rows = [row for row in range(0, count - delay, every) if np.isfinite(residuals[row])]
    margins = np.full(count, loop.filter.margin, float)
    result = Backtest(np.zeros(count), margins, np.full(count, np.nan), len(rows))
    fitted, doubtful_run = loop.fit(settings, delay), 0
    for row, next_row in pairwise([*rows, count]):
        doubtful_run = doubtful_run + 1 if details.doubtful[row] else 0
        if not doubtful_run:
            loop.add(row, float(residuals[row]), points[row], details.relative_widths[row])
            fitted = loop.fit(settings, delay)
        served = slice(row + delay, next_row + delay)
        result.offsets[served], result.held[served] = fitted.surface.at(points[served]), truth[row]
        result.margins[served] = fitted.margin(fitted.scaled_errors, loop.filter.margin)
        if result.first_alarm is None and (doubtful_run >= TOO_MANY_UNUSABLE or alarm(loop.filter)):
            result.first_alarm = served.start
    result.not_applied = len(rows) - sum(not sample.filtered.refusal for sample in loop.samples)
    result.doubtful = len(rows) - len(loop.samples)
    return result
