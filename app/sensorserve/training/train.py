"""Searches, measures the winner on the validation rows, then refits it to all rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from sensorserve.errors import SensorserveError
from sensorserve.model import SensorRegressor
from sensorserve.model.card import Accuracy, Errors, Margins, ModelCard, scaling
from sensorserve.model.file import Model
from sensorserve.model.predictor import Predictor
from sensorserve.training.dataset import Dataset, Rows, split
from sensorserve.training.fit import Recipe
from sensorserve.training.measure import Values, conformal_margin, errors
from sensorserve.training.scaled import Scaled, scale
from sensorserve.training.search import Plan, Search

_SENSITIVITY_ROWS = 2000


@dataclass(frozen=True)
class Outcome:
    """A trained model and its validation results, which were measured before the refit."""

    model: Model
    accuracy: Accuracy
    margins: Margins
    data: Dataset
    validation: Rows
    residuals: NDArray[np.float64]  # [validation rows, outputs]: prediction minus truth.
    sensitivity: NDArray[np.float64]  # [inputs, outputs]: mean size of the change, per scale.
    recipe: Recipe
    trials: list[tuple[Recipe, float]]
    cut_short: bool


def train(data: Dataset, plan: Plan, description: str, missing: Sequence[float]) -> Outcome:
    fitted, validation = split(data, shuffle=plan.shuffle, seed=plan.seed)
    fitting = scale(data, fitted)
    search = Search(fitting, scale(data, validation), plan)
    best = search.run()
    card = ModelCard(
        activation=best.recipe.activation,
        inputs=data.inputs,
        outputs=data.outputs,
        description=description,
        missing_values=list(missing),
        precision=_precision_as_lists(fitting),
    )
    predictor = _predictor(card, best.network)
    readings, truth = data.readings[validation], data.truth[validation]
    residuals = predictor(readings).predictions - truth
    if np.isnan(residuals).all(axis=0).any():
        raise SensorserveError("The network has no usable answer for any validation row.")
    baselines = _baselines(card, fitting, readings, truth)
    # With its one input missing a model gives no answer, so the mean stands for what is lost.
    without = [
        np.where(np.isnan(lost), baselines["mean"], lost)
        for lost in (
            _predict_without(predictor, readings, i) - truth for i in range(len(data.inputs))
        )
    ]

    def by_output(residuals: Values) -> dict[str, Errors]:
        return dict(zip(predictor.outputs, map(errors, residuals.T), strict=True))

    which = "chosen at random" if plan.shuffle else "the latest"
    accuracy = Accuracy(
        f"Fitted to {len(fitted):,} rows and measured on {len(validation):,} others, {which}, "
        "which also chose its settings. The served network was then refitted to all rows.",
        len(validation),
        by_output(residuals),
        baselines={name: by_output(each) for name, each in baselines.items()},
        without=dict(zip(predictor.inputs, map(by_output, without), strict=True)),
    )
    complete, *gappy = ([*map(conformal_margin, each.T)] for each in (residuals, *without))
    margins = Margins(complete, gappy)
    everything = scale(data, np.arange(len(data.truth)))
    card = replace(
        card, accuracy=accuracy, margins=margins, precision=_precision_as_lists(everything)
    )
    return Outcome(
        Model(search.refit(everything, best.recipe), card),
        accuracy,
        margins,
        data,
        validation,
        residuals,
        _sensitivity(predictor, readings[:: 1 + len(readings) // _SENSITIVITY_ROWS]),
        best.recipe,
        [(trial.recipe, trial.score) for trial in search.trials],
        search.cut_short,
    )


def _precision_as_lists(rows: Scaled) -> list[list[float]] | None:
    return None if rows.precision is None else list(rows.precision.tolist())


def _predictor(card: ModelCard, network: SensorRegressor) -> Predictor:
    return Predictor(card, lambda x: network(torch.from_numpy(x)).numpy())


def _predict_without(predictor: Predictor, readings: NDArray[np.float64], column: int) -> Values:
    readings = readings.copy()
    readings[:, column] = np.nan
    return predictor(readings).predictions


def _baselines(
    card: ModelCard, fitting: Scaled, readings: NDArray[np.float64], truth: Values
) -> dict[str, Values]:
    """Returns the residuals of the training mean and of a linear model."""
    mean, spread = scaling(card.outputs)
    return {
        "mean": np.nanmean(fitting.y, axis=0, dtype=float) * spread + mean - truth,
        "linear": Predictor(card, fitting.linear)(readings).predictions - truth,
    }


def _sensitivity(predictor: Predictor, readings: NDArray[np.float64]) -> NDArray[np.float64]:
    changes = []
    for i, step in enumerate(np.diag(scaling(predictor.card.inputs)[1] / 2)):
        known = readings[np.isfinite(readings[:, i])]
        change = predictor(known + step).predictions - predictor(known - step).predictions
        changes.append(np.nansum(np.abs(change), axis=0, dtype=float) / max(1, len(known)))
    return np.array(changes)
