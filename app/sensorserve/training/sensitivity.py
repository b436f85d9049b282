"""Measures what each sensor does to a fitted model's answers."""

from collections.abc import Iterator, Sequence

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.evaluation.metrics import spaced
from sensorserve.training.data.folds import Fold
from sensorserve.training.data.lag_features import Scaled
from sensorserve.training.models.blend import Fitted, WhatIf

_WORK_A_SECOND = 4e8  # Of the budget, in multiplications, for each of the two measurements.


def _affordable_rows(model: Fitted, passes: int, seconds: float) -> int:
    ensemble = model.ensemble
    work = 20 * model.linear.weight.size
    work += len(ensemble.sensors) * (ensemble.weights + 5000) if ensemble else 0
    return int(_WORK_A_SECOND * seconds / (passes * work))


def misses_without(
    scaled: Scaled, folds: Sequence[Fold], models: Sequence[Fitted], seconds: float
) -> Iterator[Float32Array]:
    """Gives the validation rows' errors with each sensor missing in turn, from its whole window."""
    most = max(200, _affordable_rows(models[0], len(folds), seconds))
    chosen = [f.validation[spaced(np.isfinite(scaled.y[f.validation]), most)] for f in folds]
    cases = [WhatIf(model, scaled.x[rows]) for model, rows in zip(models, chosen, strict=True)]
    truth = scaled.y[np.concatenate(chosen)]
    for sensor in range(scaled.x.shape[2]):
        answers = [
            case(sensor, scaled.estimate(case.x, sensor) - case.x[:, :, sensor]) for case in cases
        ]
        yield np.concatenate(answers) - truth


def step_responses(
    scaled: Scaled, model: Fitted, seconds: float
) -> tuple[Float64Array, Float64Array]:
    """Raises each sensor by one deviation, in ever more of its boxes, from the latest back.

    Returns the mean change, [sensors, boxes, outputs], and the mean size of the whole change.
    """
    rows, boxes, sensors = scaled.x.shape
    most = np.clip(_affordable_rows(model, 2 * boxes, seconds), 30, 2000)
    case = WhatIf(model, scaled.x[np.linspace(0, rows - 1, min(rows, most)).astype(int)])
    responses, sizes = [], []
    for sensor in range(sensors):
        steps = np.tri(boxes, dtype=np.float32) / 2
        changes = np.array([case(sensor, step) - case(sensor, -step) for step in steps], float)
        responses.append(changes.mean(axis=1))
        sizes.append(np.abs(changes[-1]).mean(axis=0))
    return np.array(responses), np.array(sizes)
