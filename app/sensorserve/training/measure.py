"""Errors and intervals, from predictions and the true values. NaN in either leaves a row out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sensorserve.model.card import COVERAGE, Errors, conformal_index

Values = NDArray[np.floating]


@dataclass(frozen=True)
class Score:
    """None where the rows cannot give the figure."""

    rows: int
    mae: float | None = None
    rmse: float | None = None
    bias: float | None = None
    r2: float | None = None
    coverage: float | None = None


def errors(residuals: Values) -> Errors:
    known = residuals[np.isfinite(residuals)].astype(float)
    return Errors(
        mae=float(np.abs(known).mean()),
        rmse=float(np.sqrt(np.square(known).mean())),
        bias=float(known.mean()),
    )


def score(predictions: Values, truth: Values, margins: Values | None = None) -> Score:
    """For one output."""
    residuals = predictions - truth
    known = np.isfinite(residuals)
    if not known.any():
        return Score(0)
    found, variance = errors(residuals), float(truth[known].var())
    varies = np.ptp(truth[known]) > 0 and variance > 0
    return Score(
        int(known.sum()),
        found.mae,
        found.rmse,
        found.bias,
        r2=1 - found.rmse**2 / variance if varies else None,
        coverage=None if margins is None else float((np.abs(residuals) <= margins)[known].mean()),
    )


def conformal_margin(residuals: Values, coverage: float = COVERAGE) -> float:
    """Split conformal: a new residual like these is within it with at least that probability."""
    sizes = np.sort(np.abs(residuals[np.isfinite(residuals)]))
    return float(sizes[conformal_index(len(sizes), coverage)])


def later_coverage(residuals: Values, level: float = COVERAGE) -> float:
    """On the rows that calibrated it, coverage could not miss. This can."""
    earlier, later = np.array_split(residuals[np.isfinite(residuals)], 2)
    return float((np.abs(later) <= conformal_margin(earlier, level)).mean())
