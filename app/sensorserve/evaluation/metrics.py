"""Computes error figures, conformal intervals and Student's t.

An error, or residual, is the prediction minus the true value. Rows where it is NaN are skipped.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Indices, Mask
from sensorserve.model.card import COVERAGE, Accuracy, Column, Errors, Margins, conformal_index

Values = NDArray[np.floating]
SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Score:
    """One output's error figures. A figure is None where the rows cannot give it."""

    rows: int
    mae: float | None = None
    rmse: float | None = None
    bias: float | None = None
    r2: float | None = None
    coverage: float | None = None
    share_right: float | None = None  # Of a category or a whole number: the rows it gets exactly.


def score(errors: Values, truth: Values | None = None, margins: Values | None = None) -> Score:
    """Returns one output's error figures. `truth` adds R², and `margins` the coverage."""
    if not (known := np.isfinite(errors)).any():
        return Score(0)
    values, r2 = errors[known].astype(float), None
    mae, rmse = float(np.abs(values).mean()), float(np.sqrt(np.square(values).mean()))
    if truth is not None and np.ptp(truth[known]) > 0 and (variance := float(truth[known].var())):
        r2 = 1 - rmse**2 / variance
    coverage = None if margins is None else float((np.abs(errors) <= margins)[known].mean())
    return Score(len(values), mae, rmse, float(values.mean()), r2, coverage)


def score_output(
    column: Column, errors: Values, truth: Values | None = None, margins: Values | None = None
) -> Score:
    """Scores an output as its type asks. A category's error says only whether it is right, by 0."""
    if not column.is_discrete:
        return score(errors, truth, margins)
    right = errors[np.isfinite(errors)] == 0
    figures = Score(len(right)) if column.labels else score(errors, truth)
    return replace(figures, share_right=float(right.mean()) if len(right) else None)


def card_accuracy(
    method: str,
    columns: tuple[list[Column], list[Column]],
    residuals: Values,
    baselines: Mapping[str, Values],
    without: Iterable[Values],
) -> tuple[Accuracy, Margins]:
    """Returns the accuracy and the margins that a card stores.

    `columns` are the inputs and the outputs. Residuals are [rows, outputs], and `without` has them
    with each input missing in turn. A discrete output's margin is 0, and a category has no errors.
    """
    inputs, outputs = columns

    def by_output(errors: Values) -> dict[str, Errors]:
        columns = zip(outputs, errors.T, strict=True)
        pairs = ((c.name, e) for c, e in columns if not (c.labels or c.probability))
        return {name: msgspec.convert(vars(score(values)), Errors) for name, values in pairs}

    def margins(errors: Values) -> list[float]:
        pairs = zip(outputs, errors.T, strict=True)
        return [conformal_margin(e) if column.is_quantity else 0.0 for column, e in pairs]

    worse, wider = zip(*((by_output(e), margins(e)) for e in without), strict=True)
    accuracy = Accuracy(
        method,
        int(np.isfinite(residuals).any(axis=1).sum()),
        by_output(residuals),
        baselines={name: by_output(errors) for name, errors in baselines.items()},
        without={c.name: e for c, e in zip(inputs, worse, strict=True) if not c.is_discrete},
        share_right={
            column.name: score_output(column, errors).share_right or 0.0
            for column, errors in zip(outputs, residuals.T, strict=True)
            if column.is_discrete
        },
    )
    return accuracy, Margins(margins(residuals), list(wider))


def sample_known_rows(known: Mask, most: int) -> Indices:
    """Returns a random sample of rows, with about `most` for each column of `known`."""
    chosen, random = np.zeros(len(known), bool), np.random.default_rng(0)
    draw = random.random(len(known))  # Not every nth, which could alias a cycle of the plant.
    for column in known.T:
        chosen |= column & (draw * column.sum() < most)
    return np.flatnonzero(chosen)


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


def t_p_value(t: float, freedom: int) -> float:
    """Returns both tails of Student's t distribution, from its exact finite series."""
    angle, is_odd = math.atan(abs(t) / math.sqrt(freedom)), freedom % 2
    k = np.arange(1 + is_odd, freedom - 2, 2)
    series = (freedom > 1) + float(np.cumprod(k / (k + 1) * math.cos(angle) ** 2).sum())
    inside = math.sin(angle) * series
    return max(0, 1 - (2 / math.pi * (angle + math.cos(angle) * inside) if is_odd else inside))


def t_critical_value(freedom: int) -> float:
    """Returns the 97.5% point of Student's t distribution, to nine decimals."""
    billionths = range(13 * 10**9)
    return bisect(billionths, -SIGNIFICANCE, key=lambda t: -t_p_value(t / 1e9, freedom)) / 1e9
