"""Learns what healthy sensors do, for `check_sensors`.

The constants were chosen on the turbine's years 2011 and 2012, each replayed on the other's limits.
"""

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.inference.sensor_checks import Residuals, repeats, steps
from sensorserve.model.card import MAX_REPEATS, SPIKE_ROWS, ModelCard, SensorLimits

MIN_ROWS = 200
QUANTILE, MARGIN = 0.999, 1.5
SLOW_CHANGE = 0.5  # In deviations. Wear and recalibration move a residual by less than this.
TWIN = 0.3  # The others give a sensor to within this share of its deviation.
_MOST_VALUES = 4_000_000  # With more, the latest stand for the rest.
_RELATED = 0.5  # Rows without times are consecutive if some input correlates so with its last.


def sensor_limits(card: ModelCard, readings: Float64Array, starts: Mask) -> SensorLimits | None:
    """`starts` marks the rows that do not follow on from the one before."""
    if len(readings) < MIN_ROWS:
        return None
    latest = slice(-max(MIN_ROWS, _MOST_VALUES // readings.shape[1]), None)
    readings = np.insert(readings[latest], np.flatnonzero(starts[latest]), np.nan, axis=0)
    residuals_of, none = Residuals(card), [None] * readings.shape[1]
    x = residuals_of.standardised(readings)
    residuals, deviations = residuals_of(x), residuals_of.deviations
    limits = [
        _limit(each) if deviation < TWIN else None
        for each, deviation in zip(residuals.T, deviations, strict=True)
    ]
    paired = x[1:] * x[:-1]
    pairs = np.isfinite(paired).sum(axis=0)
    related = (np.nansum(paired, axis=0) > _RELATED * pairs).any()
    if pairs.max() < MIN_ROWS - SPIKE_ROWS or not (card.period or related):
        return SensorLimits([*none], [*none], limits) if any(limits) else None
    longest = (MARGIN * repeats(readings).max(axis=0) + 3).astype(int).tolist()
    most = [
        rows if rows <= MAX_REPEATS and count >= MIN_ROWS / 2 else None
        for rows, count in zip(longest, pairs, strict=True)
    ]
    return SensorLimits(most, [*map(_limit, steps(residuals).T)], limits)


def _limit(values: Float64Array) -> float | None:
    """A switch, which seldom changes, gets a limit over its largest step."""
    sizes = np.abs(values[np.isfinite(values)])
    if len(sizes) < MIN_ROWS / 2:
        return None
    usual = np.quantile(sizes, QUANTILE, method="higher")
    return max(MARGIN * float(usual if usual > 1e-6 else sizes.max()), SLOW_CHANGE)
