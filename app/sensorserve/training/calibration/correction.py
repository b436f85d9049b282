"""Chooses how lab values will correct each output, by a backtest on the validation residuals."""

from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.correction.gaussian_process import SAMPLES, ResidualGaussianProcess
from sensorserve.model.card import MAX_AXES, CorrectionSettings

_LEAST_SAMPLES, _WANTED_SAMPLES = 60, 200
_RUNS = 12  # Of up to twice SAMPLES lab values each, from different rows.
_TESTS = 3  # The rows that are scored after each lab value.
_DAY, _USUAL_GAP_ROWS = 86400, 24
_CLEAR_GAIN = 0.01
_PREDICTION_WEIGHT = 2.0


class _Choice(NamedTuple):
    size: float = 8
    reach: float = 12  # In deviations. At this distance a sample counts a quarter as much.
    pull: float = 2
    emphasis: float = 0.5  # The power of its effect by which an input counts.
    fast: float = 1
    memory: float = 240


# Each follows the lab readily. Rows with no drift would choose a stiff one, and drift comes later.
_OPTIONS = {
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
    """`values` has the scaled inputs and then the scaled prediction, by asset and then by time."""
    known = np.isfinite(residuals)
    values, residuals = values[known], residuals[known]
    most = max(_USUAL_GAP_ROWS, round(_DAY / period) if period else 0)
    every, best = max(1, min(len(residuals) // _WANTED_SAMPLES, most)), _Choice()
    if len(residuals) < _LEAST_SAMPLES or not spread:
        return _settings(best, effects)
    runs = _runs(len(residuals), every)
    ahead = np.unique(np.ceil(every * np.arange(1, _TESTS + 1) / _TESTS)).astype(int)

    def error(choice: _Choice) -> float:
        settings, misses = _settings(choice, effects), []
        for rows in runs:
            tested = (rows[:, None] + ahead).ravel()
            own, theirs = (
                values[r][:, settings.columns] * settings.weights for r in (rows, tested)
            )
            process = ResidualGaussianProcess(
                settings, rows.astype(float), own, residuals[rows], spread
            )
            counts = np.repeat(np.arange(1, len(rows) + 1), len(ahead))
            misses.append(residuals[tested] - process.forecasts(theirs, counts))
        return float(np.abs(np.concatenate(misses)).mean())

    lowest = error(best)
    for name, options in _OPTIONS.items():
        others = [best._replace(**{name: o}) for o in options if o != getattr(best, name)]
        found, rival = min((error(each), each) for each in others)
        if found < lowest * (1 - _CLEAR_GAIN):
            lowest, best = found, rival
    return _settings(best, effects)


def _runs(count: int, every: int) -> list[np.ndarray]:
    samples = min(2 * SAMPLES, (count - 1) // every - (every > 1))
    starts = np.linspace(0, count - 1 - samples * every, _RUNS).astype(int)
    return [start + every * np.arange(samples) for start in np.unique(starts)]


def _settings(choice: _Choice, effects: Float64Array) -> CorrectionSettings:
    inputs = np.sort((-effects).argsort()[: MAX_AXES - 1])
    weights = (effects[inputs] + 1e-30) ** choice.emphasis
    weights = np.append(weights / np.sqrt(np.mean(weights**2)), _PREDICTION_WEIGHT) / choice.reach
    return CorrectionSettings(
        columns=[*inputs.tolist(), len(effects)],
        weights=weights.tolist(),
        size=choice.size,
        memory=choice.memory,
        fast=choice.fast,
        pull=choice.pull,
    )
