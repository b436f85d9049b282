"""Defines the model that training produces: a blend of a linear model and an ensemble of MLPs."""

from dataclasses import dataclass

import numpy as np
import torch

from sensorserve.common.arrays import Float32Array, Indices
from sensorserve.training.models.mlp import Encoding, Hyperparameters, Layers, run_layers
from sensorserve.training.models.ridge import LinearModel

_CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Ensemble:
    """Holds one or more MLPs with the same hyperparameters, whose predictions are averaged."""

    params: Hyperparameters
    sensors: Indices  # Those that the MLPs read, in rising order.
    encoding: Encoding
    members: list[Layers]

    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the members' mean prediction for [rows, lag groups, the ensemble's sensors]."""
        means = []
        for chunk in torch.from_numpy(x).flatten(1).split(_CHUNK_ROWS):
            encoded = self.encoding(chunk)
            outputs = [run_layers(mlp, self.params.activation, encoded) for mlp in self.members]
            means.append(torch.stack(outputs).mean(0))
        return torch.cat(means).numpy()

    @property
    def weight_count(self) -> int:
        """Returns the number of weights in all members, without the biases."""
        return sum(weight.numel() for layers in self.members for weight, _ in layers)


@dataclass(frozen=True)
class BlendedModel:
    """Predicts linear(x) + mlp_shares * ensemble(x)."""

    linear: LinearModel
    ensemble: Ensemble | None = None
    mlp_shares: Float32Array | float = 1  # For each output.

    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the predictions for [rows, lag groups, sensors]."""
        if (ensemble := self.ensemble) is None:
            return self.linear(x)
        return np.asarray(self.linear(x) + self.mlp_shares * ensemble(x[:, :, ensemble.sensors]))


def blend(linear: LinearModel, ensemble: Ensemble, mlp_shares: Float32Array) -> BlendedModel:
    """Moves each output by its share of the way from the linear model's prediction to the MLPs'."""
    if not mlp_shares.any():
        return BlendedModel(linear)
    kept = np.float32(1) if ensemble.params.on_residuals else 1 - mlp_shares
    return BlendedModel(LinearModel(linear.weight * kept, linear.bias * kept), ensemble, mlp_shares)
