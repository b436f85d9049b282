"""Computes errors and intervals from predictions and true values. NaN in either skips a row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Indices, Mask
from sensorserve.model.card import COVERAGE, Accuracy, Column, Errors, Margins, conformal_index

Values = NDArray[np.floating]


@dataclass(frozen=True)
class Score:
    """One output's error metrics. A metric is None where the rows cannot give it."""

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


def measure(
    method: str,
    columns: tuple[list[Column], list[Column]],
    residuals: Values,
    baselines: Mapping[str, Values],
    without: Iterable[Values],
) -> tuple[Accuracy, Margins]:
    """Takes the inputs and outputs, and [rows, outputs] residuals: `without` for each input."""
    inputs, outputs = ([column.name for column in side] for side in columns)

    def by_output(found: Values) -> dict[str, Errors]:
        return dict(zip(outputs, map(errors, found.T), strict=True))

    def margins(found: Values) -> list[float]:
        return [*map(conformal_margin, found.T)]

    lost, wider = zip(*((by_output(each), margins(each)) for each in without), strict=True)
    accuracy = Accuracy(
        method,
        int(np.isfinite(residuals).any(axis=1).sum()),
        by_output(residuals),
        baselines={name: by_output(each) for name, each in baselines.items()},
        without=dict(zip(inputs, lost, strict=True)),
    )
    return accuracy, Margins(margins(residuals), list(wider))


def spaced(known: Mask, most: int) -> Indices:
    """Returns rows from all over, with up to `most` of those in which each output is known."""
    chosen, random = np.zeros(len(known), bool), np.random.default_rng(0)
    draw = random.random(len(known))  # Not every nth, which could keep time with the plant.
    for column in known.T:
        chosen |= column & (draw * column.sum() < most)
    return np.flatnonzero(chosen)


def score(predictions: Values, truth: Values, margins: Values | None = None) -> Score:
    """Returns one output's error metrics and, given `margins`, its intervals' coverage."""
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
    """Returns the half-width of the split conformal interval for these residuals.

    A new residual from the same distribution is within it with probability `coverage` or more,
    given enough residuals for that level.
    """
    sizes = np.sort(np.abs(residuals[np.isfinite(residuals)]))
    return float(sizes[conformal_index(len(sizes), coverage)])


def later_coverage(residuals: Values, level: float = COVERAGE) -> float:
    """Returns the share of the later half of the residuals inside the earlier half's interval.

    Coverage on the rows that calibrated an interval is right by construction, so it shows no drift.
    """
    earlier, later = np.array_split(residuals[np.isfinite(residuals)], 2)
    return float((np.abs(later) <= conformal_margin(earlier, level)).mean())
