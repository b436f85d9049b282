"""Gives a model that was trained elsewhere its ranges, intervals and accuracy."""

from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.evaluate import LabelledRows, labelled_rows
from sensorserve.evaluation.metrics import card_accuracy
from sensorserve.evaluation.readings import input_readings
from sensorserve.inference.predictor import Predictor, Runner
from sensorserve.model.card import Column, ModelCard
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import History
from sensorserve.training.calibration.sensor_limits import sensor_limits
from sensorserve.training.data.dataset import MIN_ROWS
from sensorserve.training.data.lag_features import MAX_PRECISION_INPUTS, precision_matrix


def calibrate(
    card: ModelCard, run: Runner, history: History, source: str, *, in_series: bool = True
) -> ModelCard:
    """Returns the card calibrated on these rows, which the model should not have trained on.

    Whole numbers and categories get no range, estimate, sensor check or interval. Without
    `in_series`, the rows may be of several assets, and their order means nothing.
    """
    rows = labelled_rows(history, card)
    inputs = [_with_range(c, rows.readings[:, i], source) for i, c in enumerate(card.inputs)]
    card = replace(card, inputs=inputs, precision=_precision(inputs, rows.readings))
    predictor = Predictor(card, run)
    residuals = predictor.predict_series(rows.series).predictions - rows.truth
    for column, count in zip(card.outputs, np.isfinite(residuals).sum(axis=0), strict=True):
        if count < MIN_ROWS and not column.probability:
            raise SensorserveError(
                f"{source} has {count} rows with both a prediction and a true value for "
                f"{column.name!r}, and calibration needs {MIN_ROWS}."
            )
    means = np.nanmean(np.where([c.probability for c in card.outputs], 0, rows.truth), axis=0)
    of_mean = np.where(np.isnan(residuals), np.nan, means - rows.truth)
    without = []
    for i, column in enumerate(inputs):
        if column.is_discrete and not column.optional:  # Without it there is no prediction.
            without.append(of_mean)
            continue
        readings = rows.readings.copy()
        readings[:, i] = np.nan
        series = LabelledRows(readings, rows.truth, rows.runs).series
        lost = predictor.predict_series(series).predictions - rows.truth
        without.append(np.where(np.isnan(lost), of_mean, lost))  # No prediction: the mean's error.
    count = int(np.isfinite(residuals).any(axis=1).sum())
    accuracy, margins = card_accuracy(
        f"Trained elsewhere. Measured on {count:,} rows of {source}, which also set its ranges.",
        (inputs, card.outputs),
        residuals,
        {"mean": of_mean},
        without,
    )
    outputs = [
        replace(c, min=float(np.nanmin(y)), max=float(np.nanmax(y))) if c.is_quantity else c
        for c, y in zip(card.outputs, rows.truth.T, strict=True)
    ]
    return replace(
        _with_period_and_sensor_limits(card, history, in_series),
        outputs=outputs,
        accuracy=accuracy,
        margins=margins if any(column.is_quantity for column in outputs) else None,
        widths=None,
        correction=None,
    )


def _with_period_and_sensor_limits(card: ModelCard, history: History, in_series: bool) -> ModelCard:
    """Learns what depends on the rows' order.

    A model with no window takes rows that are not consecutive at its period, such as lab samples.
    They teach it nothing about how its sensors move over time.
    """
    starts = np.ones(history.table.rows, bool)
    with suppress(TableError):
        if in_series:
            history, runs = history.in_runs(card.period, quiet=True)
            starts = np.isin(np.arange(history.table.rows), [run.start for run in runs])
            card = replace(card, period=card.period or history.period)
    return replace(card, sensors=sensor_limits(card, input_readings(history.table, card), starts))


def _precision(inputs: list[Column], readings: Float64Array) -> list[list[float]] | None:
    """Returns the precision matrix, in which each discrete input is unrelated to the others."""
    numbers = [i for i, column in enumerate(inputs) if not column.is_discrete]
    if not numbers or len(inputs) > MAX_PRECISION_INPUTS:
        return None
    centre, spread = np.array([(inputs[i].typical, inputs[i].spread) for i in numbers]).T
    matrix, standardised = np.eye(len(inputs)), (readings[:, numbers] - centre) / spread
    matrix[np.ix_(numbers, numbers)] = precision_matrix(standardised.astype(np.float32))
    return matrix.tolist()


def _with_range(column: Column, values: Float64Array, source: str) -> Column:
    known = values[np.isfinite(values)]
    if not len(known):
        raise SensorserveError(f"{source} has no reading of {column.name!r}.")
    if column.is_discrete:
        return column
    if np.abs(known).max() > 1e30:
        hint = "If it stands for a failed reading, give --missing."
        raise SensorserveError(f"{source} has a reading of {column.name!r} over 1e30.", hint=hint)
    low, high, typical = float(known.min()), float(known.max()), float(known.mean())
    spread = float(known.std()) if low < high else max(abs(typical), column.scale)
    return replace(column, min=low, max=high, typical=min(max(typical, low), high), spread=spread)
