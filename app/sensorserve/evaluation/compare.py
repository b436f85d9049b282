"""Tests whether one model's errors are smaller than another's on the same rows, in time order.

This is Diebold and Mariano's test. Neighbouring rows are alike, so the variance of the mean comes
from the series' slowest few cosines (Müller and Watson, 2015), which leaves a t statistic.

Sets two versions side by side, on the rows that both can answer.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array
from sensorserve.common.missing import mark_missing
from sensorserve.common.units import same_unit
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.evaluate import require_float32
from sensorserve.evaluation.metrics import Score, score
from sensorserve.inference.predictor import Predictor
from sensorserve.model.card import Column
from sensorserve.tables.reshape.concat import History, readings_for

LEAST_ROWS = 10
LEVEL = 0.05
_MOST_COSINES = 8
_ROWS_A_COSINE = 8  # Counting only as many rows as are independent.


@dataclass(frozen=True)
class PairedTest:
    """The mean difference, its 95% interval and its two-sided p value. Few rows give only it."""

    mean: float
    lower: float | None = None
    upper: float | None = None
    p_value: float | None = None

    @property
    def is_clear(self) -> bool:
        return self.p_value is not None and self.p_value < LEVEL


def paired_test(differences: Float64Array) -> PairedTest:
    count, mean = len(differences), float(differences.mean())
    if count < LEAST_ROWS:
        return PairedTest(mean)
    rest = differences - mean
    if not (energy := float(rest @ rest)):
        return PairedTest(mean, mean, mean, float(mean == 0))
    alike = max(0, float(rest[1:] @ rest[:-1]) / energy)
    independent = count * (1 - alike) / (1 + alike)
    freedom = 2 * int(np.clip(independent / _ROWS_A_COSINE, 2, _MOST_COSINES) / 2)
    angles = np.pi * (np.arange(count) + 0.5) / count
    waves = [rest @ np.cos(k * angles) for k in range(1, freedom + 1)]
    error = max(math.sqrt(2 * np.square(waves).mean()) / count, 1e-150)
    critical = bisect(range(10_000), -LEVEL, key=lambda t: -_p_value(t / 1000, freedom)) / 1000
    p_value = _p_value(abs(mean) / error, freedom)
    return PairedTest(mean, mean - critical * error, mean + critical * error, p_value)


def _p_value(t: float, freedom: int) -> float:
    """Returns both tails of Student's distribution, which for even degrees is a finite sum."""
    angle = math.atan(t / math.sqrt(freedom))
    terms = (math.comb(2 * k, k) * (math.cos(angle) / 2) ** (2 * k) for k in range(freedom // 2))
    return max(0, 1 - math.sin(angle) * sum(terms))


@dataclass(frozen=True)
class Comparison:
    rows: int
    first: Score
    second: Score
    mae_difference: PairedTest  # The second's minus the first's.
    unanswered: tuple[int, int]  # Rows with a true value that only the other one could answer.


@dataclass(frozen=True)
class Answers:
    """One output's predictions and half-widths. NaN is no answer."""

    predictions: Float64Array
    margins: Float64Array | None = None


def compare_answers(truth: Float64Array, first: Answers, second: Answers) -> Comparison | None:
    has = [np.isfinite(each.predictions - truth) for each in (first, second)]
    if not (both := has[0] & has[1]).any():
        return None
    truth = np.where(both, truth, np.nan)
    sizes = [np.abs(each.predictions - truth)[both] for each in (first, second)]
    return Comparison(
        int(both.sum()),
        score(first.predictions, truth, first.margins),
        score(second.predictions, truth, second.margins),
        paired_test(sizes[1] - sizes[0]),
        (int((has[1] & ~both).sum()), int((has[0] & ~both).sum())),
    )


def common_outputs(first: Sequence[Column], second: Sequence[Column]) -> list[Column]:
    units = {column.name: column.unit for column in second}
    return [c for c in first if c.name in units and same_unit(c.unit, units[c.name])]


def compare_on(history: History, first: Predictor, second: Predictor) -> dict[str, Comparison]:
    """Each version gets the readings as they are, and applies only its own sentinels."""
    outputs = common_outputs(first.card.outputs, second.card.outputs)
    if not outputs:
        raise SensorserveError("The two versions have no output with the same name and unit.")
    outputs = [column for column in outputs if history.table.get(column.name)] or outputs
    truth = readings_for(history.table, outputs, measured=True)
    truth = mark_missing(truth, [*first.card.missing_values, *second.card.missing_values])
    require_float32(history.table.source, truth[history.kept])
    answers, found = [answers_in_order(history, each) for each in (first, second)], {}
    for column, values in zip(outputs, truth.T, strict=True):
        if each := compare_answers(values, answers[0][column.name], answers[1][column.name]):
            found[column.name] = each
    if not found:
        raise SensorserveError(f"{history.table.source} has no true value that both can predict.")
    return found


def answers_in_order(
    history: History, predictor: Predictor, *, margins: bool = True
) -> dict[str, Answers]:
    """Returns each output's answers for the history's rows. One short of history has none."""
    card, count = predictor.card, history.table.rows
    history, runs = replace(history, order=np.arange(count)).in_windows(card.window, card.period)
    readings = readings_for(history.table, card.inputs)
    series = [(None, readings[run]) for run in runs]
    result = predictor.of_series(series)
    if result.short is not None:
        result.predictions[result.short] = np.nan

    def in_time_order(values: NDArray[np.floating]) -> Float64Array:
        whole = np.full(count, np.nan)
        whole[history.order] = values
        return whole

    widths = predictor.margins(result, series) if margins else None
    return {
        name: Answers(
            in_time_order(result.predictions[:, i]),
            None if widths is None else in_time_order(widths[:, i]),
        )
        for i, name in enumerate(predictor.outputs)
    }
