"""Sets two versions side by side, on the rows that both can answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sensorserve.errors import SensorserveError
from sensorserve.missing import mark_missing
from sensorserve.model.card import Column
from sensorserve.model.predictor import Predictor
from sensorserve.tables.combine import History, readings_for
from sensorserve.tables.units import same_unit
from sensorserve.training.evaluate import require_float32
from sensorserve.training.measure import Score, score
from sensorserve.training.paired import PairedTest, paired_test

Array = NDArray[np.float64]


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

    predictions: Array
    margins: Array | None = None


def compare_answers(truth: Array, first: Answers, second: Answers) -> Comparison | None:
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
    history, runs = replace(history, order=np.arange(count)).in_runs(card.window, card.period)
    readings = readings_for(history.table, card.inputs)
    series = [(None, readings[run]) for run in runs]
    result = predictor.of_series(series)
    if result.short is not None:
        result.predictions[result.short] = np.nan

    def in_time_order(values: NDArray[np.floating]) -> Array:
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
