"""Measures how each sensor affects a fitted model's predictions."""

from collections.abc import Iterator, Sequence

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.evaluation.metrics import sample_known_rows
from sensorserve.training.data.folds import Fold
from sensorserve.training.data.lag_features import Features
from sensorserve.training.models.blend import BlendedModel

_WORK_PER_SECOND = 4e8  # Multiplications for each measurement, per second of the time budget.


def residuals_without_each_sensor(
    features: Features, folds: Sequence[Fold], models: Sequence[BlendedModel], seconds: float
) -> Iterator[Float32Array]:
    """Yields the validation residuals with each sensor missing in turn, from its whole window."""
    max_rows = max(200, _affordable_rows(models[0], len(folds), seconds))
    rows = [
        f.validation[sample_known_rows(np.isfinite(features.y[f.validation]), max_rows)]
        for f in folds
    ]
    cases = [_WhatIf(model, features.x[r]) for model, r in zip(models, rows, strict=True)]
    truth = features.y[np.concatenate(rows)]
    for sensor in range(features.x.shape[2]):
        predictions = [c(sensor, features.impute(c.x, sensor) - c.x[:, :, sensor]) for c in cases]
        yield np.concatenate(predictions) - truth


def step_responses(
    features: Features, model: BlendedModel, seconds: float
) -> tuple[Float64Array, Float64Array]:
    """Raises each sensor by one standard deviation, in more and more of its latest lag groups.

    Returns the mean change, [sensors, groups, outputs], and the final change's mean absolute value.
    """
    rows, groups, sensors = features.x.shape
    count = min(rows, np.clip(_affordable_rows(model, 2 * groups, seconds), 30, 2000))
    case = _WhatIf(model, features.x[np.linspace(0, rows - 1, count).astype(int)])
    half_steps, responses, sensitivity = np.tri(groups, dtype=np.float32) / 2, [], []
    for sensor in range(sensors):
        changes = np.array([case(sensor, step) - case(sensor, -step) for step in half_steps], float)
        responses.append(changes.mean(axis=1))
        sensitivity.append(np.abs(changes[-1]).mean(axis=0))
    return np.array(responses), np.array(sensitivity)


def _affordable_rows(model: BlendedModel, passes: int, seconds: float) -> int:
    work = 20 * model.linear.weight.size
    work += sum(len(mlps.sensors) * (mlps.weight_count + 5000) for mlps, _ in model.ensembles)
    return int(_WORK_PER_SECOND * seconds / (passes * work))


class _WhatIf:
    """Predicts the same rows with one sensor changed. Only the MLPs that read it run again."""

    def __init__(self, model: BlendedModel, x: Float32Array) -> None:
        self.x, self._model, self._unchanged = x, model, model(x)
        self._of_mlps = [mlps(x[:, :, mlps.sensors]) for mlps, _ in model.ensembles]

    def __call__(self, sensor: int, change: Float32Array) -> Float32Array:
        """Returns the predictions once `change`, [rows, groups] or [groups], is added to it."""
        weight = self._model.linear.weight[:, sensor]
        predictions = self._unchanged + np.einsum("...g,go->...o", change, weight)
        for (mlps, shares), before in zip(self._model.ensembles, self._of_mlps, strict=True):
            if sensor in mlps.sensors:
                x = self.x[:, :, mlps.sensors]
                x[:, :, np.searchsorted(mlps.sensors, sensor)] += change
                predictions += shares * (mlps(x) - before)
        return np.asarray(predictions)
