"""Decides whether a model is of any use, by comparing it with always predicting the mean."""

import math

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.model.card import ModelCard

_MIN_GAIN, _MIN_GAIN_WITHOUT_OFFSETS = 0.02, 0.05  # As shares of the mean's MAE.
_CHANCE_GAIN = 0.6  # Over the root of the number of rows: what a model of noise may gain.
_FAR_WORSE = 2  # Times the mean's MAE.
_BLOCKS, _MIN_BLOCK_ROWS = 6, 20


def failures_against_mean(card: ModelCard, *, follows_target: bool = False) -> list[str]:
    """Returns a sentence on each output that is no better than the mean, if the model fails.

    It fails if no output is better, or if one is far worse. So one hard target among several is no
    failure. A model that `follows_target` fails only by being far worse.
    """
    if (accuracy := card.accuracy) is None:
        return []
    means = accuracy.baselines.get("mean", {})
    errors = {
        column.name: (accuracy.outputs[column.name].mae, of_mean.mae)
        for column in card.outputs
        if not column.is_discrete and (of_mean := means.get(column.name)) and of_mean.mae
    }
    failed = [name for name, (mae, of_mean) in errors.items() if mae > _FAR_WORSE * of_mean]
    useful = any(_gains(*pair, accuracy.rows, _MIN_GAIN) for pair in errors.values())
    if len(errors) == len(card.outputs) and not (useful or follows_target):
        failed = list(errors)
    return [
        f"For {name} it is no better than always predicting the mean: its MAE is "
        f"{errors[name][0]:.4g}, against {errors[name][1]:.4g}."
        for name in failed
    ]


def beats_mean_without_offsets(residuals: Float64Array, truth: Float64Array) -> bool:
    """Returns whether the predictions beat a constant, once each has its slow offset removed.

    The rows are in time order. A plant that drifts gives every model such an offset, which lab
    values correct.
    """
    known = np.isfinite(residuals)
    blocks = int(np.clip(known.sum() // _MIN_BLOCK_ROWS, 1, _BLOCKS))

    def scatter(values: Float64Array) -> float:
        parts = np.array_split(values[known], blocks)
        return sum(float(np.abs(part - np.median(part)).sum()) for part in parts)

    return _gains(scatter(residuals), scatter(truth), known.sum(), _MIN_GAIN_WITHOUT_OFFSETS)


def _gains(error: float, baseline: float, rows: int, min_gain: float) -> bool:
    return error < baseline * (1 - max(min_gain, _CHANCE_GAIN / math.sqrt(rows)))
