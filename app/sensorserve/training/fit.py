"""Fits one network to scaled rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from sensorserve.model import SensorRegressor
from sensorserve.model.regressor import linear_layers
from sensorserve.training.graft import graft
from sensorserve.training.scaled import Array, Scaled

BATCH_ROWS = 256
_STEPS_AT_ONCE = 50  # Batches are drawn together, since drawing one costs as much as a step.
_MISSING_READING_SHARE = 0.05  # Of the rows, which lose one reading.
_WARM_UP = 0.1
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "fused": True,
    "amsgrad": False,
    "maximize": False,
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    hidden_features: int
    hidden_layers: int
    activation: str
    noise: float  # Added to the inputs, in standard deviations. It trades detail for robustness.
    weight_decay: float
    steps: int
    on_linear: bool = False  # It learns only what a linear model misses.

    def __str__(self) -> str:
        base = " on a linear model" if self.on_linear else ""
        return (
            f"{self.hidden_layers} x {self.hidden_features} {self.activation}{base}, input noise "
            f"{self.noise:g}, weight decay {self.weight_decay:g}, {self.steps:,} steps"
        )


def fit(
    rows: Scaled, recipe: Recipe, seed: int, device: str, on_steps: Callable[[int], None]
) -> SensorRegressor:
    """Trains a network on `device`, and returns it on the CPU.

    It has its own random generator, so several fits may run at once.
    """
    random = np.random.default_rng(seed)
    network = _new_network(rows, recipe, random).to(device)
    parameters: list[Tensor] = list(network.parameters())
    means, squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
    counts = [torch.zeros((), device=device) for _ in parameters]
    peak = min(1e-2, 0.64 / recipe.hidden_features)
    for first in range(0, recipe.steps, _STEPS_AT_ONCE):
        count = min(_STEPS_AT_ONCE, recipe.steps - first)
        batches = (
            each.to(device).split(BATCH_ROWS)
            for each in _sample_batches(rows, recipe, count, random)
        )
        for step, (x, y) in enumerate(zip(*batches, strict=True), first):
            prediction = network(x)
            # The gradient of the Huber loss, and none where the target is missing.
            slope = (prediction.detach() - y).clamp_(-1, 1).nan_to_num_()
            grads = list(torch.autograd.grad(prediction, parameters, slope))
            rate = peak * _learning_rate_factor((step + 0.5) / recipe.steps)
            with torch.no_grad():  # The AdamW class would cost as much again as the kernels.
                adamw(
                    parameters,
                    grads,
                    means,
                    squares,
                    [],
                    counts,
                    lr=rate,
                    weight_decay=recipe.weight_decay,
                    **_ADAM,
                )
        on_steps(count)
    network = network.cpu().requires_grad_(False)
    return graft(network, rows.linear, recipe.activation) if recipe.on_linear else network


def lose_one_reading(x: Array, share: float, random: np.random.Generator) -> Array:
    """Returns a copy of x with one random reading set to NaN in about `share` of the rows.

    With only one input it removes nothing, since no reading would be left.
    """
    x = x.copy()
    if x.shape[1] > 1:
        rows = np.flatnonzero(random.random(len(x)) < share)
        x[rows, random.integers(x.shape[1], size=len(rows))] = np.nan
    return x


def _sample_batches(
    rows: Scaled, recipe: Recipe, steps: int, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    chosen = random.integers(len(rows.x), size=steps * BATCH_ROWS)
    x = rows.filled(lose_one_reading(rows.x[chosen], _MISSING_READING_SHARE, random))
    if recipe.noise:
        x += recipe.noise * random.standard_normal(x.shape, np.float32)
    y = rows.y[chosen] - rows.linear(x) if recipe.on_linear else rows.y[chosen]
    return torch.from_numpy(x), torch.from_numpy(y)


def _learning_rate_factor(progress: float) -> float:
    return min(progress / _WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2


def _new_network(rows: Scaled, recipe: Recipe, random: np.random.Generator) -> SensorRegressor:
    inputs, outputs = rows.x.shape[1], rows.y.shape[1]
    width = recipe.hidden_features - 2 * outputs * recipe.on_linear  # The graft needs the rest.
    network = SensorRegressor(inputs, width, outputs, recipe.hidden_layers, recipe.activation)
    with torch.no_grad():
        for layer in linear_layers(network):
            bound = math.sqrt(3 / layer.in_features)  # Keeps the variance from layer to layer.
            for parameter in (layer.weight, layer.bias):
                parameter.copy_(torch.from_numpy(random.uniform(-bound, bound, parameter.shape)))
        for parameter in network.output.parameters():
            parameter.zero_()  # It starts from the mean, or from the linear model.
    return network
