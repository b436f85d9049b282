"""Compares a newly trained model with the live version, on the new model's validation rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.common.missing import mark_missing
from sensorserve.common.runs import row_places, with_blank_rows
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.compare import answers_by_output, common_outputs
from sensorserve.evaluation.paired import paired_test
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import Column, ModelCard
from sensorserve.registry.open import open_own_live
from sensorserve.registry.safeguards import lost_safeguards
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.time.timeline import format_times
from sensorserve.training.data.dataset import MIN_ROWS, Dataset
from sensorserve.training.train import TrainingResult

# Ratios of the new model's MAE to the live version's, above which the new one is clearly worse.
_WORSE = 1.5
_FAR_WORSE = 5  # This one needs no significance test, which a few outliers would defeat.
_WORSE_THAN_ITS_VALIDATION = 1.2
_WORSE_THAN_A_FIT = 3  # For held-out errors, against a version that may have seen the rows.
_LATEST_SHARE = 0.1
_BLOCKS = 6


@dataclass(frozen=True)
class _Errors:
    """Holds one output's absolute errors on the same rows, in time order."""

    live: Float64Array
    served: Float64Array  # Of the new model as it would serve, which was fitted to these rows.
    held_out: Float64Array  # Of the new model's folds, which were not.


class LiveModelBaseline:
    """Holds the live version's predictions for the rows of the training files."""

    def __init__(self, live: ServedModel, history: History) -> None:
        self._label, self._card = f"version {live.version}", live.card
        self._answers: dict[str, Float64Array] = {}
        self._obstacle = "They have no output and row in common."
        self._wild: dict[str, Mask] = {}  # For each column, by the files' rows.
        self._complete = np.ones(history.table.rows, bool)
        try:
            history = self._without_wild_values(history)
            answers = answers_by_output(history, live.predictor, margins=False)
            self._answers = {name: each.predictions for name, each in answers.items()}
        except SensorserveError as error:
            self._obstacle = error.with_hint()

    def in_live_order(self, data: Dataset) -> Dataset:
        """Returns the data with its inputs in the order that callers send, if they are the same."""
        names, live = ([column.name for column in each.inputs] for each in (data, self._card))
        if names == live or sorted(names) != sorted(live):
            return data
        order = [*map(names.index, live)]
        return replace(
            data,
            inputs=[data.inputs[i] for i in order],
            readings=data.readings.take(order, axis=1),
            network_inputs=data.network_inputs.take(order, axis=1),
        )

    def compare(self, result: TrainingResult, new: Predictor) -> tuple[list[str], list[str]]:
        """Returns a line on each output that both have, and each check that the new one fails."""
        data, label = result.data, self._label
        lines, failures = [], []
        order = result.validation.argsort()
        rows, served = result.validation[order], self._predictions(data, new)
        file_rows = data.file_rows[data.target_rows[rows]]
        for column in common_outputs(data.outputs, self._card.outputs) if self._answers else ():
            name, truth = column.name, data.truth[rows, i := data.outputs.index(column)]
            live, held_out = self._answers[name][file_rows], result.residuals[order, i]
            table = np.abs([live - truth, served[rows, i] - truth, held_out])
            answered = np.isfinite(table.sum(axis=0))
            if not (sound := self._sound_rows(name, file_rows, answered)).any():
                continue
            errors = _Errors(*table[:, sound])
            fitted, unseen = errors.served.mean(), errors.held_out.mean()
            figures = f"{fitted:.4g}, or {unseen:.4g} when they are held out"
            lines.append(
                f"For {name}, {label}, which is live, has an MAE of {errors.live.mean():.4g} on "
                f"{sound.sum():,} of the validation rows. The new model's is {figures}."
            )
            if _is_clearly_worse(errors, self._validation_mae(name, data, rows[0])):
                failures.append(
                    f"For {name} it is clearly worse than {label}, whose MAE is "
                    f"{errors.live.mean():.4g}. On the same rows its own is {figures}."
                )
            elif doubt := self._doubt(name, errors, (served[rows, i] - truth)[sound], data):
                failures += [doubt] * (doubt not in failures)
        if not lines:
            failures.append(f"It cannot be compared with {label}. {self._obstacle}")
        return lines, failures + lost_safeguards(self._card, new.card)

    def _doubt(self, name: str, errors: _Errors, signed: Float64Array, data: Dataset) -> str | None:
        """Says why beating the live version may show only that the files are wrong, if it may.

        `signed` has the new model's errors as it would serve, with their signs.
        """
        live, fitted, accuracy = errors.live.mean(), errors.served.mean(), self._card.accuracy
        usual = accuracy.outputs[name].mae if accuracy and name in accuracy.outputs else np.inf
        if min(live, _scatter(signed)) > _WORSE_THAN_A_FIT * usual and _WORSE * fitted > live:
            return (
                f"For {name} neither version fits these rows: its MAE is {fitted:.4g}, and that of "
                f"{self._label} is {live:.4g}, where it was {usual:.4g} in training. Check the "
                f"values and the times of {name} in the files."
            )
        if live <= _FAR_WORSE * errors.held_out.mean():
            return None
        columns = {column.name: column for column in data.inputs + data.outputs}
        for old in (*self._card.inputs, *(c for c in self._card.outputs if c.name == name)):
            if (new := columns.get(old.name)) and (ranges := _ranges_if_far_apart(old, new)):
                return (
                    f"{old.name} may be in another unit, or be another tag: it is {ranges[1]} in "
                    f"the files, and was {ranges[0]} for {self._label}."
                )
        return None

    def _without_wild_values(self, history: History) -> History:
        """Blanks the values that would make the live version look bad by no fault of its own."""
        table, card = history.table, self._card
        fields = {field.name: field for field in table.fields}
        for column in card.inputs + card.outputs:
            field = table.get(column.name)
            if column.is_discrete or field is None or field.kind != "number":
                continue
            values = np.where(history.kept, field.numbers(), np.nan)
            if (wild := _wild_values(card, column, values)).any():
                self._wild[field.name] = wild
                fields[field.name] = replace(field, values=field.values.set(pl.Series(wild), None))
            if column in card.inputs:
                self._complete &= ~(wild | np.isnan(values))
        return replace(history, table=replace(table, fields=[*fields.values()]))

    def _predictions(self, data: Dataset, new: Predictor) -> Float64Array:
        """Returns the new model's predictions for the target rows, from the same sound readings."""
        readings = data.readings.copy()
        for values, column in zip(readings.T, data.inputs, strict=True):
            if (wild := self._wild.get(column.name)) is not None:
                values[wild[data.file_rows]] = np.nan
        if new.card.window == 1:
            return new(readings[data.target_rows]).predictions.astype(float)
        readings, runs = with_blank_rows(readings, data.strides)
        result = new.predict_series([(None, readings[run]) for run in runs])
        return result.predictions[row_places(data.strides)[data.target_rows]].astype(float)

    def _sound_rows(self, output: str, file_rows: Indices, answered: Mask) -> Mask:
        """Returns the rows to judge on: those with every reading, if there are enough."""
        if (wild := self._wild.get(output)) is not None:
            answered = answered & ~wild[file_rows]
        complete = answered & self._complete[file_rows]
        return complete if complete.sum() >= max(MIN_ROWS, answered.sum() / 4) else answered

    def _validation_mae(self, output: str, data: Dataset, first_row: int) -> float | None:
        """Returns the live version's MAE when it was made, or None if these rows are all later."""
        origin, accuracy = self._card.provenance, self._card.accuracy
        if origin and origin.last and data.seconds is not None:
            first = format_times(data.seconds[[first_row]], zoned=data.has_time_zone)[0]
            if origin.last < first:
                return None
        return accuracy.outputs[output].mae if accuracy and output in accuracy.outputs else 0


def _is_clearly_worse(errors: _Errors, validation_mae: float | None) -> bool:
    """Returns whether the new model loses to the live version, however fairly it is measured.

    Rows that a model was fitted to flatter it, and a fold suffers from changes that the served
    model has since learnt. So the new model must lose as it would serve, or else in each fold. If
    the live version may have seen the rows, its `validation_mae` counts too.
    """

    def loses(new: Float64Array, ratio: float) -> bool:
        ratio = ratio if paired_test(new - errors.live).is_clear else _FAR_WORSE
        return bool(new.mean() > ratio * errors.live.mean())

    floor = validation_mae or 0
    if loses(errors.served, _WORSE) and errors.held_out.mean() > _WORSE_THAN_ITS_VALIDATION * floor:
        return True
    ratio = _WORSE if validation_mae is None else _WORSE_THAN_A_FIT
    thirds = np.array_split(np.array([errors.live, errors.held_out]), min(3, len(errors.live)), 1)
    return loses(errors.held_out, ratio) and all(
        new.mean() > ratio * max(live.mean(), floor) for live, new in thirds
    )


def _scatter(residuals: Float64Array) -> float:
    """Returns a typical block of time's MAE without its offset, which a drifting plant gives."""
    blocks = np.array_split(residuals, min(_BLOCKS, len(residuals)))
    return float(np.median([np.abs(block - np.median(block)).mean() for block in blocks]))


def _ranges_if_far_apart(old: Column, new: Column) -> tuple[str, str] | None:
    """Returns both ranges as text, if the gap between them is wider than either."""
    if old.min is None or old.max is None or new.min is None or new.max is None:
        return None
    if max(new.min - old.max, old.min - new.max) <= max(old.max - old.min, new.max - new.min):
        return None
    return f"{old.min:.4g} to {old.max:.4g}", f"{new.min:.4g} to {new.max:.4g}"


def _wild_values(card: ModelCard, column: Column, values: Float64Array) -> Mask:
    """Returns a column's sentinels, and its values that lie a whole range outside the model's.

    If most of the values are out there, or most of the latest, the plant has moved and they count.
    """
    marked = mark_missing(values, card.sentinels_of(column))
    sentinels, known = np.isnan(marked) & ~np.isnan(values), ~np.isnan(marked)
    if not known.any():
        return np.asarray(sentinels)
    if column.min is not None and column.max is not None:
        low, high, ranges = column.min, column.max, 1
    else:
        low, high, ranges = *np.quantile(marked[known], [0.1, 0.9]), 3
    margin = ranges * (high - low) or np.inf
    far = (marked < low - margin) | (marked > high + margin)
    latest = far[known][-1 - int(_LATEST_SHARE * known.sum()) :]
    has_moved = max(far[known].mean(), latest.mean()) > 0.5
    return np.asarray(sentinels if has_moved else sentinels | far)


def load_live_baseline(folder: Path, name: str, history: History) -> LiveModelBaseline | None:
    """Runs the live version on the rows, by its own recipe. Returns None if there is none."""
    live = open_own_live(folder, name)
    return LiveModelBaseline(live, history) if live else None
