"""Learns how the size of the errors follows the readings, and calibrates intervals to match."""

import numpy as np
import torch

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.evaluation.metrics import conformal_margin, later_coverage
from sensorserve.inference.intervals import log_factor, mahalanobis_distances
from sensorserve.model.card import COVERAGE, Curve, Widths
from sensorserve.training.data.lag_features import Features

_MIN_ROWS, _MAX_ROWS = 300, 6000  # To fit curves to.
_SENSORS, _KNOTS, _BLOCKS, _ITERATIONS = 12, 7, 40, 25
_PENALTY = 2.0
_DRIFT_ROWS, _DRIFT_COVERAGE = 100, 0.7


def calibrate_widths(
    features: Features, points: Float64Array, residuals: Float64Array, sensitivity: Float64Array
) -> tuple[Widths, Float64Array]:
    """Returns the card's widths, and each validation row's half-width for each output.

    `points` has those rows' standardised readings and then predictions. An output's width follows
    its own prediction, and the sensors to which it is most sensitive.
    """
    (sensors, outputs), calibrated = sensitivity.shape, []
    for i in range(outputs):
        columns = [*(-sensitivity[:, i]).argsort()[:_SENSORS].tolist(), sensors + i]
        calibrated.append(_calibrate_output(points, columns, residuals[:, i]))
    curves, bases, half_widths = zip(*calibrated, strict=True)
    sample = features.x[:: 1 + len(features.x) // 5000, 0]
    distances = mahalanobis_distances(sample, features.precision)
    usual_distance = max(float(np.quantile(distances, 0.99)), 1e-3)
    return Widths(list(bases), list(curves), usual_distance), np.column_stack(half_widths)


def errors_grew(residuals: Float64Array) -> bool:
    """Returns whether intervals from the earlier half of the residuals fail on the later half."""
    enough = np.isfinite(residuals).sum() >= _DRIFT_ROWS
    return bool(enough and later_coverage(residuals) < _DRIFT_COVERAGE)


def drift_factors(relative_residuals: Float64Array) -> Float64Array:
    """Returns what widens each output's intervals to suit the later half of its validation rows.

    It is 1 unless the errors clearly grew. Residuals are in time order, as shares of half-widths.
    """
    factors = np.ones(relative_residuals.shape[1])
    for i, column in enumerate(relative_residuals.T):
        if errors_grew(known := column[np.isfinite(column)]):
            factors[i] = max(1, conformal_margin(known[len(known) // 2 :]))
    return factors


def _calibrate_output(
    points: Float64Array, columns: list[int], residuals: Float64Array
) -> tuple[list[Curve], float, Float64Array]:
    """Returns one output's curves and base width, and each row's half-width.

    Each half of the rows is calibrated with curves from the other half, which keeps the intervals
    conformal. If the curves fit no better than one width for all rows, there are none.
    """
    known, constant = np.flatnonzero(np.isfinite(residuals)), conformal_margin(residuals)
    errors, factors = np.abs(residuals), np.ones(len(residuals))
    if len(known) < _MIN_ROWS or constant == 0:
        return [], constant, constant * factors
    levels = np.linspace(0.02, 0.98, _KNOTS)
    knots = {c: np.unique(np.quantile(points[known, c], levels).round(3)) for c in columns}
    in_even_block = np.arange(len(known)) * _BLOCKS // len(known) % 2 == 0
    halves = known[in_even_block], known[~in_even_block]
    target = np.log(np.maximum(errors / constant, 1e-2))
    fits = [_fit_curves(points, knots, target, r[:: 1 + len(r) // _MAX_ROWS]) for r in halves]
    for curves, rows in zip(fits, halves[::-1], strict=True):
        factors[rows] = np.exp(log_factor(curves, points[rows]))
    base = conformal_margin(errors / factors)
    if _pinball_loss((errors - base * factors)[known]) >= _pinball_loss(errors[known] - constant):
        return [], constant, np.full(len(residuals), constant)
    mean_curves = [
        Curve(one.column, one.knots, (np.add(one.logs, other.logs) / 2).tolist())
        for one, other in zip(*fits, strict=True)
    ]
    return mean_curves, base, base * factors


def _fit_curves(
    points: Float64Array, knots: dict[int, Float64Array], target: Float64Array, rows: Indices
) -> list[Curve]:
    """Fits a sum of piecewise-linear curves by quantile regression, as reweighted least squares."""
    hats = [np.interp(points[rows, c], k, hat) for c, k in knots.items() for hat in np.eye(len(k))]
    x, y = torch.from_numpy(np.column_stack(hats)), torch.from_numpy(target[rows])
    logs, penalty = x.new_zeros(x.shape[1]), _PENALTY * torch.eye(x.shape[1])
    tilt = (COVERAGE - 0.5) * x.sum(0)
    for _ in range(_ITERATIONS):
        weighted = x.T * (0.5 / ((y - x @ logs).abs() + 0.05))
        logs = torch.linalg.solve(weighted @ x + penalty, weighted @ y + tilt)
    parts = logs.split([len(k) for k in knots.values()])
    return [Curve(c, knots[c].tolist(), p.tolist()) for c, p in zip(knots, parts, strict=True)]


def _pinball_loss(excess: Float64Array) -> float:
    return float(np.maximum(COVERAGE * excess, (COVERAGE - 1) * excess).mean())
