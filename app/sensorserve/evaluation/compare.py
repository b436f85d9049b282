"""Compares two versions on the rows that both can answer, and tests whether one is better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.common.missing import mark_missing
from sensorserve.common.units import same_unit
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.evaluate import require_float32
from sensorserve.evaluation.metrics import (
    Score,
    score_output,
)
from sensorserve.evaluation.paired import PairedTest, paired_test
from sensorserve.evaluation.pairing import OWN_RECIPE, Overrides, pair_rows, stopped_rows
from sensorserve.inference.predictor import Predictor
from sensorserve.model.card import Column
from sensorserve.tables.reshape.concat import History, readings_for


@dataclass(frozen=True)
class Comparison:
    """Two versions' figures for one output, on the rows that both answered."""

    rows: int
    first: Score
    second: Score
    mae_difference: PairedTest  # The second's minus the first's. A wrong category counts 1.
    unanswered: tuple[int, int]  # Rows with a true value that only the other one could answer.
    not_running: int = 0  # Rows with a true value in which both found the unit stopped.


@dataclass(frozen=True)
class Answers:
    """One output's predictions and half-widths. NaN is no answer."""

    predictions: Float64Array
    margins: Float64Array | None = None
    has_readings: Mask | bool = True  # Whether the file has the readings that a row needs.
    stopped: Mask | bool = False


def compare_answers(
    column: Column, truth: Float64Array, first: Answers, second: Answers
) -> Comparison | None:
    """Compares two sets of answers for one output. It returns None if they share no row."""
    truth = np.where(first.has_readings & second.has_readings, truth, np.nan)
    errors = np.array([first.predictions - truth, second.predictions - truth])
    answered = np.isfinite(errors)
    if not (both := answered.all(axis=0)).any():
        return None
    errors[:, ~both] = np.nan
    return Comparison(
        int(both.sum()),
        score_output(column, errors[0], truth, first.margins),
        score_output(column, errors[1], truth, second.margins),
        paired_test(np.abs(errors[1, both]) - np.abs(errors[0, both])),
        (int((answered[1] & ~both).sum()), int((answered[0] & ~both).sum())),
        int((np.isfinite(truth) & first.stopped & second.stopped).sum()),
    )


def common_outputs(first: Sequence[Column], second: Sequence[Column]) -> list[Column]:
    """Returns the columns of `first` that `second` has too, with the same unit.

    A category matches only a category.
    """
    others = {column.name: column for column in second}
    pairs = ((column, others[column.name]) for column in first if column.name in others)
    return [a for a, b in pairs if same_unit(a.unit, b.unit) and bool(a.labels) == bool(b.labels)]


def compare_on(
    history: History, first: Predictor, second: Predictor, overrides: Overrides = OWN_RECIPE
) -> dict[str, Comparison]:
    """Compares two versions on the same true values. Each applies its own recipe and sentinels."""
    outputs = common_outputs(first.card.outputs, second.card.outputs)
    if not outputs:
        raise SensorserveError("The two versions have no output with the same name and unit.")
    outputs = [column for column in outputs if history.table.get(column.name)] or outputs
    truth = readings_for(history.table, outputs, measured=True)
    for card in (first.card, second.card):
        columns = {column.name: column for column in card.outputs}
        for i, column in enumerate(columns[output.name] for output in outputs):
            if not column.labels:
                truth[:, i] = mark_missing(truth[:, i], card.sentinels_of(column))
    require_float32(history.table.source, truth[history.kept])
    firsts, seconds = (answers_by_output(history, each, overrides) for each in (first, second))
    comparisons = {}
    for column, values in zip(outputs, truth.T, strict=True):
        answers = firsts[column.name], seconds[column.name]
        if column.labels:  # An index means another label in each version.
            values, answers = (
                values * 0,
                (
                    _mistakes(history, first, column.name, answers[0]),
                    _mistakes(history, second, column.name, answers[1]),
                ),
            )
        if comparison := compare_answers(column, values, *answers):
            comparisons[column.name] = comparison
    if not comparisons:
        raise SensorserveError(f"{history.table.source} has no true value that both can predict.")
    return comparisons


def _mistakes(history: History, predictor: Predictor, name: str, answers: Answers) -> Answers:
    """Returns 1 for each row whose label differs from the file's, and 0 where it is the same."""
    column = predictor.card.outputs[predictor.outputs.index(name)]
    truth = readings_for(history.table, [column], measured=True)[:, 0]
    return replace(answers, predictions=np.sign(np.abs(answers.predictions - truth)))


def answers_by_output(
    history: History,
    predictor: Predictor,
    overrides: Overrides = OWN_RECIPE,
    *,
    margins: bool = True,
) -> dict[str, Answers]:
    """Returns each output's answers for the true values in each of the history's rows.

    The version applies its own delay, averaging and running condition, however the lab's file was
    joined. A row that is bad, or has no full window, has NaN.
    """
    pairing = pair_rows(history, predictor.card, overrides)
    rows, positions = pairing.rows, pairing.positions
    if not len(rows.readings):
        nothing = Answers(np.full(len(positions), np.nan), has_readings=False)
        return dict.fromkeys(predictor.outputs, nothing)
    result = rows.predicted_by(predictor)
    if result.short is not None:
        result.predictions[result.short] = np.nan
    widths = predictor.intervals.half_widths(result, rows.series) if margins else None
    paired = positions >= 0
    stopped = paired & stopped_rows(result)[positions]

    def by_row(values: NDArray[np.floating]) -> Float64Array:
        return np.where(paired, values[positions].astype(float), np.nan)

    return {
        column.name: Answers(
            by_row(result.predictions[:, i]),
            None if widths is None or column.is_discrete else by_row(widths[:, i]),
            paired,
            stopped,
        )
        for i, column in enumerate(predictor.card.outputs)
    }
