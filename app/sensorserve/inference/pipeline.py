"""The one way from a request to a result: check, predict, correct, then intervals and flags.

The service calls `check_request` as it admits a request, and `run_batch` later. Everything else
calls `predict`, which does both.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import InvalidError, ModelError
from sensorserve.inference.correction import Corrector
from sensorserve.inference.request import DEFAULT_ASSET, InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.shapley import check_explainable, explain

Results = list[InferenceResult | ModelError]


class Correction(Protocol):
    """What one asset's lab values do to its predictions."""

    @property
    def correct(self) -> Corrector | None:
        """Corrects predictions. It is None while no lab value has been applied."""

    @property
    def margins(self) -> Float64Array | None:
        """Each output's interval half-width after correction, if it is known."""

    def stale_note(self, now: float) -> str | None:
        """Returns a note for the caller if the last lab values are too old."""


def check_request(model: ServedModel, request: InferenceRequest) -> None:
    """Raises InvalidError if the request asks for something that this model cannot give."""
    if request.intervals and model.card.margins is None:
        message = (
            f"{model.name} has no calibrated intervals. `train` and `import --calibrate` learn them"
        )
        raise InvalidError(("intervals",), "not_calibrated", message)
    if request.check_sensors and model.card.sensors is None:
        message = (
            f"{model.name} has no limits to check its sensors by. `train` and `import --calibrate` "
            "learn them, from 200 rows or more"
        )
        raise InvalidError(("check_sensors",), "no_limits", message)
    if request.explain:
        check_explainable(model.predictor, len(request.readings), request.baseline)


def predict(model: ServedModel, request: InferenceRequest) -> InferenceResult:
    """Checks and answers one request, with no correction. It raises InvalidError."""
    check_request(model, request)
    return _run_one(model, request, {})


def run_batch(
    model: ServedModel, requests: Sequence[InferenceRequest], corrections: Mapping[str, Correction]
) -> Results:
    """Answers checked requests with one call of the model. `corrections` is by asset.

    If the model refuses some reading, only the requests that hold such readings get the error.
    """
    try:
        if len(requests) == 1:
            return [_run_one(model, requests[0], corrections)]
        for request in requests:
            _check_sensors(model, request)
        series = [(request.history, request.readings) for request in requests]
        whole = model.route(sum(len(rows) for _, rows in series)).predictor.predict_series(series)
    except ModelError as error:
        if len(requests) == 1:
            return [error]
        return [run_batch(model, [request], corrections)[0] for request in requests]
    shared = corrections.get(requests[0].asset or DEFAULT_ASSET)
    if shared and len({request.asset for request in requests}) == 1:  # One call corrects all.
        _correct(model, shared, np.concatenate([readings for _, readings in series]), whole)
    else:
        shared = None
    results: Results = []
    first, flags, short, raw = 0, whole.input_flags, whole.short, whole.raw
    for request in requests:
        rows = slice(first, first := first + len(request.readings))
        part_flags = None if flags is None else flags[rows]
        part = InferenceResult(whole.predictions[rows], whole.quality[rows], part_flags)
        part.raw = None if raw is None else raw[rows]
        part.short = None if short is None else short[rows]
        correction = shared or corrections.get(request.asset or DEFAULT_ASSET)
        try:
            results.append(_finish(model, request, part, correction))
        except ModelError as error:  # The model may refuse a row that `explain` makes up.
            results.append(error)
    return results


def no_lab_values(asset: str) -> str:
    """Returns the note for an asset that has no correction."""
    return f"The asset {asset!r} has no applied lab values, so it gets no correction."


def _run_one(
    model: ServedModel, request: InferenceRequest, corrections: Mapping[str, Correction]
) -> InferenceResult:
    _check_sensors(model, request)
    result = model.route(len(request.readings)).predictor(request.readings, request.history)
    return _finish(model, request, result, corrections.get(request.asset or DEFAULT_ASSET))


def _check_sensors(model: ServedModel, request: InferenceRequest) -> None:
    if request.check_sensors and request.faults is None and model.predictor.sensors:
        series, request.faults = model.predictor.sensors(request.history, request.readings)
        request.history, request.readings = series


def _correct(
    model: ServedModel, correction: Correction, readings: Float64Array, result: InferenceResult
) -> None:
    if correction.correct and result.raw is None:
        filled = readings if result.input_flags is None else model.predictor.fill_missing(readings)
        result.raw = result.predictions
        result.predictions = correction.correct(filled, result.raw)


def _finish(
    model: ServedModel,
    request: InferenceRequest,
    result: InferenceResult,
    correction: Correction | None,
) -> InferenceResult:
    """Corrects the result, unless that is done already, and adds what the request asks for."""
    if correction and correction.correct:
        _correct(model, correction, request.readings, result)
        result.note = correction.stale_note(time.time())
    elif request.asset:
        result.note = no_lab_values(request.asset)
    if request.intervals:
        adapted = correction.margins if correction else None
        model.predictor.intervals.add_to(result, [(request.history, request.readings)], adapted)
    if request.explain:
        correct = correction.correct if correction else None
        series = request.history, request.readings
        explain(model.predictor, series, request.baseline, correct, result)
    if request.faults is not None:
        result.mark(request.faults)
    return result
