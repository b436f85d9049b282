"""An asset's observations -> its offsets and drift, for one version of a model.

The state is always worked out afresh from what is stored, in time order. So the order of arrival,
withdrawals, restarts and new versions need no handling of their own.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from sensorserve.feedback.alarm import alarm
from sensorserve.feedback.bias_filter import BiasFilter, ValidationResiduals
from sensorserve.feedback.observation import Observation
from sensorserve.model.predictor import Predictor

HISTORY = 500  # The latest values of an output that are replayed. Older ones have faded by then.
_PLOTTED = 120
_LARGEST_RESIDUAL = 1e30  # Any offset under this can be added to a float32 without overflow.


@dataclass(frozen=True, slots=True)
class Residual:
    time: datetime
    residual: float
    offset: float
    applied: bool


@dataclass(frozen=True)
class Drift:
    """The errors are over the last 50 applied values, the coverage over the last 50 of all."""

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

    def not_applied(self, observation: Observation) -> dict[str, str]:
        why = f"It is older than the latest {HISTORY} values, which set the offset."
        old = [
            k
            for k in observation.measured
            if observation.time < self.horizons.get(k, observation.time)
        ]
        return dict.fromkeys(old, why) | self.refusals.get(observation.id, {})


def replay(predictor: Predictor, history: Mapping[str, Sequence[Observation]]) -> AssetState:
    """`history` has each output's observations, in any order."""
    drift, plotted, refusals = {}, {}, dict[str, dict[str, str]]()
    for i, name in enumerate(predictor.outputs):
        track = BiasFilter(ValidationResiduals.of(predictor.card, i))
        usable, refused = _residuals(predictor, i, history.get(name, []))
        points = [(each, track.add(residual)) for each, residual in usable]
        refused |= {each.id: point.refusal for each, point in points if point.refusal}
        for key, why in refused.items():
            refusals.setdefault(key, {})[name] = why
        drift[name] = describe(track, sum(not point.refusal for _, point in points))
        plotted[name] = [
            Residual(each.time, point.residual, point.offset, not point.refusal)
            for each, point in points[-_PLOTTED:]
        ]
    horizons = {k: min(each.time for each in v) for k, v in history.items() if len(v) >= HISTORY}
    if not any(each.applied for each in drift.values()):
        return AssetState(None, None, drift, plotted, refusals, horizons)
    offsets = np.array([[each.offset for each in drift.values()]], np.float32)
    margins = np.array([each.margin for each in drift.values()], float)
    return AssetState(
        offsets, None if np.isnan(margins).any() else margins, drift, plotted, refusals, horizons
    )


def describe(track: BiasFilter, applied: int) -> Drift:
    def mean(values: list[float]) -> float | None:
        return statistics.fmean(values) if values else None

    reason = alarm(track)
    return Drift(
        offset=track.offset,
        applied=applied,
        mae=mean([abs(point.error) for point in track.recent]),
        raw_mae=mean([abs(point.residual) for point in track.recent]),
        margin=track.margin,
        coverage=mean([point.covered for point in track.seen if point.covered is not None]),
        alarm=reason is not None,
        reason=reason,
    )


def readings_of(predictor: Predictor, observations: Sequence[Observation]) -> NDArray[np.float64]:
    rows = [[each.features.get(name) for name in predictor.inputs] for each in observations]
    return np.array(rows, float).reshape(len(rows), len(predictor.inputs))


def _residuals(
    predictor: Predictor, output: int, observations: Sequence[Observation]
) -> tuple[list[tuple[Observation, float]], dict[str, str]]:
    """In time order, with ties settled by content; and why the others have none."""
    card, usable, refused = predictor.card, [], {}
    column, fits = card.outputs[output], dict[object, bool]()
    raw = predictor(readings_of(predictor, observations)).predictions[:, output].tolist()
    for each, prediction in zip(observations, raw, strict=True):
        layout = (*each.features, *each.units.items())
        if layout not in fits:
            fits[layout] = all(map(each.fits, [*card.inputs, column]))
        residual = each.measured[column.name] - prediction
        if not fits[layout]:
            refused[each.id] = "It lacks an input of this version, or has other units."
        elif not abs(residual) < _LARGEST_RESIDUAL:
            refused[each.id] = "Its readings give no usable prediction to compare it with."
        else:
            usable.append((each, residual))
    return sorted(usable, key=lambda pair: (pair[0].time, pair[1], pair[0].id)), refused
