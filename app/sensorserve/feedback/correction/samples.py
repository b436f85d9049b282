"""Compares observations with one version's own predictions for their readings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import ModelError
from sensorserve.feedback.observation import Observation
from sensorserve.inference.correction import operating_point_axes, operating_points
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import FLAG_CODES, InferenceResult
from sensorserve.inference.windows import Series


@dataclass(frozen=True, slots=True)
class Predicted:
    """What a version makes of an observation's readings. The lists have an entry an output."""

    raw: list[float | str]  # The model's own prediction, or why there is none.
    doubt: str | None = None  # What is wrong with the readings.
    places: Sequence[Float64Array] = ()
    shapes: Sequence[float] = ()


def predict_each(
    predictor: Predictor, observations: Iterable[Observation], *, checked: bool
) -> dict[str, Predicted]:
    """Returns them by id."""
    unique, card = list({each.id: each for each in observations}.values()), predictor.card
    found, layout, fits = {}, None, []
    for each, own in zip(
        unique, _predict(predictor, unique, checked) if unique else (), strict=True
    ):
        if layout != (layout := (each.features.keys(), each.measured.keys(), each.units)):
            has_inputs = all(map(each.fits, card.inputs))
            fits = [has_inputs and each.fits(column) for column in card.outputs]
        for i in (i for i, fit in enumerate(fits) if not fit):
            own.raw[i] = "It lacks an input of this version, or has other units."
        found[each.id] = own
    return found


def _predict(
    predictor: Predictor, observations: list[Observation], checked: bool
) -> list[Predicted]:
    card, outputs = predictor.card, range(len(predictor.outputs))
    rows = [[*map(each.features.get, predictor.inputs)] for each in observations]
    readings, back = np.array(rows, float), card.rows_back(checked=checked)
    series: list[Series] = [(None, readings)]
    if back and (card.window > 1 or any(each.history for each in observations)):
        earlier = (each.earlier_rows(predictor.inputs)[-back:].copy() for each in observations)
        series = list(zip(earlier, readings[:, None], strict=True))
    try:
        result = predictor.of_series(series)
    except ModelError as error:
        if len(observations) == 1:
            return [Predicted([str(error) for _ in outputs])]
        return [_predict(predictor, [each], checked)[0] for each in observations]
    shapes = predictor.shapes(result, series).tolist()
    if checked:
        mark_faults(predictor, series, result)
    filled, own = predictor.without_gaps(readings), result.predictions
    located = zip(
        *(operating_points(operating_point_axes(card, i), filled, own[:, i]) for i in outputs),
        strict=True,
    )
    doubts = _doubts(predictor, observations, result)
    found = [*map(Predicted, own.tolist(), doubts, located, shapes)]
    for i in np.flatnonzero(result.short) if result.short is not None else ():
        why = f"It needs {card.window - 1} rows of history for this version."
        found[i] = Predicted([why for _ in outputs])
    return found


def mark_faults(predictor: Predictor, series: list[Series], result: InferenceResult) -> None:
    """Adds the sensor checks' flags, if the model has limits, but replaces no reading."""
    if predictor.sensors:
        result.mark(np.concatenate([predictor.sensors(*each).faults for each in series]))


def _doubts(
    predictor: Predictor, observations: list[Observation], result: InferenceResult
) -> list[str | None]:
    doubts = [each.source.doubt if each.source else None for each in observations]
    if (flags := result.input_flags) is not None:
        for row in np.flatnonzero(flags.any(axis=1)):
            named = zip(predictor.inputs, flags[row].tolist(), strict=True)
            own = ", ".join(
                f"{name} was flagged {FLAG_CODES[code]}" for name, code in named if code
            )
            doubts[row] = doubts[row] or own
    return doubts
