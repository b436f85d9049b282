"""Simulates what the service would have answered, given a lab value every so many rows."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.feedback.correction.bias_filter import FilteredResidual, ValidationResiduals
from sensorserve.feedback.correction.drift import (
    TOO_MANY_UNUSABLE,
    filter_alarms,
    interval_misses,
    intervals_fail,
)
from sensorserve.feedback.correction.loop import HISTORY, CorrectionLoop
from sensorserve.feedback.correction.step_rule import StepRule
from sensorserve.model.card import CorrectionSettings


@dataclass
class Backtest:
    """One output's results from a backtest. The arrays have a value for each row."""

    offsets: Float64Array
    margins: Float64Array  # NaN where there is none.
    held: Float64Array  # The last lab value, or NaN before the first.
    drifting: Mask  # Whether it would have been flagged `drift`, with the sensor checks on.
    lab_values: int
    not_applied: int = 0
    doubtful: int = 0  # How many of those had doubtful readings.
    first_alarm: int | None = None  # A row, counted from 0.


@dataclass(frozen=True)
class RowDetails:
    """What the correction needs to know of each row, besides its residual."""

    sound_from: Indices  # The row whose sample shows its readings to be sound. It may be none.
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
    rule: StepRule | None = None,
) -> Backtest:
    """Feeds the loop the true value of one row in `every`, and notes its state at each row.

    Row i's value is known from row i + delay, and never corrects row i itself. Steps wait for good.
    """
    count, delay, loop = len(raw), max(delay, 1), CorrectionLoop(validation, rule)
    details = details or RowDetails(np.arange(count), np.empty((count, 0)), np.ones(count))
    points, widths, residuals = details.operating_points, details.relative_widths, truth - raw
    rows = [row for row in range(0, count - delay, every) if np.isfinite(residuals[row])]
    found_sound = defaultdict[int, list[int]](list)  # By the place in `rows` at which they are.
    for row, at in zip(rows, np.searchsorted(rows, details.sound_from[rows]).tolist(), strict=True):
        found_sound[at].append(row)
    margins, drifting = np.full(count, loop.filter.margin, float), np.zeros(count, bool)
    result = Backtest(np.zeros(count), margins, np.full(count, np.nan), drifting, len(rows))
    limit, fed = rule.default_limit if rule else math.inf, dict[int, FilteredResidual]()
    fitted, doubtful_run, drifts = loop.fit(settings, delay, limit), 0, False
    for at, (row, next_row) in enumerate(pairwise([*rows, count])):
        doubtful_run = 0 if (sound := found_sound.get(at)) else doubtful_run + 1
        if sound and loop.samples and sound[0] < loop.samples[-1].time:
            sound = sorted([*sound, *(int(sample.time) for sample in loop.samples[-HISTORY:])])
            loop = CorrectionLoop(validation, rule)
        for i in sound or ():
            loop.add(i, float(residuals[i]), points[i], widths[i], float(truth[i]))
            fed[i] = loop.samples[-1].filtered
        if sound:
            fitted = loop.fit(settings, delay, limit)
            misses = interval_misses(fitted, loop.samples)
            drifts = bool(loop.filter.waiting or fitted.shortfall or intervals_fail(misses))
        served = slice(row + delay, next_row + delay)
        result.offsets[served], result.held[served] = fitted.surface.at(points[served]), truth[row]
        result.margins[served], result.drifting[served] = loop.margin(fitted), drifts
        if result.first_alarm is None and (
            drifts or doubtful_run >= TOO_MANY_UNUSABLE or filter_alarms(loop.filter)
        ):
            result.first_alarm = served.start
    result.not_applied = len(rows) - sum(not value.refusal for value in fed.values())
    result.doubtful = len(rows) - len(fed)
    return result
