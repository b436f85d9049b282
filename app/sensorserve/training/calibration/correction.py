"""Chooses each output's correction settings, by a backtest on the validation residuals."""

from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.feedback.correction.bias_filter import ValidationResiduals
from sensorserve.feedback.correction.gaussian_process import SAMPLES
from sensorserve.feedback.correction.loop import CorrectionLoop
from sensorserve.model.card import MAX_AXES, CorrectionSettings

_MIN_ROWS, _WANTED_SAMPLES = 60, 200
_RUNS = 12  # Each starts at another row, and has up to twice SAMPLES lab values.
_SCORED_ROWS = 3  # After each lab value.
_DAY, _USUAL_GAP_ROWS = 86400, 24
_MIN_IMPROVEMENT = 0.01
_PREDICTION_WEIGHT = 2.0


class _Candidate(NamedTuple):
    size: float = 8
    reach: float = 12  # In standard deviations. At this distance a sample counts a quarter as much.
    pull: float = 2
    emphasis: float = 0.5  # An input's weight is its effect on the output, to this power.
    fast: float = 1
    memory: float = 240


# All follow the lab quickly. Validation rows seldom drift, so they would favour too slow a setting.
_GRID = {
    "size": (8, 32),
    "pull": (1, 2),
    "reach": (6, 12),
    "emphasis": (0, 0.5, 1),
    "fast": (0.5, 1, 2),
    "memory": (60, 240),
}


def choose_correction(
    values: Float64Array,
    residuals: Float64Array,
    effects: Float64Array,
    spread: float,
    period: float | None,
) -> CorrectionSettings:
    """Returns the settings that leave the least error, searching one setting at a time.

    `values` has the scaled inputs and then the scaled prediction, sorted by asset and time.
    """
    known, best = np.isfinite(residuals), _Candidate()
    points, residuals = values[known][:, _settings(best, effects).columns], residuals[known]
    if len(residuals) < _MIN_ROWS or not spread:
        return _settings(best, effects)
    longest_gap = max(_USUAL_GAP_ROWS, round(_DAY / period) if period else 0)
    every = max(1, min(len(residuals) // _WANTED_SAMPLES, longest_gap))
    ahead = np.unique(np.ceil(every * np.arange(1, _SCORED_ROWS + 1) / _SCORED_ROWS)).astype(int)
    runs = []
    for sampled in _sampled_rows(len(residuals), every):
        loop = CorrectionLoop(ValidationResiduals(bias=0, deviation=0, margin=spread))
        for row in sampled.tolist():
            loop.add(row, float(residuals[row]), points[row])
        runs.append((loop, (sampled[:, None] + ahead).ravel()))

    def mean_error(candidate: _Candidate) -> float:
        settings = _settings(candidate, effects)
        errors = [residuals[r] - loop.forecasts(settings, r, points[r]) for loop, r in runs]
        return float(np.abs(np.concatenate(errors)).mean())

    lowest = mean_error(best)
    for name, options in _GRID.items():
        others = [best._replace(**{name: o}) for o in options if o != getattr(best, name)]
        error, candidate = min((mean_error(other), other) for other in others)
        if error < lowest * (1 - _MIN_IMPROVEMENT):
            lowest, best = error, candidate
    return _settings(best, effects)


def _sampled_rows(count: int, every: int) -> list[Indices]:
    samples = min(2 * SAMPLES, (count - 1) // every - (every > 1))
    starts = np.linspace(0, count - 1 - samples * every, _RUNS).astype(int)
    return [start + every * np.arange(samples) for start in np.unique(starts)]


def _settings(candidate: _Candidate, effects: Float64Array) -> CorrectionSettings:
    inputs = np.sort((-effects).argsort()[: MAX_AXES - 1])
    weights = (effects[inputs] + 1e-30) ** candidate.emphasis
    weights = np.append(weights / np.sqrt(np.mean(weights**2)), _PREDICTION_WEIGHT)
    return CorrectionSettings(
        columns=[*inputs.tolist(), len(effects)],
        weights=(weights / candidate.reach).tolist(),
        size=candidate.size,
        memory=candidate.memory,
        fast=candidate.fast,
        pull=candidate.pull,
    )
