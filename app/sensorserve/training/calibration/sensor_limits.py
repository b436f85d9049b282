"""Learns the limits within which healthy sensors stay, for the sensor checks.

The constants were chosen on the turbine's years 2011 and 2012, each replayed on the other's limits.
"""

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.inference.sensor_checks import Residuals, median_jumps, repeat_counts
from sensorserve.model.card import MAX_REPEATS, SPIKE_ROWS, ModelCard, SensorLimits

_MIN_ROWS = 200
_QUANTILE, _SAFETY_FACTOR = 0.999, 1.5
_MIN_LIMIT = 0.5  # In standard deviations. Wear and recalibration move a residual by less.
_REDUNDANT = 0.3  # The other sensors predict a redundant one to this share of its deviation.
_MAX_VALUES = 4_000_000  # With more, only the latest rows are used.
_MIN_AUTOCORRELATION = 0.5  # Rows without times count as consecutive if some input has this much.


def sensor_limits(card: ModelCard, readings: Float64Array, starts: Mask) -> SensorLimits | None:
    """Returns the limits, if the rows can give any. `starts` marks the first row of each run."""
    if len(readings) < _MIN_ROWS:
        return None
    latest = slice(-max(_MIN_ROWS, _MAX_VALUES // readings.shape[1]), None)
    breaks = np.flatnonzero(starts[latest]).repeat(SPIKE_ROWS)  # No jump reaches across so many.
    readings = np.insert(readings[latest], breaks, np.nan, axis=0)
    discrete = [column.is_discrete for column in card.inputs]
    readings[:, discrete] = np.nan  # So that they get no limits.
    residuals_of, off = Residuals(card), [None] * readings.shape[1]
    x = residuals_of.standardised(readings)
    residuals = np.where(discrete, np.nan, residuals_of(np.where(discrete, 0, x)))
    residual_limits = [
        _limit(values) if deviation < _REDUNDANT else None
        for values, deviation in zip(residuals.T, residuals_of.deviations, strict=True)
    ]
    lag_products = x[1:] * x[:-1]
    pairs = np.isfinite(lag_products).sum(axis=0)
    is_series = card.period or (np.nansum(lag_products, 0) > _MIN_AUTOCORRELATION * pairs).any()
    if pairs.max() < _MIN_ROWS - SPIKE_ROWS or not is_series:
        return SensorLimits([*off], [*off], residual_limits) if any(residual_limits) else None
    longest = (_SAFETY_FACTOR * repeat_counts(readings).max(axis=0) + 3).astype(int).tolist()
    repeat_limits = [
        rows if rows <= MAX_REPEATS and count >= _MIN_ROWS / 2 and not column.steady else None
        for rows, count, column in zip(longest, pairs, card.inputs, strict=True)
    ]
    return SensorLimits(repeat_limits, [*map(_limit, median_jumps(residuals).T)], residual_limits)


def _limit(values: Float64Array) -> float | None:
    """Returns a bound on the absolute values. A switch, which seldom moves, goes by its largest."""
    sizes = np.abs(values[np.isfinite(values)])
    if len(sizes) < _MIN_ROWS / 2:
        return None
    usual = np.quantile(sizes, _QUANTILE, method="higher")
    return max(_SAFETY_FACTOR * float(usual if usual > 1e-6 else sizes.max()), _MIN_LIMIT)
