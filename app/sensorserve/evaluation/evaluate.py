"""Measures a finished model on rows whose true values are known."""

from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.evaluation.metrics import Score, score, score_output
from sensorserve.evaluation.readings import input_readings
from sensorserve.feedback.correction.backtest import RowDetails, backtest
from sensorserve.feedback.correction.bias_filter import ValidationResiduals
from sensorserve.feedback.correction.predictions import mark_faults
from sensorserve.inference.correction import operating_point_axes, operating_points
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import GOOD, QUALITIES
from sensorserve.inference.windows import Series
from sensorserve.model.card import FLOAT32_MAX, ModelCard
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import History, readings_for


@dataclass(frozen=True)
class Evaluation:
    """How many rows had each quality, and each output's error figures."""

    rows: int
    quality: dict[str, int]
    outputs: dict[str, Score]


@dataclass(frozen=True)
class LabelledRows:
    """A file's readings and true values, in time order. An output that it lacks is NaN."""

    readings: Float64Array
    truth: Float64Array  # It is NaN too for a row without a full window.
    runs: list[slice]

    @property
    def series(self) -> list[Series]:
        """Each run of consecutive rows, as a predictor takes it."""
        return [(None, self.readings[run]) for run in self.runs]


def labelled_rows(history: History, card: ModelCard) -> LabelledRows:
    """Picks the model's inputs and outputs from the files. It needs some true value."""
    history, runs = history.in_windows(card.window, card.period)
    table = history.table
    readings = input_readings(table, card)
    truth = np.full((table.rows, len(card.outputs)), np.nan)
    present = [i for i, column in enumerate(card.outputs) if table.get(column.name)] or [0]
    truth[:, present] = readings_for(table, [card.outputs[i] for i in present], measured=True)
    for run in runs:
        truth[run][: card.window - 1] = np.nan
    if np.isnan(truth).all():
        after = f", after {card.window - 1} rows of history" if card.window > 1 else ""
        raise TableError(f"{table.source} has no true value to compare with{after}.")
    require_float32(table.source, truth)
    return LabelledRows(readings, truth, runs)


def require_float32(source: str, truth: Float64Array) -> None:
    """Refuses true values that are too large for float32."""
    if (extreme := float(np.nanmax(np.abs(truth), initial=0))) > FLOAT32_MAX:
        message = f"{source} has a true value of size {extreme:g}, which no model can predict."
        raise TableError(message, hint="If it stands for no value, use --missing.")


def evaluate_model(predictor: Predictor, rows: LabelledRows) -> Evaluation:
    """Scores the model's own predictions, with no correction."""
    result, truth = predictor.predict_series(rows.series), rows.truth
    margins = predictor.intervals.half_widths(result, rows.series)
    errors = result.predictions - truth
    counts = np.bincount(result.quality, minlength=len(QUALITIES)).tolist()
    scores = {
        column.name: score_output(column, errors[:, i], truth[:, i], _column(margins, i))
        for i, column in enumerate(predictor.card.outputs)
    }
    return Evaluation(len(truth), dict(zip(QUALITIES, counts, strict=True)), scores)


@dataclass(frozen=True)
class LabBacktest:
    """One output's results from a backtest with lab values."""

    lab_values: int
    not_applied: int
    doubtful: int  # How many of those had doubtful readings.
    first_alarm_row: int | None
    uncorrected: Score
    last_lab_value: Score


@dataclass(frozen=True)
class LabEvaluation(Evaluation):
    """An evaluation with simulated lab feedback. `outputs` scores the corrected predictions.

    A discrete output is never corrected, so `lab` lacks it.
    """

    lab: dict[str, LabBacktest]


def evaluate_with_lab(
    predictor: Predictor, rows: LabelledRows, every: int, delay: int
) -> LabEvaluation:
    """Scores the model as if it had got every `every`th row's true values, `delay` rows late."""
    plain, result = evaluate_model(predictor, rows), predictor.predict_series(rows.series)
    card, raw, checked = predictor.card, result.predictions.astype(float), replace(result)
    mark_faults(predictor, rows.series, checked)
    filled = predictor.fill_missing(rows.readings)
    widths = predictor.intervals.relative_widths(result, rows.series)
    runs, scores, labs, adapted = {}, dict(plain.outputs), {}, np.full(raw.shape, np.nan)
    for i, truth in enumerate(rows.truth.T):
        if card.outputs[i].is_discrete:
            continue
        points = np.nan_to_num(operating_points(operating_point_axes(card, i), filled, raw[:, i]))
        details = RowDetails(checked.quality != GOOD, points, widths[:, i])
        settings = card.correction[i] if card.correction else None
        validation = ValidationResiduals.of(card, i)
        runs[i] = backtest(raw[:, i], truth, validation, every, delay, details, settings)
        adapted[:, i] = runs[i].margins
    margins = predictor.intervals.half_widths(result, rows.series, adapted)
    for i, run in runs.items():
        name, truth = predictor.outputs[i], rows.truth[:, i]
        scores[name] = score(raw[:, i] + run.offsets - truth, truth, _column(margins, i))
        counts = run.lab_values, run.not_applied, run.doubtful, run.first_alarm
        labs[name] = LabBacktest(*counts, plain.outputs[name], score(run.held - truth, truth))
    return LabEvaluation(plain.rows, plain.quality, scores, labs)


def _column(margins: Float64Array | None, output: int) -> Float64Array | None:
    return None if margins is None else margins[:, output]
