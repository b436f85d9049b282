"""Runs one version of a model on the readings that are stored with lab values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.durations import format_duration
from sensorserve.errors import ModelError
from sensorserve.feedback.observation import Observation
from sensorserve.feedback.sample_means import readings_of
from sensorserve.inference.correction import operating_point_axes, operating_points
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import FLAG_CODES, UNKNOWN_CATEGORY, InferenceResult
from sensorserve.inference.windows import Series
from sensorserve.model.card import Column, ModelCard
from sensorserve.model.categories import UNKNOWN


@dataclass(slots=True)
class SamplePrediction:
    """A version's uncorrected prediction for one lab sample. The sequences are by output."""

    raw: Sequence[float] = ()
    doubt: str | None = None  # What is wrong with the readings.
    operating_points: Sequence[Float64Array] = ()
    relative_widths: Sequence[float] = ()
    problems: dict[int, str] = field(default_factory=dict)  # Why an output has no prediction.
    unknown: str | None = None  # Which of its labels the version does not know.


def predict_samples(
    predictor: Predictor, observations: Iterable[Observation], *, check_sensors: bool
) -> dict[str, SamplePrediction]:
    """Returns the predictions by observation id."""
    by_id, card = {o.id: o for o in observations}, predictor.card
    predictions: dict[str, SamplePrediction] = {}
    for are_means in (False, True):
        group = {k: o for k, o in by_id.items() if bool(card.average and o.has_means) == are_means}
        predicted = _predict(predictor, [*group.values()], check_sensors) if group else []
        predictions |= zip(group, predicted, strict=True)
    why, columns = "It lacks an input of this version, or has other units or types.", None
    for sample in by_id.values():
        types = [*map(type, sample.features.values()), *map(type, sample.measured.values())]
        previous, columns = columns, ([*sample.features], [*sample.measured], types, sample.units)
        if columns != previous:  # Comparing units is slow, and they seldom change.
            has_inputs = all(map(sample.has, card.inputs))
            fits = [has_inputs and sample.has(column) for column in card.outputs]
            lacking = {output: why for output, fit in enumerate(fits) if not fit}
        predictions[sample.id].problems.update(lacking)
        if other := _other_recipe(sample, card):
            predictions[sample.id].problems.update(dict.fromkeys(range(len(card.outputs)), other))
    return predictions


def _other_recipe(sample: Observation, card: ModelCard) -> str | None:
    """Says why its readings are not those that this version would have taken for the sample."""
    delay, average = sample.recipe
    if delay != card.lab_delay:
        found, wanted = map(format_duration, (delay, card.lab_delay))
        return f"Its readings were taken with a lab delay of {found}, not this version's {wanted}."
    if average and average != card.average:
        return f"Its readings are means over {format_duration(average)}, unlike this version's."
    return None


def mark_faults(predictor: Predictor, series: list[Series], result: InferenceResult) -> None:
    """Adds the sensor checks' flags, if the model has limits, but replaces no reading."""
    if predictor.sensors:
        result.mark(np.concatenate([predictor.sensors(*part).faults for part in series]))


def _predict(
    predictor: Predictor, observations: list[Observation], check_sensors: bool
) -> list[SamplePrediction]:
    """If the model averages, either all of the observations have means, or none has."""
    card, outputs = predictor.card, range(len(predictor.outputs))
    readings = readings_of([o.features for o in observations], card.inputs)
    series: list[Series] = [(None, readings)]
    rows_back = card.rows_back(checked=check_sensors)
    if are_means := bool(card.average and observations[0].has_means):
        series = [(None, row) for row in readings[:, None]]
    elif rows_back and (card.window > 1 or any(o.history for o in observations)):
        histories = (o.earlier_rows(card.inputs)[-rows_back:].copy() for o in observations)
        series = list(zip(histories, readings[:, None], strict=True))
    try:
        result = predictor.predict_rows(readings) if are_means else predictor.predict_series(series)
    except ModelError as error:
        if len(observations) == 1:
            return [SamplePrediction(problems=dict.fromkeys(outputs, str(error)))]
        return [_predict(predictor, [o], check_sensors)[0] for o in observations]
    widths = predictor.intervals.relative_widths(result, series).tolist()
    if check_sensors:
        mark_faults(predictor, series, result)
    filled, raw = predictor.fill_missing(result.network_readings(readings)), result.predictions
    points = [operating_points(operating_point_axes(card, i), filled, raw[:, i]) for i in outputs]
    doubts = _doubts(predictor, observations, result)
    predictions = [*map(SamplePrediction, raw.tolist(), doubts, zip(*points, strict=True), widths)]
    if result.input_flags is not None:
        for row, i in np.argwhere(result.input_flags == UNKNOWN_CATEGORY).tolist():
            predictions[row].unknown = _unknown_label(card.inputs[i], observations[row])
    for row, i in np.argwhere(card.misfits(readings)).tolist() if card.exact_inputs else ():
        why = f"For this version, {card.inputs[i].refusal(readings[row, i])}."
        predictions[row].problems.update(dict.fromkeys(outputs, why))
    for row in np.flatnonzero(result.short).tolist() if result.short is not None else ():
        why = f"It needs {card.window - 1} rows of history for this version."
        predictions[row].problems.update(dict.fromkeys(outputs, why))
    return predictions


def _unknown_label(column: Column, observation: Observation) -> str:
    if column.index_of(label := observation.features.get(column.name)) == UNKNOWN:
        return f"This version does not know {label!r} as a label of {column.name}."
    return f"Its history has a label of {column.name} that this version does not know."


def _doubts(
    predictor: Predictor, observations: list[Observation], result: InferenceResult
) -> list[str | None]:
    """Returns what the prediction log, or else this version, finds wrong with the readings."""
    doubts = [o.source.doubt if o.source else None for o in observations]
    if (flags := result.input_flags) is not None:
        for row in np.flatnonzero(flags.any(axis=1)):
            codes = zip(predictor.inputs, flags[row].tolist(), strict=True)
            faults = (f"{name} was flagged {FLAG_CODES[code]}" for name, code in codes if code)
            doubts[row] = doubts[row] or ", ".join(faults)
    return doubts
