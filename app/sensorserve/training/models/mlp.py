"""Describes the network that `train` fits: its recipe, its input encoding and its layers.

Fits one network: in the extension's fused step on the CPU, or else in PyTorch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adamw import adamw

from sensorserve.common.arrays import Float32Array
from sensorserve.extension import Extension
from sensorserve.extension.bindings.fit_code import BATCH_ROWS, MASKS, run_fit
from sensorserve.ops.activations import ACTIVATIONS, activation_code

Layers = list[tuple[Tensor, Tensor]]  # Each weight is [inputs, outputs].
_KNOT_ROWS = 20_000

_SECONDS_AT_ONCE = 0.05  # Between looks at the clock.
_MISSING_READING_SHARE = 0.05  # Of the rows in a batch, which lack one sensor.
_WARM_UP = 0.1
_NOISE_VALUES = 1 << 17

RowNumbers = NDArray[np.int32]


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

    knots: (
        Float32Array  # [inputs, bins + 1]. An input with few different values ends in infinities.
    )
    centres: Float32Array  # [inputs, bins]: about the mean of each value.

    @staticmethod
    def of(x: Float32Array, bins: int) -> "Encoding":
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


def new_parameters(
    recipe: Recipe, inputs: int, outputs: int, random: np.random.Generator
) -> Float32Array:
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


@dataclass(frozen=True)
class Examples:
    """The first `whole` rows are as they were measured. Each of the others has lost a sensor."""

    x: Float32Array
    y: Float32Array
    whole: int
    encoding: Encoding


def is_fused(kernels: Extension) -> bool:
    return kernels.kind == "cpu" and kernels.path is not None


def step_seconds(recipe: Recipe, inputs: int, outputs: int, kernels: Extension) -> float:
    """Estimates a step's time on one core, without a clock, so that a seed fixes the model."""
    width, depth = recipe.hidden_features, recipe.hidden_layers
    weights = width * (inputs + outputs + width * (depth - 1))
    if not is_fused(kernels):
        return 6e-4 + 4e-8 * (weights + width * inputs * recipe.bins)
    encoding = inputs * (3e-6 + 9e-8 * width + 2.4e-9 * width * recipe.bins) if recipe.bins else 0
    return 1.5e-5 + 1.7e-8 * weights + 4e-7 * width * depth + encoding


class Fit:
    """One network in training. It has its own random generator, so several may train at once."""

    def __init__(
        self, examples: Examples, recipe: Recipe, seed: tuple[int, ...], kernels: Extension
    ) -> None:
        self._examples, self._recipe, self._kernels = examples, recipe, kernels
        self._random, self._done = np.random.default_rng(seed), 0
        self._sizes = examples.x.shape[1], examples.y.shape[1]
        self.parameters = new_parameters(recipe, *self._sizes, self._random)
        self._moments = np.zeros((2, len(self.parameters)), np.float32)
        self._noise = _normal_values() * np.float32(recipe.noise)
        kept = self._random.random(MASKS + recipe.hidden_features) >= recipe.dropout
        self._masks = (kept / kept.mean()).astype(np.float32)

    def run(self, on_steps: Callable[[int], None]) -> Layers:
        recipe = self._recipe
        at_once = 1 + int(_SECONDS_AT_ONCE / step_seconds(recipe, *self._sizes, self._kernels))
        while count := min(at_once, recipe.steps - self._done):
            self.advance(count)
            on_steps(count)
        parameters = torch.from_numpy(self.parameters)
        return as_layers(parameters, recipe, self._examples.encoding, self._sizes[1])

    def advance(self, steps: int) -> None:
        examples, recipe, shape = self._examples, self._recipe, (steps, BATCH_ROWS)
        rows = self._random.integers(examples.whole, size=shape, dtype=np.int32)
        if len(examples.x) > examples.whole:
            gappy = rows[:, : round(_MISSING_READING_SHARE * BATCH_ROWS)]
            gappy[:] = self._random.integers(examples.whole, len(examples.x), gappy.shape)
        offsets = self._random.integers(_NOISE_VALUES - self._sizes[0], size=shape, dtype=np.int32)
        progress = (self._done + np.arange(steps) + 0.5) / recipe.steps
        factors = np.minimum(progress / _WARM_UP, 1) * (1 + np.cos(np.pi * progress)) / 2
        rates = (min(1e-2, 0.64 / recipe.hidden_features) * factors).astype(np.float32)
        (self._fused if is_fused(self._kernels) else self._plain)(rows, offsets, rates)
        self._done += steps

    def _fused(self, rows: RowNumbers, offsets: RowNumbers, rates: Float32Array) -> None:
        examples, recipe, (inputs, outputs) = self._examples, self._recipe, self._sizes
        sizes = inputs, recipe.hidden_features, recipe.hidden_layers, outputs, recipe.bins
        data = examples.x, examples.y, examples.encoding.knots, examples.encoding.centres
        run_fit(
            str(self._kernels.path),
            (
                *sizes,
                activation_code(recipe.activation),
                recipe.dropout > 0,
                self._done,
                len(rates),
            ),
            (*data, self._noise, self._masks, rows, offsets, rates, self.parameters, self._moments),
            recipe.weight_decay,
        )

    def _plain(self, rows: RowNumbers, offsets: RowNumbers, rates: Float32Array) -> None:
        examples, recipe, device = self._examples, self._recipe, self._kernels.kind
        x = examples.x[rows] + self._noise[offsets[:, :, None] + np.arange(self._sizes[0])]
        starts = np.arange(1, recipe.hidden_layers + 1)[:, None] * offsets[:, None] % MASKS
        xs, ys, places, masks, parameters, moments = (
            torch.from_numpy(each).to(device)
            for each in (x, examples.y[rows], starts, self._masks, self.parameters, self._moments)
        )
        masks = masks.unfold(0, recipe.hidden_features, 1)
        count = torch.tensor(float(self._done), device=device)
        for inputs, truth, place, rate in zip(xs, ys, places, rates.tolist(), strict=True):
            leaf = parameters.detach().requires_grad_()
            layers = as_layers(leaf, recipe, examples.encoding, self._sizes[1])
            prediction = run_layers(
                layers,
                recipe.activation,
                examples.encoding(inputs),
                masks[place] if recipe.dropout else None,
            )
            # The gradient of the Huber loss, and none where the target is missing.
            slope = (prediction.detach() - truth).clamp_(-1, 1).nan_to_num_()
            grads = list(torch.autograd.grad(prediction, leaf, slope))
            adamw(
                *([parameters], grads, [moments[0]], [moments[1]], [], [count]),
                lr=rate,
                weight_decay=recipe.weight_decay,
                beta1=0.9,
                beta2=0.99,
                eps=1e-8,
                fused=True,
                amsgrad=False,
                maximize=False,
            )
        self.parameters, self._moments = parameters.cpu().numpy(), moments.cpu().numpy()


@cache
def _normal_values() -> Float32Array:
    """Drawing fresh noise for each row would take as long as the step."""
    return np.random.default_rng(0).standard_normal(_NOISE_VALUES, np.float32)
