"""The one inference step, which takes a request and gives a result.

It owns readiness, limits, batching, correction and intervals. A transport only decodes and encodes.
Commands have one request at a time and no event loop, so they call `run_one` themselves.
"""

import time
from collections.abc import Sequence

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import ModelError
from sensorserve.feedback.correction.replay import AssetState
from sensorserve.feedback.observation import DEFAULT_ASSET
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.shapley import explain

Results = list[InferenceResult | ModelError]


def run_batch(model: ServedModel, requests: Sequence[InferenceRequest]) -> Results:
    """Answers the requests with one call of the model. It blocks.

    If the model refuses some reading, only the requests that hold such readings get the error.
    """
    try:
        if len(requests) == 1:
            return [run_one(model, requests[0])]
        for request in requests:
            _check_sensors(model, request)
        series = [(each.history, each.readings) for each in requests]
        whole = model.route(sum(len(rows) for _, rows in series)).predictor.of_series(series)
    except ModelError as error:
        return [error] if len(requests) == 1 else [run_batch(model, [r])[0] for r in requests]
    state = model.assets.get(requests[0].asset or DEFAULT_ASSET)
    if state and len({each.asset for each in requests}) == 1:  # One call corrects them all.
        _correct(model, state, np.concatenate([readings for _, readings in series]), whole)
    else:
        state = None
    results: Results = []
    first, flags, short, raw = 0, whole.input_flags, whole.short, whole.raw
    for request in requests:
        rows = slice(first, first := first + len(request.readings))
        own_flags = None if flags is None else flags[rows]
        part = InferenceResult(whole.predictions[rows], whole.quality[rows], own_flags)
        part.raw = None if raw is None else raw[rows]
        part.short = None if short is None else short[rows]
        try:
            results.append(_finish(model, request, part, state))
        except ModelError as error:  # It may refuse one of the mixed rows that explain a row.
            results.append(error)
    return results


def run_one(model: ServedModel, request: InferenceRequest) -> InferenceResult:
    _check_sensors(model, request)
    predictor = model.route(len(request.readings)).predictor
    return _finish(model, request, predictor(request.readings, request.history))


def no_lab_values(asset: str) -> str:
    return f"The asset {asset!r} has no applied lab values, so it gets no correction."


def _check_sensors(model: ServedModel, request: InferenceRequest) -> None:
    if request.check_sensors and request.faults is None and model.predictor.sensors:
        checked = model.predictor.sensors(request.history, request.readings)
        (request.history, request.readings), request.faults = checked.series, checked.faults


def _correct(
    model: ServedModel, state: AssetState, readings: Float64Array, result: InferenceResult
) -> None:
    if state.correct:
        filled = readings if result.input_flags is None else model.predictor.without_gaps(readings)
        result.raw, result.predictions = (
            result.predictions,
            state.correct(filled, result.predictions),
        )


def _finish(
    model: ServedModel,
    request: InferenceRequest,
    result: InferenceResult,
    state: AssetState | None = None,
) -> InferenceResult:
    """Corrects the result, unless `state` already has, and adds what the request asks for."""
    predictor, readings = model.predictor, request.readings
    if state is None and (state := model.assets.get(request.asset or DEFAULT_ASSET)):
        _correct(model, state, readings, result)
    if state and state.correct:
        if (now := time.time()) > state.stale_from:
            result.note = state.stale_note(now)
    elif request.asset:
        result.note = no_lab_values(request.asset)
    if request.intervals:
        adapted = state.margins if state else None
        predictor.add_intervals(result, [(request.history, readings)], adapted)
    if request.explain:
        correct = state.correct if state else None
        explain(predictor, (request.history, readings), request.baseline, correct, result)
    if request.faults is not None:
        result.mark(request.faults)
    return result


def predict_with_intervals(
    model: ServedModel, readings: Float64Array, check_sensors: bool = False
) -> InferenceResult:
    """Runs the inference step on consecutive rows. A calibrated model's result has intervals."""
    request = InferenceRequest(readings, True, history=readings[:0], check_sensors=check_sensors)
    return run_one(model, request)
