"""Runs the sensor checks on lab samples, as far as they do not depend on the asset's baseline."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Codes, Float64Array
from sensorserve.feedback.correction.sensor_baseline import SampleResiduals
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import FLAG_CODES
from sensorserve.inference.sensor_checks import SensorChecks
from sensorserve.inference.windows import Series


class CheckedSamples(NamedTuple):
    """What the checks find for each row of some series' readings."""

    faults: Codes  # [rows, inputs]: 0, FROZEN or SPIKE.
    residuals: SampleResiduals | None  # None if no input has a limit on its residual.


def check_samples(
    predictor: Predictor, series: Sequence[Series], readings: Float64Array
) -> CheckedSamples:
    """Checks each of the series' rows. `readings` has them all or, if the model averages, means."""
    card, checks = predictor.card, predictor.sensors
    if checks is None:
        return CheckedSamples(np.zeros(readings.shape, np.uint8), None)
    sudden = checks.without_inconsistent()
    faults = np.concatenate([sudden(*part).faults for part in series])
    if np.isinf(checks.residual_limits).all():
        return CheckedSamples(faults, None)
    latest = lowest = highest = checks.residuals(readings)
    if card.network_window > 1:
        ranges = [_ranges(checks, card.network_window, *part) for part in series]
        lowest, highest = np.concatenate(ranges, axis=1)
    return CheckedSamples(faults, SampleResiduals(readings, latest, lowest, highest))


def flagged(inputs: Sequence[str], codes: Codes) -> str | None:
    """Words one row's flags."""
    named = zip(inputs, codes.tolist(), strict=True)
    return ", ".join(f"{k} was flagged {FLAG_CODES[code]}" for k, code in named if code) or None


def _ranges(
    checks: SensorChecks, window: int, history: Float64Array | None, readings: Float64Array
) -> Float64Array:
    """Returns the lowest and the highest residuals in each reading's window."""
    rows = readings if history is None else np.concatenate([history[1 - window :], readings])
    lowest, span = checks.residuals(rows), 1
    highest = lowest.copy()
    while reach := min(span, window - span):  # Each pass doubles the rows that are covered.
        lowest[reach:] = np.fmin(lowest[reach:], lowest[:-reach])
        highest[reach:] = np.fmax(highest[reach:], highest[:-reach])
        span += reach
    return np.stack([lowest, highest])[:, -len(readings) :]
