"""Decides whether a model is of any use, by comparing it with always predicting the mean."""

from collections.abc import Collection

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.model.card import ModelCard

# Ratios of the model's MAE to the mean's.
_BETTER = 0.98
_FAR_WORSE = 2
_BETTER_WITHOUT_OFFSETS = 0.95
_BLOCKS, _MIN_BLOCK_ROWS = 6, 20


def failures_against_mean(card: ModelCard, drifting: Collection[str] = ()) -> list[str]:
    """Returns a sentence on each output that is no better than the mean, if the model fails.

    It fails if no output is better, or if one is far worse. So one hard target among several is no
    failure. The `drifting` outputs count as better, unless they are far worse.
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
    useful = {name for name, (mae, of_mean) in errors.items() if mae < _BETTER * of_mean}
    if len(errors) == len(card.outputs) and not useful and not drifting:
        failed = list(errors)
    return [
        f"For {name} it is no better than always predicting the mean: its MAE is "
        f"{errors[name][0]:.4g}, against {errors[name][1]:.4g}."
        for name in failed
    ]


def follows_target(residuals: Float64Array, truth: Float64Array) -> bool:
    """Returns whether the predictions beat a constant, once each has its slow offset removed.

    The rows are in time order. A plant that drifts gives every model such an offset, which lab
    values correct.
    """
    known = np.isfinite(residuals)
    blocks = int(np.clip(known.sum() // _MIN_BLOCK_ROWS, 1, _BLOCKS))

    def scatter(values: Float64Array) -> float:
        parts = np.array_split(values[known], blocks)
        return sum(float(np.abs(part - np.median(part)).sum()) for part in parts)

    return scatter(residuals) < _BETTER_WITHOUT_OFFSETS * scatter(truth)
