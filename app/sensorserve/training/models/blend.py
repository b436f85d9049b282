"""Defines what training produces: a linear model, and networks that add to it."""

from dataclasses import dataclass

import numpy as np
import torch

from sensorserve.common.arrays import Float32Array, Indices
from sensorserve.training.models.mlp import Encoding, Layers, Recipe, run_layers
from sensorserve.training.models.ridge import Linear

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Ensemble:
    recipe: Recipe
    sensors: Indices  # Those that it reads, in rising order.
    encoding: Encoding
    members: list[Layers]

    def __call__(self, own: Float32Array) -> Float32Array:
        """Returns the members' mean, for [rows, boxes, its own sensors]."""
        answers = []
        for part in torch.from_numpy(own).flatten(1).split(_ROWS_AT_ONCE):
            encoded = self.encoding(part)
            each = [run_layers(layers, self.recipe.activation, encoded) for layers in self.members]
            answers.append(torch.stack(each).mean(0))
        return torch.cat(answers).numpy()

    @property
    def weights(self) -> int:
        return sum(weight.numel() for layers in self.members for weight, _ in layers)


@dataclass(frozen=True)
class Fitted:
    """Gives linear(x) + shares * ensemble(x)."""

    linear: Linear
    ensemble: Ensemble | None = None
    shares: Float32Array | float = 1  # For each output.

    @staticmethod
    def blend(linear: Linear, ensemble: Ensemble, shares: Float32Array) -> "Fitted":
        """Takes each output that share of the way from the linear model to the networks."""
        if not shares.any():
            return Fitted(linear)
        kept = np.float32(1) if ensemble.recipe.on_linear else 1 - shares
        return Fitted(Linear(linear.weight * kept, linear.bias * kept), ensemble, shares)

    def __call__(self, x: Float32Array) -> Float32Array:
        if self.ensemble is None:
            return self.linear(x)
        return np.asarray(
            self.linear(x) + self.shares * self.ensemble(x[:, :, self.ensemble.sensors])
        )


class WhatIf:
    """Answers for the same rows with one sensor changed. That is quick if no network reads it."""

    def __init__(self, model: Fitted, x: Float32Array) -> None:
        self.x, self._model, self._linear = x, model, model.linear(x)
        self._sensors = [] if model.ensemble is None else model.ensemble.sensors.tolist()
        self._own, self.answers = x[:, :, self._sensors], model(x)

    def __call__(self, sensor: int, change: Float32Array) -> Float32Array:
        """Adds `change`, [rows, boxes] or [boxes], to the sensor."""
        model = self._model
        moved = np.einsum("...b,bo->...o", change, model.linear.weight[:, sensor])
        if model.ensemble is None or sensor not in self._sensors:
            return np.asarray(self.answers + moved)
        own = self._own.copy()
        own[:, :, self._sensors.index(sensor)] += change
        return np.asarray(self._linear + moved + model.shares * model.ensemble(own))
