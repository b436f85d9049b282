"""Defines and fits one MLP: with the extension's fused step on the CPU, or else in PyTorch."""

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
from sensorserve.extension.bindings.fit_code import BATCH_ROWS, DROPOUT_MASKS, run_fit
from sensorserve.ops.activations import ACTIVATIONS, activation_code

Layers = list[tuple[Tensor, Tensor]]  # Each layer's weight, [inputs, outputs], and bias.
_Int32Array = NDArray[np.int32]

_QUANTILE_ROWS = 20_000  # The sample that an encoding's knots come from.
_CHUNK_SECONDS = 0.05  # Of steps, between two reports of progress.
_IMPUTED_ROWS = round(0.05 * BATCH_ROWS)  # The rows of each batch that have lost a sensor.
_WARM_UP_SHARE = 0.1
_NOISE_VALUES = 1 << 17


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """Describes one candidate of the search: the MLPs' shape, and how they are fitted."""

    hidden_features: int = 64
    hidden_layers: int = 2
    activation: str = "silu"
    noise: float = 0  # Added to the inputs, in standard deviations.
    weight_decay: float = 0.01
    dropout: float = 0
    steps: int = 0
    on_residuals: bool = False  # Whether it is fitted to the linear model's residuals.
    bins: int = 0  # Of each input's piecewise-linear encoding.
    sensors: int  # How many of the top-ranked sensors it reads.
    members: int = 1  # Of the ensemble.

    def layer_shapes(self, inputs: int, outputs: int) -> list[tuple[int, int]]:
        """Returns each layer's numbers of inputs and outputs, leaving out the encoding."""
        return list(pairwise([inputs, *[self.hidden_features] * self.hidden_layers, outputs]))

    def __str__(self) -> str:
        return (
            f"{self.members} networks of " * (self.members > 1)
            + f"{self.hidden_layers} x {self.hidden_features} {self.activation}"
            + " on a linear model" * self.on_residuals
            + f", {self.sensors:,} sensor{'s' * (self.sensors > 1)}"
            + f" in {self.bins} bins" * bool(self.bins)
            + f", input noise {self.noise:g}, weight decay {self.weight_decay:g}"
            + f", dropout {self.dropout:g}" * bool(self.dropout)
            + f", {self.steps:,} steps"
        )


class Encoding:
    """Encodes each input as `bins` ramps, which rise in turn from 0 to 1 between its quantiles."""

    def __init__(self, x: Float32Array, bins: int) -> None:
        # An input with few distinct values has fewer knots, and infinities after them.
        self.knots = np.full((x.shape[1], bins + 1), np.inf, np.float32)
        self.centres = np.zeros((x.shape[1], bins), np.float32)  # About the mean of each ramp.
        for i, column in enumerate(np.sort(x[:: 1 + len(x) // _QUANTILE_ROWS].T) if bins else ()):
            knots = column[np.linspace(0, len(column) - 1, bins + 1).astype(int)]
            # A narrower bin would turn a reading's last bit into a visible change.
            knots = knots[np.diff(knots, prepend=-np.inf) > 1e-3 * np.maximum(1, abs(knots) / 8)]
            self.knots[i, : len(knots)] = knots
            below = np.searchsorted(column, (knots[1:] + knots[:-1]) / 2)
            self.centres[i, : len(below)] = 1 - below / len(column)

    def ramps(self) -> tuple[Tensor, Tensor]:
        """Returns where each ramp starts, and its slope. An unused bin has zeros."""
        low, high = torch.from_numpy(self.knots[:, :-1]), torch.from_numpy(self.knots[:, 1:])
        used = high.isfinite()
        return low.where(used, 0), (1 / (high - low)).where(used, 0)

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the columns of x, followed by their ramps."""
        low, slope = (each.to(x) for each in self.ramps())
        return torch.cat([x, ((x[:, :, None] - low) * slope).clamp_(0, 1).flatten(1)], 1)


def initial_parameters(
    params: Hyperparameters, inputs: int, outputs: int, random: np.random.Generator
) -> Float32Array:
    """Returns a new MLP's parameters in one flat array, as csrc/math/fit.h lays them out."""
    parts = [  # This bound keeps the variance the same from layer to layer.
        random.uniform(-1, 1, (fan_in + 1) * fan_out) * math.sqrt(3 / fan_in)
        for fan_in, fan_out in params.layer_shapes(inputs, outputs)
    ]
    parts[-1][:] = 0  # So it starts by predicting the mean, or what the linear model does.
    parts.append(np.zeros(2 * inputs * params.bins * params.hidden_features))
    return np.concatenate(parts).astype(np.float32)


def unpack_layers(
    flat: Tensor, params: Hyperparameters, encoding: Encoding, outputs: int
) -> Layers:
    """Turns flat parameters into layers, of which the first takes the encoded inputs."""
    inputs, layers = len(encoding.knots), []
    for fan_in, fan_out in params.layer_shapes(inputs, outputs):
        layer, flat = flat.tensor_split([(fan_in + 1) * fan_out])
        layers.append((layer[:-fan_out].view(fan_in, fan_out), layer[-fan_out:]))
    if params.bins:  # A bin has a weight that lasts past its upper knot, and one for that knot.
        lasting, local = flat.view(2, inputs, params.bins, -1)
        rises = lasting + local.diff(dim=1, prepend=torch.zeros_like(local[:, :1]))
        mean = (torch.from_numpy(encoding.centres).to(lasting)[:, :, None] * lasting).sum((0, 1))
        layers[0] = torch.cat([layers[0][0], rises.flatten(0, 1)]), layers[0][1] - mean
    return layers


def run_layers(layers: Layers, activation: str, x: Tensor, masks: Tensor | None = None) -> Tensor:
    """Runs the MLP on x. `masks` holds the dropout factors for each hidden layer."""
    function = ACTIVATIONS[activation_code(activation)].function
    for i, (weight, bias) in enumerate(layers):
        if i:
            x = function(x) if masks is None else function(x) * masks[i - 1]
        x = torch.addmm(bias, x, weight)
    return x


@dataclass(frozen=True)
class TrainingSet:
    """Holds an MLP's rows. Those after `measured_rows` are copies with one sensor imputed."""

    x: Float32Array
    y: Float32Array
    measured_rows: int
    encoding: Encoding


def step_seconds(params: Hyperparameters, inputs: int, outputs: int, kernels: Extension) -> float:
    """Estimates a step's time on one core. It reads no clock, so that a seed fixes the model."""
    width, depth, bins = params.hidden_features, params.hidden_layers, params.bins
    weights = width * (inputs + outputs + width * (depth - 1))
    if not _has_fused_step(kernels):
        return 6e-4 + 4e-8 * (weights + width * inputs * bins)
    encoding = inputs * (3e-6 + 9e-8 * width + 2.4e-9 * width * bins) if bins else 0
    return 1.5e-5 + 1.7e-8 * weights + 4e-7 * width * depth + encoding


class MlpTrainer:
    """Trains one MLP by AdamW. Each has its own random generator, so several may run at once."""

    def __init__(
        self, data: TrainingSet, params: Hyperparameters, seed: tuple[int, ...], kernels: Extension
    ) -> None:
        self._data, self._params, self._kernels = data, params, kernels
        self._random, self._steps_done = np.random.default_rng(seed), 0
        self._inputs, self._outputs = data.x.shape[1], data.y.shape[1]
        self.parameters = initial_parameters(params, self._inputs, self._outputs, self._random)
        self._moments = np.zeros((2, len(self.parameters)), np.float32)
        self._noise = _noise_pool() * np.float32(params.noise)
        kept = self._random.random(DROPOUT_MASKS + params.hidden_features) >= params.dropout
        self._masks = (kept / kept.mean()).astype(np.float32)

    def run(self, on_steps: Callable[[int], None]) -> Layers:
        """Takes all the steps and returns the layers. `on_steps` gets the count of each chunk."""
        params, encoding = self._params, self._data.encoding
        seconds = step_seconds(params, self._inputs, self._outputs, self._kernels)
        while count := min(1 + int(_CHUNK_SECONDS / seconds), params.steps - self._steps_done):
            self.advance(count)
            on_steps(count)
        return unpack_layers(torch.from_numpy(self.parameters), params, encoding, self._outputs)

    def advance(self, steps: int) -> None:
        """Takes that many steps on random batches, along a cosine schedule with a warm-up."""
        data, params, random, shape = self._data, self._params, self._random, (steps, BATCH_ROWS)
        rows = random.integers(data.measured_rows, size=shape, dtype=np.int32)
        if len(data.x) > data.measured_rows:
            imputed = random.integers(data.measured_rows, len(data.x), (steps, _IMPUTED_ROWS))
            rows[:, :_IMPUTED_ROWS] = imputed
        # A row's offset picks both its noise and its dropout masks from their pools.
        offsets = random.integers(_NOISE_VALUES - self._inputs, size=shape, dtype=np.int32)
        progress = (self._steps_done + np.arange(steps) + 0.5) / params.steps
        schedule = np.minimum(progress / _WARM_UP_SHARE, 1) * (1 + np.cos(np.pi * progress)) / 2
        rates = (min(1e-2, 0.64 / params.hidden_features) * schedule).astype(np.float32)
        take_steps = self._fused_steps if _has_fused_step(self._kernels) else self._torch_steps
        take_steps(rows, offsets, rates)
        self._steps_done += steps

    def _fused_steps(self, rows: _Int32Array, offsets: _Int32Array, rates: Float32Array) -> None:
        data, params = self._data, self._params
        shape = self._inputs, params.hidden_features, params.hidden_layers, self._outputs
        settings = params.bins, activation_code(params.activation), params.dropout > 0
        sizes = *shape, *settings, self._steps_done, len(rates)
        read = data.x, data.y, data.encoding.knots, data.encoding.centres, self._noise, self._masks
        arrays = *read, rows, offsets, rates, self.parameters, self._moments
        run_fit(str(self._kernels.path), sizes, arrays, params.weight_decay)

    def _torch_steps(self, rows: _Int32Array, offsets: _Int32Array, rates: Float32Array) -> None:
        data, params, device = self._data, self._params, self._kernels.kind
        noisy = data.x[rows] + self._noise[offsets[:, :, None] + np.arange(self._inputs)]
        starts = np.arange(1, params.hidden_layers + 1)[:, None] * offsets[:, None] % DROPOUT_MASKS
        xs, ys, mask_starts, mask_pool, parameters, moments = (
            torch.from_numpy(array).to(device)
            for array in (noisy, data.y[rows], starts, self._masks, self.parameters, self._moments)
        )
        mask_pool = mask_pool.unfold(0, params.hidden_features, 1)
        count = torch.tensor(float(self._steps_done), device=device)
        for x, y, mask_start, rate in zip(xs, ys, mask_starts, rates.tolist(), strict=True):
            leaf = parameters.detach().requires_grad_()
            layers = unpack_layers(leaf, params, data.encoding, self._outputs)
            masks = mask_pool[mask_start] if params.dropout else None
            prediction = run_layers(layers, params.activation, data.encoding(x), masks)
            # The gradient of the Huber loss, which is zero where the target is missing.
            loss_grad = (prediction.detach() - y).clamp_(-1, 1).nan_to_num_()
            grads = list(torch.autograd.grad(prediction, leaf, loss_grad))
            adamw(
                *([parameters], grads, [moments[0]], [moments[1]], [], [count]),
                lr=rate,
                weight_decay=params.weight_decay,
                beta1=0.9,
                beta2=0.99,
                eps=1e-8,
                fused=True,
                amsgrad=False,
                maximize=False,
            )
        self.parameters, self._moments = parameters.cpu().numpy(), moments.cpu().numpy()


def _has_fused_step(kernels: Extension) -> bool:
    return kernels.kind == "cpu" and kernels.path is not None


@cache
def _noise_pool() -> Float32Array:
    """Returns normal values to reuse, as fresh noise for each row would cost as much as a step."""
    return np.random.default_rng(0).standard_normal(_NOISE_VALUES, np.float32)
