"""Works out an asset's offsets and drift from its observations, for one version of a model.

The state is always worked out afresh from what is stored, in time order. So the order of arrival,
withdrawals, restarts and new versions need no handling of their own.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from sensorserve.errors import ModelError
from sensorserve.feedback.alarm import alarm
from sensorserve.feedback.bias_filter import WINDOW, BiasFilter, Point, ValidationResiduals
from sensorserve.feedback.observation import Observation
from sensorserve.model.predictor import Predictor

HISTORY = 500  # The latest values of an output that are replayed. Older ones have faded by then.
_PLOTTED = 120
_LARGEST_RESIDUAL = 1e30  # Any offset under this can be added to a float32 without overflow.

_Raw = dict[str, list[float | str]]  # Each prediction, or why there is none.


@dataclass(frozen=True, slots=True)
class Residual:
    time: datetime
    residual: float
    offset: float
    applied: bool


@dataclass(frozen=True)
class Drift:
    """One output's offset and alarm.

    The errors are over the last 50 applied values, the coverage over the last 50 of all.
    """

    offset: float
    applied: int
    mae: float | None
    raw_mae: float | None
    margin: float | None
    coverage: float | None
    alarm: bool
    reason: str | None


@dataclass(frozen=True)
class AssetState:
    offsets: NDArray[np.float32] | None  # [1, outputs], or None while no value has been applied.
    margins: NDArray[np.float64] | None
    drift: dict[str, Drift]
    residuals: dict[str, list[Residual]]
    refusals: dict[str, dict[str, str]]  # By id, then output.
    horizons: dict[str, datetime]  # For an output with a full history, its oldest value's time.
    misses: dict[str, dict[str, Point]]  # The latest of each output, by id, to compare versions.

    def not_applied(self, observation: Observation) -> dict[str, str]:
        why = f"It is older than the latest {HISTORY} values, which set the offset."
        old = [
            k
            for k in observation.measured
            if observation.time < self.horizons.get(k, observation.time)
        ]
        return dict.fromkeys(old, why) | self.refusals.get(observation.id, {})


def replay(predictor: Predictor, history: Mapping[str, Sequence[Observation]]) -> AssetState:
    """Works an asset's state out. `history` has each output's observations, in any order."""
    drift, plotted, refusals = {}, {}, dict[str, dict[str, str]]()
    misses = {}
    raw = _predict(predictor, chain.from_iterable(history.values()))
    for i, name in enumerate(predictor.outputs):
        bias_filter = BiasFilter(ValidationResiduals.of(predictor.card, i))
        usable, refused = _residuals(raw, i, name, history.get(name, []))
        points = [(time, key, bias_filter.add(residual)) for time, residual, key in usable]
        implausible = {key: point.refusal for _, key, point in points if point.refusal}
        for key, why in (refused | implausible).items():
            refusals.setdefault(key, {})[name] = why
        drift[name] = describe(bias_filter, len(points) - len(implausible))
        misses[name] = {key: point for _, key, point in points[-WINDOW:]}
        plotted[name] = [
            Residual(time, point.residual, point.offset, not point.refusal)
            for time, _, point in points[-_PLOTTED:]
        ]
    horizons = {k: min(each.time for each in v) for k, v in history.items() if len(v) >= HISTORY}
    if not any(each.applied for each in drift.values()):
        return AssetState(None, None, drift, plotted, refusals, horizons, misses)
    offsets = np.array([[each.offset for each in drift.values()]], np.float32)
    margins = np.array([each.margin for each in drift.values()], float)
    known = None if np.isnan(margins).any() else margins
    return AssetState(offsets, known, drift, plotted, refusals, horizons, misses)


def describe(bias_filter: BiasFilter, applied: int) -> Drift:
    def mean(values: list[float]) -> float | None:
        return statistics.fmean(values) if values else None

    reason = alarm(bias_filter)
    return Drift(
        offset=bias_filter.offset,
        applied=applied,
        mae=mean([abs(point.error) for point in bias_filter.recent]),
        raw_mae=mean([abs(point.residual) for point in bias_filter.recent]),
        margin=bias_filter.margin,
        coverage=mean([point.covered for point in bias_filter.seen if point.covered is not None]),
        alarm=reason is not None,
        reason=reason,
    )


def _predict(predictor: Predictor, observations: Iterable[Observation]) -> _Raw:
    """Returns the model's own predictions, by id."""
    unique, card = list({each.id: each for each in observations}.values()), predictor.card
    raw: _Raw = {}
    layout, fits = None, []
    for each, predictions in zip(unique, _predictions(predictor, unique), strict=True):
        if layout != (layout := (each.features.keys(), each.measured.keys(), each.units)):
            has_inputs = all(map(each.fits, card.inputs))
            fits = [has_inputs and each.fits(column) for column in card.outputs]
        raw[each.id] = [
            prediction if fit else "It lacks an input of this version, or has other units."
            for prediction, fit in zip(predictions, fits, strict=True)
        ]
    return raw


def _predictions(predictor: Predictor, observations: list[Observation]) -> list[list[float | str]]:
    rows = [[*map(each.features.get, predictor.inputs)] for each in observations]
    readings = np.array(rows, float).reshape(len(rows), len(predictor.inputs))
    window, outputs = predictor.card.window, len(predictor.outputs)
    try:
        if window == 1 or not rows:
            result = predictor(readings)
        else:
            histories = (
                each.earlier_rows(predictor.inputs)[1 - window :].copy() for each in observations
            )
            result = predictor.of_series(list(zip(histories, readings[:, None], strict=True)))
    except ModelError as error:
        if len(observations) == 1:
            return [[str(error)] * outputs]
        return [_predictions(predictor, [each])[0] for each in observations]
    found: list[list[float | str]] = result.predictions.tolist()
    for i in np.flatnonzero(result.short) if result.short is not None else ():
        found[i] = [f"It needs {window - 1} rows of history for this version."] * outputs
    return found


def _residuals(
    raw: _Raw, output: int, name: str, observations: Sequence[Observation]
) -> tuple[list[tuple[datetime, float, str]], dict[str, str]]:
    """Returns each time, residual and id, in that order of sorting; and why others have none."""
    usable, refused = [], {}
    for each in observations:
        if isinstance(prediction := raw[each.id][output], str):
            refused[each.id] = prediction
        elif abs(residual := each.measured[name] - prediction) < _LARGEST_RESIDUAL:
            usable.append((each.time, residual, each.id))
        else:
            refused[each.id] = "Its readings give no usable prediction to compare it with."
    return sorted(usable), refused
