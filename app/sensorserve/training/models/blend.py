"""Defines the model that training produces: a linear model plus weighted ensembles of MLPs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    # Each input's lowest and highest value in training. An MLP's curve beyond them is arbitrary,
    # so its inputs are clipped, and only the linear model extrapolates.
    bounds: Float32Array | None = None
    skip: Float32Array | None = None  # [inputs, outputs]: a linear term in the clipped inputs.

    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the members' mean prediction for [rows, lag groups, the ensemble's sensors]."""
        means, x = [], x if self.bounds is None else x.clip(*self.bounds)
        for chunk in torch.from_numpy(x).flatten(1).split(_CHUNK_ROWS):
            encoded = self.encoding(chunk)
            outputs = [run_layers(mlp, self.params.activation, encoded) for mlp in self.members]
            means.append(torch.stack(outputs).mean(0))
        mean = torch.cat(means).numpy()
        return mean if self.skip is None else mean + x.reshape(len(x), -1) @ self.skip

    @property
    def weight_count(self) -> int:
        """Returns the number of weights in all members, without the biases."""
        return sum(weight.numel() for layers in self.members for weight, _ in layers)


@dataclass(frozen=True)
class BlendedModel:
    """Predicts linear(x), plus each ensemble's prediction times its share of each output."""

    linear: LinearModel
    ensembles: Sequence[tuple[Ensemble, Float32Array]] = ()

    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the predictions for [rows, lag groups, sensors]."""
        terms = (shares * mlps(x[:, :, mlps.sensors]) for mlps, shares in self.ensembles)
        return np.asarray(sum(terms, self.linear(x)))

    @staticmethod
    def of(ensemble: Ensemble, base: LinearModel) -> "BlendedModel":
        """Returns the ensemble as a model, which has the slopes of `base` beyond its bounds."""
        whole = np.ones_like(base.bias)
        if ensemble.params.on_residuals:
            return BlendedModel(base, [(ensemble, whole)])
        weight = np.zeros_like(base.weight)
        if ensemble.bounds is not None:  # Within the bounds, these two terms cancel.
            weight[:, ensemble.sensors] = slopes = base.weight[:, ensemble.sensors]
            ensemble = replace(ensemble, skip=-slopes.reshape(-1, len(whole)))
        return BlendedModel(LinearModel(weight, 0 * whole), [(ensemble, whole)])

    def shifted(self, offsets: Float32Array) -> "BlendedModel":
        """Returns the model with an offset added to each output."""
        linear = LinearModel(self.linear.weight, self.linear.bias + offsets)
        return BlendedModel(linear, self.ensembles)

    @property
    def weight_count(self) -> int:
        """Returns the number of weights, without the biases."""
        return self.linear.weight.size + sum(mlps.weight_count for mlps, _ in self.ensembles)


def blend(models: Sequence[BlendedModel], shares: Float32Array) -> BlendedModel:
    """Returns the weighted sum of the models. `shares` is [models, outputs]."""
    used = [(model, share) for model, share in zip(models, shares, strict=True) if share.any()]
    weight = np.sum([model.linear.weight * share for model, share in used], axis=0)
    bias = np.sum([model.linear.bias * share for model, share in used], axis=0)
    ensembles = [(mlps, own * share) for model, share in used for mlps, own in model.ensembles]
    return BlendedModel(LinearModel(weight, bias), ensembles)
