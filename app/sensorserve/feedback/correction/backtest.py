"""Simulates what the service would have answered, given a lab value every so many rows."""

from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.feedback.correction.bias_filter import BiasFilter, ValidationResiduals
from sensorserve.feedback.correction.drift import TOO_MANY_UNUSABLE, alarm
from sensorserve.feedback.correction.fit import HISTORY, Sample, adapt
from sensorserve.model.card import CorrectionSettings


@dataclass(frozen=True)
class Backtest:
    """One output's results from a backtest. The arrays have a value for each row."""

    offsets: Float64Array
    margins: Float64Array  # NaN where there is none.
    held: Float64Array  # The last lab value, or NaN before the first.
    lab_values: int
    refused: int
    doubtful: int  # Of those, the ones that were for their readings.
    first_alarm: int | None  # A row, counted from 0.


@dataclass(frozen=True)
class Conditions:
    """What is known of each row besides its prediction."""

    doubtful: Mask
    places: Float64Array
    shapes: Float64Array
    settings: CorrectionSettings | None = None


def backtest(
    raw: Float64Array,
    truth: Float64Array,
    validation: ValidationResiduals | None,
    every: int,
    delay: int,
    conditions: Conditions | None = None,
) -> Backtest:
    """Gives the correction the true value of one row in `every`, and records its state at each row.

    Row i's value is known from row i + delay, and never corrects row i itself.
    """
    count, delay, bias_filter = len(raw), max(delay, 1), BiasFilter(validation)
    own = conditions or Conditions(np.zeros(count, bool), np.empty((count, 0)), np.ones(count))
    offsets, margins, held = (
        np.zeros(count),
        np.full(count, bias_filter.margin, float),
        raw * np.nan,
    )
    rows = [row for row in range(0, count - delay, every) if np.isfinite(truth[row] - raw[row])]
    samples, first_alarm = list[Sample](), None
    unusable = 0  # In a row.
    for row, following in zip(rows, [*rows[1:], count], strict=False):
        unusable = unusable + 1 if own.doubtful[row] else 0
        if not unusable:
            point = bias_filter.add(float(truth[row] - raw[row]))
            samples.append(Sample(row, own.places[row], own.shapes[row], point))
        applied = [each for each in samples[-HISTORY:] if not each.point.refusal]
        found, served = (
            adapt(own.settings, bias_filter, applied, delay),
            slice(row + delay, following + delay),
        )
        offsets[served], held[served] = found.surface.at(own.places[served]), truth[row]
        margins[served] = found.margin(found.sizes, bias_filter.margin)
        if first_alarm is None and (unusable >= TOO_MANY_UNUSABLE or alarm(bias_filter)):
            first_alarm = served.start
    refused = len(rows) - sum(not each.point.refusal for each in samples)
    return Backtest(
        offsets, margins, held, len(rows), refused, len(rows) - len(samples), first_alarm
    )
