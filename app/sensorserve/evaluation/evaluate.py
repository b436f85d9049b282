"""Measures a finished model on rows whose true values are known."""

import logging
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.evaluation.metrics import Score, score, score_output
from sensorserve.evaluation.pairing import OWN_RECIPE, ModelRows, Overrides, pair_rows, stopped_rows
from sensorserve.feedback.correction.backtest import RowDetails, backtest
from sensorserve.feedback.correction.bias_filter import ValidationResiduals
from sensorserve.feedback.correction.sample_checks import check_samples
from sensorserve.feedback.correction.sensor_baseline import NEVER, SampleResiduals, follow_baseline
from sensorserve.feedback.correction.step_rule import StepRule
from sensorserve.inference.correction import operating_point_axes, operating_points
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import BAD, GOOD, QUALITIES, InferenceResult
from sensorserve.inference.windows import Series
from sensorserve.model.card import FLOAT32_MAX, ModelCard
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import History, readings_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """How many rows had each quality, and each output's error figures."""

    rows: int
    quality: dict[str, int]
    not_running: int  # Of the bad rows, those in which the unit was stopped.
    outputs: dict[str, Score]


@dataclass(frozen=True)
class LabelledRows:
    """A model's rows, each with the true values that it predicts. A missing one is NaN."""

    readings: Float64Array
    truth: Float64Array  # It is NaN too for a row without a full window.
    runs: list[slice]
    means: Float64Array | None = None  # As in ModelRows.
    delay_rows: int = 0  # As in Pairing.
    shifts: Indices | int = 0  # How many rows later in the file each row's true values are.
    blanks: int = 0  # As in ModelRows.

    @property
    def model_rows(self) -> ModelRows:
        """The rows without their true values."""
        return ModelRows(self.readings, self.runs, self.means)

    @property
    def series(self) -> list[Series]:
        """Each run of consecutive rows, as a predictor takes it."""
        return self.model_rows.series


def labelled_rows(
    history: History, card: ModelCard, overrides: Overrides = OWN_RECIPE
) -> LabelledRows:
    """Picks the model's inputs and outputs from the files. It needs some true value."""
    pairing, table = pair_rows(history, card, overrides), history.table
    rows, positions = pairing.rows, pairing.positions
    present = [i for i, column in enumerate(card.outputs) if table.get(column.name)]
    present = present or [i for i, c in enumerate(card.outputs) if not c.probability][:1]
    measured = np.full((table.rows, len(card.outputs)), np.nan)
    measured[:, present] = readings_for(table, [card.outputs[i] for i in present], measured=True)
    known = history.kept & ~np.isnan(measured).all(axis=1)
    sources = np.flatnonzero(known & (positions >= 0))
    targets, first = np.unique(positions[sources], return_index=True)  # After a gap, two may share.
    truth = np.full((len(rows.readings), len(card.outputs)), np.nan)
    truth[targets], shifts = measured[sources[first]], np.zeros(len(truth), np.intp)
    if unpaired := known.sum() - len(targets):
        log.info("Left out %s true values with too few readings at their time.", f"{unpaired:,}")
    shifts[targets] = pairing.own_positions[sources[first]] - targets
    history_rows = card.window - 1 if rows.means is None else 0
    for run in rows.runs:
        truth[run][:history_rows] = np.nan
    if np.isnan(truth).all():
        after = f", after {history_rows} rows of history" if history_rows else ""
        raise TableError(f"{table.source} has no true value to compare with{after}.")
    require_float32(table.source, truth)
    return LabelledRows(
        rows.readings, truth, rows.runs, rows.means, pairing.delay_rows, shifts, rows.blanks
    )


def require_float32(source: str, truth: Float64Array) -> None:
    """Refuses true values that are too large for float32."""
    if (extreme := float(np.nanmax(np.abs(truth), initial=0))) > FLOAT32_MAX:
        message = f"{source} has a true value of size {extreme:g}, which no model can predict."
        raise TableError(message, hint="If it stands for no value, use --missing.")


def evaluate_model(predictor: Predictor, rows: LabelledRows) -> Evaluation:
    """Scores the model's own predictions, with no correction."""
    return _evaluation(predictor, rows, rows.model_rows.predicted_by(predictor))


def _evaluation(predictor: Predictor, rows: LabelledRows, result: InferenceResult) -> Evaluation:
    truth = _with_full_history(rows, result)
    margins = predictor.intervals.half_widths(result, rows.series)
    errors = result.predictions - truth
    counts = np.bincount(result.quality, minlength=len(QUALITIES)).tolist()
    counts[BAD] -= rows.blanks
    stopped = int(stopped_rows(result).sum())
    scores = {
        column.name: score_output(column, errors[:, i], truth[:, i], _column(margins, i))
        for i, column in enumerate(predictor.card.outputs)
    }
    return Evaluation(sum(counts), dict(zip(QUALITIES, counts, strict=True)), stopped, scores)


def _with_full_history(rows: LabelledRows, result: InferenceResult) -> Float64Array:
    """Returns the true values, without those of rows that are short of history after a stop."""
    return (
        rows.truth if result.short is None else np.where(result.short[:, None], np.nan, rows.truth)
    )


@dataclass(frozen=True)
class LabBacktest:
    """One output's results from a backtest with lab values."""

    lab_values: int
    not_applied: int
    doubtful: int  # How many of those had doubtful readings.
    first_alarm_row: int | None
    drift_rows: int  # How many rows its lab values would have had flagged `drift`.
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
    """Scores the model as if it had got every `every`th row's true values, `delay` rows late.

    The lab's own delay comes on top, since a prediction is made that long before its sample.
    """
    plain = _evaluation(predictor, rows, result := rows.model_rows.predicted_by(predictor))
    truths, delay = _with_full_history(rows, result), delay + rows.delay_rows
    is_sampled = (np.arange(len(truths)) + rows.shifts) % every == 0
    card, raw = predictor.card, result.predictions.astype(float)
    has_value = is_sampled & ~np.isnan(truths).all(axis=1)
    sound_from = _sound_from(predictor, rows, result, has_value)
    filled = predictor.fill_missing(result.network_readings(rows.readings))
    widths = predictor.intervals.relative_widths(result, rows.series)
    runs, scores, labs, adapted = {}, dict(plain.outputs), {}, np.full(raw.shape, np.nan)
    for i, truth in enumerate(truths.T):
        if card.outputs[i].is_discrete:
            continue
        points = np.nan_to_num(operating_points(operating_point_axes(card, i), filled, raw[:, i]))
        details = RowDetails(sound_from, points, widths[:, i])
        settings = card.correction[i] if card.correction else None
        validation, rule = ValidationResiduals.of(card, i), StepRule.of(card, i)
        sampled = np.where(is_sampled, truth, np.nan)
        runs[i] = backtest(raw[:, i], sampled, validation, 1, delay, details, settings, rule)
        adapted[:, i] = runs[i].margins
    margins = predictor.intervals.half_widths(result, rows.series, adapted)
    for i, run in runs.items():
        name, truth = predictor.outputs[i], truths[:, i]
        scores[name] = score(raw[:, i] + run.offsets - truth, truth, _column(margins, i))
        counts = run.lab_values, run.not_applied, run.doubtful, run.first_alarm
        flagged = int((run.drifting & (result.quality != BAD)).sum())
        labs[name] = LabBacktest(
            *counts, flagged, plain.outputs[name], score(run.held - truth, truth)
        )
    drifting = np.any([run.drifting for run in runs.values()], axis=0)
    lowered, quality = int((drifting & (result.quality == GOOD)).sum()), dict(plain.quality)
    quality["good"], quality["uncertain"] = (
        quality["good"] - lowered,
        quality["uncertain"] + lowered,
    )
    return LabEvaluation(plain.rows, quality, plain.not_running, scores, labs)


def _sound_from(
    predictor: Predictor, rows: LabelledRows, result: InferenceResult, sampled: Mask
) -> Indices:
    """Returns, for each sampled row, the row whose sample shows its readings to be sound."""
    series = rows.series
    if rows.means is not None and predictor.card.window > 1:  # They are not consecutive readings.
        series = [(None, row) for row in rows.readings[:, None]]
    faults, residuals = check_samples(predictor, series, result.network_readings(rows.readings))
    usable = np.flatnonzero(sampled & (result.quality == GOOD) & ~faults.any(axis=1))
    sound_from = np.full(len(sampled), NEVER)
    sound_from[usable] = usable
    if predictor.sensors and residuals and len(usable):
        samples = SampleResiduals(*(array[usable] for array in residuals))
        judges = follow_baseline(predictor.sensors, samples).sound_from
        sound_from[usable] = np.append(usable, NEVER)[np.minimum(judges, len(usable))]
    return sound_from


def _column(margins: Float64Array | None, output: int) -> Float64Array | None:
    return None if margins is None else margins[:, output]
