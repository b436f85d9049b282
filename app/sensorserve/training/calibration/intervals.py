"""Learns how the errors' size follows the readings, and calibrates intervals of that shape."""

import numpy as np
import torch

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.evaluation.metrics import conformal_margin
from sensorserve.inference.intervals import log_factor
from sensorserve.model.card import COVERAGE, Curve

_LEAST_ROWS, _MOST_ROWS = 300, 6000
_KNOTS, _BLOCKS, _ROUNDS = 7, 40, 25
_PENALTY = 2.0


def calibrate_widths(
    values: Float64Array, columns: list[int], residuals: Float64Array
) -> tuple[list[Curve], float, Float64Array]:
    """Returns one output's curves and base, and the half-width that each row was judged by.

    Each half of the rows is judged by curves from the other half, which keeps the intervals
    conformal. If those fit no better than one width for all, there are no curves.
    """
    known, constant = np.flatnonzero(np.isfinite(residuals)), conformal_margin(residuals)
    sizes, same = np.abs(residuals), np.full(len(residuals), constant)
    if len(known) < _LEAST_ROWS or constant == 0:
        return [], constant, same
    levels = np.linspace(0.02, 0.98, _KNOTS)
    knots = {c: np.unique(np.quantile(values[known, c], levels).round(3)) for c in columns}
    side = np.arange(len(known)) * _BLOCKS // len(known) % 2 == 0
    halves, shapes = (known[side], known[~side]), np.ones(len(residuals))
    target = np.log(np.maximum(sizes / constant, 1e-2))
    fits = [_fit(values, knots, target, rows[:: 1 + len(rows) // _MOST_ROWS]) for rows in halves]
    for curves, rows in zip(fits, halves[::-1], strict=True):
        shapes[rows] = np.exp(log_factor(curves, values[rows]))
    base = conformal_margin(sizes / shapes)
    if _pinball(sizes[known] - base * shapes[known]) >= _pinball(sizes[known] - constant):
        return [], constant, same
    mean = [
        Curve(one.column, one.knots, (np.add(one.logs, other.logs) / 2).tolist())
        for one, other in zip(*fits, strict=True)
    ]
    return mean, base, base * shapes


def _fit(
    values: Float64Array, knots: dict[int, Float64Array], target: Float64Array, rows: Indices
) -> list[Curve]:
    """Fits a sum of curves to the target's quantile, by reweighted least squares."""
    hats = [
        np.interp(values[rows, c], own, peak)
        for c, own in knots.items()
        for peak in np.eye(len(own))
    ]
    x, y = torch.from_numpy(np.column_stack(hats)), torch.from_numpy(target[rows])
    logs, penalty = x.new_zeros(x.shape[1]), _PENALTY * torch.eye(x.shape[1])
    for _ in range(_ROUNDS):
        weights = 0.5 / ((y - x @ logs).abs() + 0.05)
        weighted = x.T * weights
        logs = torch.linalg.solve(
            weighted @ x + penalty, weighted @ y + (COVERAGE - 0.5) * x.sum(0)
        )
    parts = logs.split([len(own) for own in knots.values()])
    return [
        Curve(c, own.tolist(), p.tolist()) for (c, own), p in zip(knots.items(), parts, strict=True)
    ]


def _pinball(excess: Float64Array) -> float:
    return float(np.maximum(COVERAGE * excess, (COVERAGE - 1) * excess).mean())
