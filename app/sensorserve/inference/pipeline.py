"""The one way from a request to a result: check, predict, correct, then intervals and flags.

The service calls `check_request` as it admits a request, and later `run_batch` or, for a large
request, `run_one` on each slice. Everything else calls `predict`, which checks and answers.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, repeat
from typing import Protocol

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.errors import InvalidError, ModelError
from sensorserve.inference.correction import Corrector
from sensorserve.inference.request import DEFAULT_ASSET, InferenceRequest
from sensorserve.inference.result import DRIFT, UNCORRECTED, InferenceResult
from sensorserve.inference.sensor_checks import Allowance
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.shapley import check_explainable, explain
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import ModelCard

_NOTES = 3  # How many assets a fleet's note names.

Results = list[InferenceResult | ModelError]


class Correction(Protocol):
    """What one asset's lab values do to its predictions."""

    @property
    def correct(self) -> Corrector | None:
        """Corrects predictions. It is None while no lab value has been applied."""

    @property
    def margins(self) -> Float64Array | None:
        """Each output's interval half-width after correction, if it is known."""

    @property
    def allowance(self) -> Allowance | None:
        """A lasting change in the sensors, for the checks to allow for."""

    def doubt(self, *, checked: bool) -> int:
        """Returns 0, or the flag for every row, with the sensor checks or without."""

    def note(self, asset: str | None, now: float) -> str | None:
        """Returns what the caller should know of it, if anything."""


class NoCorrection:
    """Stands for an asset that has no lab values or, with `why`, whose values cannot be loaded."""

    correct = margins = allowance = None

    def __init__(self, why: str | None = None) -> None:
        self._why = why

    def doubt(self, *, checked: bool) -> int:
        """Returns UNCORRECTED if it may lack a correction that it should have, or else 0."""
        return UNCORRECTED if self._why else 0

    def note(self, asset: str | None, now: float) -> str | None:
        """Gives the cause. An asset that the request names, and has no values, may be mistyped."""
        return self._why or (no_lab_values(asset) if asset else None)


Corrections = Callable[[str], Correction]  # By asset.
NO_CORRECTION = NoCorrection()


def uncorrected(asset: str) -> Correction:
    """Gives no asset a correction."""
    return NO_CORRECTION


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
    if model.card.exact_inputs:
        _check_values_fit(model.card, request)
    if request.explain:
        if request.assets is not None:
            raise InvalidError(("explain",), "misplaced", "explain takes one asset at a time")
        check_explainable(model.predictor, len(request.readings), request.baseline)


def _check_values_fit(card: ModelCard, request: InferenceRequest) -> None:
    fields = request.readings, request.history, request.baseline
    for field, rows in zip(("features", "history", "baseline"), fields, strict=True):
        if rows is None or (len(rows) == 1 and _plainly_fits(card, rows[0].tolist())):
            continue
        if (misfits := card.misfits(rows)).any():
            row, i = map(int, np.unravel_index(misfits.argmax(), misfits.shape))
            column = card.inputs[i]
            place = (field, row, column.name) if request.lengths is None else ("features",)
            raise InvalidError(place, "does_not_fit", column.refusal(rows[row, i]))


def _plainly_fits(card: ModelCard, row: list[float]) -> bool:
    """Checks one row without NumPy, at a tenth of the cost."""
    return all(
        low <= row[i] <= high and not (whole and row[i] % 1)
        for i, low, high, whole in card.exact_inputs
    )


def predict(model: ServedModel, request: InferenceRequest) -> InferenceResult:
    """Checks and answers one request, with no correction. It raises InvalidError."""
    check_request(model, request)
    result = run_one(model, request, uncorrected)
    if request.explain:
        deque(explain_result(model, request, result, uncorrected, lambda: sys.maxsize), 0)
    return result


def run_batch(
    model: ServedModel, requests: Sequence[InferenceRequest], corrections: Corrections = uncorrected
) -> Results:
    """Answers checked requests with one call of the model. None may ask for `explain`.

    If the model refuses some reading, only the requests that hold such readings get the error.
    """
    try:
        if len(requests) == 1:
            return [run_one(model, requests[0], corrections)]
        for request in requests:
            _check_sensors(model, request, corrections)
        series = Fleet.joined([request.series for request in requests])
        answers = sum(len(request.readings) for request in requests)
        whole = model.route(answers).predictor.predict_series(series)
    except ModelError as error:
        if len(requests) == 1:
            return [error]
        return [run_batch(model, [request], corrections)[0] for request in requests]
    shared = corrections(requests[0].asset or DEFAULT_ASSET)
    # If all are of one asset, one call corrects them.
    if shared.correct and all(r.asset == requests[0].asset and r.assets is None for r in requests):
        _correct(model, shared, np.concatenate([r.readings for r in requests]), whole)
    results: Results = []
    first, flags, short, raw = 0, whole.input_flags, whole.short, whole.raw
    for request in requests:
        rows = slice(first, first := first + len(request.readings))
        part_flags = None if flags is None else flags[rows]
        part = InferenceResult(whole.predictions[rows], whole.quality[rows], part_flags)
        part.raw = None if raw is None else raw[rows]
        part.short = None if short is None else short[rows]
        part.means = None if whole.means is None else whole.means[rows]
        results.append(_finish(model, request, part, corrections))
    return results


def no_lab_values(asset: str) -> str:
    """Returns the note for an asset that has no correction."""
    return f"The asset {asset!r} has no applied lab values, so it gets no correction."


def run_one(
    model: ServedModel, request: InferenceRequest, corrections: Corrections
) -> InferenceResult:
    """Answers a checked request, but for its contributions. It raises ModelError."""
    _check_sensors(model, request, corrections)
    predictor = model.route(len(request.readings)).predictor
    if request.lengths is None:
        return _finish(model, request, predictor(request.readings, request.history), corrections)
    return _finish(model, request, predictor.predict_series(request.series), corrections)


def explain_result(
    model: ServedModel,
    request: InferenceRequest,
    result: InferenceResult,
    corrections: Corrections,
    most_rows: Callable[[], int],
) -> Iterator[int]:
    """Adds the contributions to the request's result, in the steps that `explain` takes."""
    correct = corrections(request.asset or DEFAULT_ASSET).correct
    return explain(model.predictor, request.series, request.baseline, correct, result, most_rows)


def fleet_note(request: InferenceRequest, corrections: Corrections) -> str | None:
    """Returns the notes on the first few of the request's assets that have one."""
    notes, now = dict[str, None](), time.time()
    for asset in dict.fromkeys(request.assets or ()):
        correction = corrections(asset or DEFAULT_ASSET)
        if note := correction.note(asset, now):
            is_drifting = correction.doubt(checked=request.check_sensors) == DRIFT
            is_plain = correction.correct is None and not is_drifting  # It is clear whose it is.
            notes[note if is_plain else f"{asset or DEFAULT_ASSET}: {note}"] = None
    more = [f"There are notes on {len(notes) - _NOTES:,} more assets."] * (len(notes) > _NOTES)
    return " ".join([*notes][:_NOTES] + more) or None


def _check_sensors(model: ServedModel, request: InferenceRequest, corrections: Corrections) -> None:
    if not request.check_sensors or request.faults is not None:
        return
    predictor = model.predictor
    if check := predictor.sensors if request.check_frozen else predictor.sensors_but_frozen:
        checked = (
            check(*part, corrections(asset or DEFAULT_ASSET).allowance)
            for part, asset in zip(
                request.series, request.assets or repeat(request.asset), strict=False
            )
        )
        series, faults = zip(*checked, strict=True)
        if request.lengths is None:
            ((request.history, request.readings),), (request.faults,) = series, faults
        else:
            request.set_fleet(Fleet.of(series))
            request.faults = np.concatenate(faults)


def _correct(
    model: ServedModel, correction: Correction, readings: Float64Array, result: InferenceResult
) -> None:
    if correction.correct and result.raw is None:
        result.raw = result.predictions
        result.predictions = correction.correct(_filled(model, readings, result), result.raw)


def _correct_by_asset(
    model: ServedModel,
    request: InferenceRequest,
    result: InferenceResult,
    corrections: Corrections,
) -> Float64Array:
    """Gives each series its asset's correction. Returns each row's adapted margins, or NaN."""
    assert request.assets is not None
    assert request.lengths is not None
    numbers: dict[str | None, int] = {}
    by_series = [numbers.setdefault(asset, len(numbers)) for asset in request.assets]
    by_row = np.repeat(by_series, request.lengths[:, 1])
    order, ends = by_row.argsort(kind="stable"), np.bincount(by_row).cumsum().tolist()
    raw, filled = result.predictions, _filled(model, request.readings, result)
    margins, doubts = np.full(raw.shape, np.nan), np.zeros(len(raw), np.uint8)
    for asset, (start, end) in zip(numbers, pairwise([0, *ends]), strict=True):
        correction, rows = corrections(asset or DEFAULT_ASSET), order[start:end]
        if correction.margins is not None:
            margins[rows] = correction.margins
        if correction.correct:
            if result.raw is None:
                result.raw, result.predictions = raw, raw.copy()
            result.predictions[rows] = correction.correct(filled[rows], raw[rows])
        if doubt := correction.doubt(checked=request.check_sensors):
            doubts[rows] = doubt
    if doubts.any():
        result.mark_doubts(doubts)
    result.note = fleet_note(request, corrections)
    return margins


def _filled(model: ServedModel, readings: Float64Array, result: InferenceResult) -> Float64Array:
    readings = result.network_readings(readings)
    return readings if result.input_flags is None else model.predictor.fill_missing(readings)


def _finish(
    model: ServedModel,
    request: InferenceRequest,
    result: InferenceResult,
    corrections: Corrections,
) -> InferenceResult:
    """Corrects the result, unless that is done already, and adds what the request asks for."""
    is_fleet = request.assets is not None
    correction = NO_CORRECTION if is_fleet else corrections(request.asset or DEFAULT_ASSET)
    adapted = correction.margins
    if is_fleet:
        adapted = _correct_by_asset(model, request, result, corrections)
    elif correction is not NO_CORRECTION or request.asset:
        _correct(model, correction, request.readings, result)
        result.note = correction.note(request.asset, time.time())
        if doubt := correction.doubt(checked=request.check_sensors):
            result.mark_doubts(doubt)
    if request.intervals:
        model.predictor.intervals.add_to(result, request.series, adapted)
    if request.faults is not None:
        result.mark(request.faults)
    return result
