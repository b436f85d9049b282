"""The one inference step, which takes a request and gives a result.

It owns readiness, limits, batching, correction and intervals. A transport only decodes and encodes.
Commands have one request at a time and no event loop, so they call `run_one` themselves.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sensorserve.errors import InvalidError, ModelError, TooSlowError
from sensorserve.feedback.observation import DEFAULT_ASSET
from sensorserve.feedback.replay import AssetState
from sensorserve.model.card import no_sensor_limits
from sensorserve.model.result import InferenceResult
from sensorserve.serving.batcher import Batcher, Results
from sensorserve.serving.budget import Reservation
from sensorserve.serving.catalog import ServedModel
from sensorserve.serving.explain import check_request, explain
from sensorserve.serving.request import InferenceRequest, Waiter, check_row_count
from sensorserve.serving.shadow import Shadowing

_RESULT_BYTES = 16  # For each prediction: itself, the raw one, and the ends of its interval.


class InferenceStep:
    def __init__(
        self,
        batcher: Batcher,
        max_rows: int,
        require_ready: Callable[[ServedModel], None],
        shadowing: Shadowing,
    ) -> None:
        self._batcher, self._max_rows, self._require_ready = batcher, max_rows, require_ready
        self._shadowing = shadowing

    def submit(
        self, model: ServedModel, request: InferenceRequest, held: Reservation, waiter: Waiter
    ) -> None:
        """Queues the request, or raises its refusal. The waiter is called in a later turn."""
        rows = len(request.readings)
        if request.history is None:
            check_row_count(rows, self._max_rows)
        else:
            check_row_count(rows + len(request.history), self._max_rows)
            shadow = self._shadowing.candidates.get(model, model)
            back = max(model.card.rows_back(checked=request.check_sensors), shadow.card.window - 1)
            request.history = request.history[max(0, len(request.history) - back) :].copy()
            held.add(request.history.nbytes)
        if request.intervals and model.card.margins is None:
            message = (
                f"{model.name} was imported, so it has no calibrated intervals; see --calibrate"
            )
            raise InvalidError(("intervals",), "not_calibrated", message)
        if request.check_sensors:
            if model.card.sensors is None:
                raise InvalidError(("check_sensors",), "no_limits", no_sensor_limits(model.name))
            held.add(2 * request.readings.nbytes)
        if request.explain:
            check_request(model.predictor, rows, request.baseline)
            held.add(request.readings.nbytes * len(model.card.outputs))
        self._require_ready(model)
        held.add(request.readings.nbytes + rows * len(model.card.outputs) * _RESULT_BYTES)
        self._batcher.submit(model, request, waiter)

    async def infer(
        self, model: ServedModel, request: InferenceRequest, held: Reservation
    ) -> InferenceResult:
        """Submits the request and waits. Cancelling it drops the work, if that has not begun."""
        future: asyncio.Future[InferenceResult] = asyncio.get_running_loop().create_future()
        self.submit(model, request, held, future)
        if model.runs_inline(request):
            return await future
        try:
            return await asyncio.wait_for(future, request.timeout_seconds)
        except TimeoutError:
            raise TooSlowError("There was no answer within parameters.timeout.") from None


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
    model: ServedModel, state: AssetState, readings: NDArray[np.float64], result: InferenceResult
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
