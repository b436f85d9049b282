"""Gives a model that was trained elsewhere its ranges, intervals and accuracy."""

import numpy as np
from msgspec.structs import replace

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.evaluate import LabelledRows
from sensorserve.evaluation.metrics import card_accuracy
from sensorserve.inference.predictor import Predictor, Runner
from sensorserve.model.card import Column, ModelCard
from sensorserve.training.calibration.sensor_limits import sensor_limits
from sensorserve.training.data.dataset import MIN_ROWS
from sensorserve.training.data.lag_features import precision_matrix


def calibrate(card: ModelCard, run: Runner, rows: LabelledRows, source: str) -> ModelCard:
    """Returns the card calibrated on these rows, which the model should not have trained on."""
    inputs = [_with_range(c, rows.readings[:, i], source) for i, c in enumerate(card.inputs)]
    centre, spread = np.array([(c.typical, c.spread) for c in inputs]).T
    precision = precision_matrix(((rows.readings - centre) / spread).astype(np.float32))
    card = replace(card, inputs=inputs, precision=None if precision is None else precision.tolist())
    predictor = Predictor(card, run)
    residuals = predictor.predict_series(rows.series).predictions - rows.truth
    for name, count in zip(predictor.outputs, np.isfinite(residuals).sum(axis=0), strict=True):
        if count < MIN_ROWS:
            raise SensorserveError(
                f"{source} has {count} rows with both a prediction and a true value for {name!r}, "
                f"and calibration needs {MIN_ROWS}."
            )
    of_mean = np.where(np.isnan(residuals), np.nan, np.nanmean(rows.truth, axis=0) - rows.truth)
    without = []
    for i in range(len(inputs)):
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
        replace(column, min=float(np.nanmin(values)), max=float(np.nanmax(values)))
        for column, values in zip(card.outputs, rows.truth.T, strict=True)
    ]
    starts = np.zeros(len(rows.readings), bool)
    starts[[run.start for run in rows.runs]] = True
    card = replace(card, sensors=sensor_limits(card, rows.readings, starts), correction=None)
    return replace(card, outputs=outputs, accuracy=accuracy, margins=margins, widths=None)


def _with_range(column: Column, values: Float64Array, source: str) -> Column:
    known = values[np.isfinite(values)]
    if not len(known):
        raise SensorserveError(f"{source} has no reading of {column.name!r}.")
    if np.abs(known).max() > 1e30:
        hint = "If it stands for a failed reading, give --missing."
        raise SensorserveError(f"{source} has a reading of {column.name!r} over 1e30.", hint=hint)
    low, high, typical = float(known.min()), float(known.max()), float(known.mean())
    spread = float(known.std()) if low < high else max(abs(typical), column.scale)
    return replace(column, min=low, max=high, typical=min(max(typical, low), high), spread=spread)
