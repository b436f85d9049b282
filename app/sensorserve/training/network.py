"""Describes the network that `train` fits: its recipe, its input encoding and its layers."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.ops.activations import ACTIVATIONS, activation_code

Array = NDArray[np.float32]
Layers = list[tuple[Tensor, Tensor]]  # Each weight is [inputs, outputs].
_KNOT_ROWS = 20_000


@dataclass(frozen=True, kw_only=True)
class Recipe:
    hidden_features: int = 64
    hidden_layers: int = 2
    activation: str = "silu"
    noise: float = (
        0  # Added to the inputs, in standard deviations. It trades detail for robustness.
    )
    weight_decay: float = 0.01
    dropout: float = 0
    steps: int = 0
    on_linear: bool = False  # It learns only what the linear model misses.
    bins: int = 0  # Of each input's piecewise-linear encoding.
    sensors: int  # How many of the most telling ones it reads.
    members: int = 1

    def widths(self, inputs: int, outputs: int) -> list[int]:
        return [inputs, *[self.hidden_features] * self.hidden_layers, outputs]

    def __str__(self) -> str:
        shape = f"{self.hidden_layers} x {self.hidden_features} {self.activation}"
        return (
            f"{self.members} networks of " * (self.members > 1)
            + shape
            + " on a linear model" * self.on_linear
            + f", {self.sensors:,} sensor{'s' * (self.sensors > 1)}"
            + f" in {self.bins} bins" * bool(self.bins)
            + f", input noise {self.noise:g}, weight decay {self.weight_decay:g}"
            + f", dropout {self.dropout:g}" * bool(self.dropout)
            + f", {self.steps:,} steps"
        )


@dataclass(frozen=True)
class Encoding:
    """Gives each input `bins` values, which rise in turn from 0 to 1 between its quantiles."""

    knots: Array  # [inputs, bins + 1]. An input with few different values ends in infinities.
    centres: Array  # [inputs, bins]: about the mean of each value.

    @staticmethod
    def of(x: Array, bins: int) -> "Encoding":
        knots = np.full((x.shape[1], bins + 1), np.inf, np.float32)
        centres = np.zeros((x.shape[1], bins), np.float32)
        for i, column in enumerate(np.sort(x[:: 1 + len(x) // _KNOT_ROWS].T) if bins else ()):
            found = column[np.linspace(0, len(column) - 1, bins + 1).astype(int)]
            # A narrower bin would turn a reading's last bit into a visible change.
            found = found[np.diff(found, prepend=-np.inf) > 1e-3 * np.maximum(1, abs(found) / 8)]
            knots[i, : len(found)] = found
            below = np.searchsorted(column, (found[1:] + found[:-1]) / 2)
            centres[i, : len(below)] = 1 - below / len(column)
        return Encoding(knots, centres)

    def ramps(self) -> tuple[Tensor, Tensor]:
        """Returns where each bin starts, and one over its width. An unused bin has zeros."""
        low, high = torch.from_numpy(self.knots[:, :-1]), torch.from_numpy(self.knots[:, 1:])
        used = high.isfinite()
        return low.where(used, 0), (1 / (high - low)).where(used, 0)

    def __call__(self, x: Tensor) -> Tensor:
        """Returns x with its encoding beside it."""
        low, slope = (each.to(x) for each in self.ramps())
        return torch.cat([x, ((x[:, :, None] - low) * slope).clamp_(0, 1).flatten(1)], 1)


def new_parameters(recipe: Recipe, inputs: int, outputs: int, random: np.random.Generator) -> Array:
    """Returns them end to end, as csrc/math/fit.h lays them out."""
    parts = [
        # This bound keeps the variance from layer to layer.
        random.uniform(-1, 1, (before + 1) * after) * math.sqrt(3 / before)
        for before, after in pairwise(recipe.widths(inputs, outputs))
    ]
    parts[-1][:] = 0  # It starts from the mean, or from the linear model.
    parts.append(np.zeros(2 * inputs * recipe.bins * recipe.hidden_features))
    return np.concatenate(parts).astype(np.float32)


def as_layers(parameters: Tensor, recipe: Recipe, encoding: Encoding, outputs: int) -> Layers:
    """Returns plain layers. The first takes the inputs with their encoding."""
    inputs, layers = len(encoding.knots), []
    for before, after in pairwise(recipe.widths(inputs, outputs)):
        own, parameters = parameters.tensor_split([(before + 1) * after])
        layers.append((own[:-after].view(before, after), own[-after:]))
    if recipe.bins:
        slopes, spots = parameters.view(2, inputs, recipe.bins, -1)
        rises = slopes + spots.diff(dim=1, prepend=torch.zeros_like(spots[:, :1]))
        middle = (torch.from_numpy(encoding.centres).to(slopes)[:, :, None] * slopes).sum((0, 1))
        layers[0] = torch.cat([layers[0][0], rises.flatten(0, 1)]), layers[0][1] - middle
    return layers


def run_layers(layers: Layers, activation: str, x: Tensor, masks: Tensor | None = None) -> Tensor:
    """`masks` has the dropout's factors for each hidden layer."""
    function = ACTIVATIONS[activation_code(activation)].function
    for i, (weight, bias) in enumerate(layers):
        if i:
            x = function(x) if masks is None else function(x) * masks[i - 1]
        x = torch.addmm(bias, x, weight)
    return x
