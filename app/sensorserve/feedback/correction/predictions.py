"""Runs one version of a model on the readings that are stored with lab values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from sensorserve.common.durations import format_duration
from sensorserve.errors import ModelError
from sensorserve.feedback.correction.sample_checks import CheckedSamples, check_samples, flagged
from sensorserve.feedback.observation import Observation, readings_of
from sensorserve.inference.correction import operating_point_axes, operating_points
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import FROZEN, UNKNOWN_CATEGORY
from sensorserve.inference.windows import Series
from sensorserve.model.card import Column, ModelCard
from sensorserve.model.categories import UNKNOWN

_AT_ONCE = 50  # Samples whose histories are in memory together.

_Histories = Callable[[list[int]], Mapping[int, str | None]]


class SamplePrediction(msgspec.Struct, array_like=True):
    """A version's uncorrected prediction for one lab sample. The sequences are by output."""

    raw: Sequence[float] = ()
    operating_points: Sequence[Sequence[float]] = ()
    relative_widths: Sequence[float] = ()
    doubt: str | None = None  # What is wrong with the readings, without the sensor checks.
    fault: str | None = None  # What the checks find, apart from what depends on the baseline.
    residuals: bytes = b""  # Its row of each of a SampleResiduals' arrays, in float32.
    problems: dict[int, str] = {}  # Why an output has no prediction.
    unknown: str | None = None  # Which of its labels the version does not know.


_decode = msgspec.msgpack.Decoder(SamplePrediction).decode


class KeptPredictions:
    """Keeps one version's predictions for an asset's samples, so that each is made only once."""

    def __init__(self) -> None:
        self._packed: dict[int, bytes] = {}  # By the observation's number.

    def update(
        self, predictor: Predictor, observations: Iterable[Observation], histories: _Histories
    ) -> dict[str, SamplePrediction]:
        """Returns these observations' predictions by id, and forgets any other's.

        It asks for the histories of the new ones alone, by their numbers.
        """
        by_number = {o.number: o for o in observations}
        for _ in self.predict_new(predictor, by_number.values(), histories):
            pass
        self._packed = {number: self._packed[number] for number in by_number}
        return {o.id: _decode(self._packed[number]) for number, o in by_number.items()}

    def predict_new(
        self,
        predictor: Predictor,
        observations: Iterable[Observation],
        histories: _Histories,
        at_once: int = _AT_ONCE,
    ) -> Iterator[None]:
        """Predicts for the observations that it has not seen, and yields after each few."""
        by_number, at_once = {o.number: o for o in observations}, min(at_once, _AT_ONCE)
        new = sorted(by_number.keys() - self._packed)
        for numbers in (new[i : i + at_once] for i in range(0, len(new), at_once)):
            rows = histories(numbers)
            whole = [replace(by_number[n], history=rows.get(n)) for n in numbers]
            predictions = predict_samples(predictor, whole)
            self._packed |= {o.number: msgspec.msgpack.encode(predictions[o.id]) for o in whole}
            yield


def predict_samples(
    predictor: Predictor, observations: Iterable[Observation]
) -> dict[str, SamplePrediction]:
    """Returns the predictions by observation id."""
    by_id, card = {o.id: o for o in observations}, predictor.card
    predictions: dict[str, SamplePrediction] = {}
    for are_means in (False, True):
        group = {k: o for k, o in by_id.items() if bool(card.average and o.has_means) == are_means}
        predicted = _predict(predictor, [*group.values()]) if group else []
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


def _predict(predictor: Predictor, observations: list[Observation]) -> list[SamplePrediction]:
    """If the model averages, either all of the observations have means, or none has."""
    card, outputs = predictor.card, range(len(predictor.outputs))
    readings = readings_of([o.features for o in observations], card.inputs)
    series: list[Series] = [(None, readings)]
    rows_back = card.rows_back(checked=True)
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
        return [_predict(predictor, [o])[0] for o in observations]
    widths = predictor.intervals.relative_widths(result, series).tolist()
    filled, raw = predictor.fill_missing(result.network_readings(readings)), result.predictions
    points = [operating_points(operating_point_axes(card, i), filled, raw[:, i]) for i in outputs]
    places = zip(*(each.tolist() for each in points), strict=True)
    predictions = [*map(SamplePrediction, raw.tolist(), places, widths)]
    checked = check_samples(predictor, series, result.network_readings(readings))
    _note_faults(predictor, observations, series, checked, predictions)
    if result.input_flags is not None:
        for row in np.flatnonzero(result.input_flags.any(axis=1)).tolist():
            own = flagged(predictor.inputs, result.input_flags[row])
            predictions[row].doubt = predictions[row].doubt or own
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


def _note_faults(
    predictor: Predictor,
    observations: list[Observation],
    series: list[Series],
    checked: CheckedSamples,
    predictions: list[SamplePrediction],
) -> None:
    """Notes what this version's checks find. A recorded fault stands only if they cannot look."""
    card = predictor.card
    packed = np.stack(checked.residuals, axis=1).astype(np.float32) if checked.residuals else None
    rows_back, has_rows = card.rows_back(checked=True), len(series) == len(observations)
    for i, (sample, prediction) in enumerate(zip(observations, predictions, strict=True)):
        earlier = series[i][0] if has_rows else None
        sees_all = card.sensors and earlier is not None and len(earlier) >= rows_back
        held = sample.source.held if sample.source else ()
        if held:  # Their rows repeat a reading, so only the stream could tell.
            checked.faults[i, np.isin(predictor.inputs, held) & (checked.faults[i] == FROZEN)] = 0
        recorded = (
            f"{name} was flagged {code}"
            for name, code in (sample.source.faults if sample.source else ())
            if name in predictor.inputs
            and not (
                packed is not None if code == "inconsistent" else sees_all and name not in held
            )
        )
        prediction.doubt = sample.source.doubt if sample.source else None
        prediction.fault = (
            flagged(predictor.inputs, checked.faults[i]) or ", ".join(recorded) or None
        )
        prediction.residuals = b"" if packed is None else packed[i].tobytes()
