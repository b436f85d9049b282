"""Standardises rows for the network, and fits the linear model and precision matrix to them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sensorserve.model.card import Column, scaling
from sensorserve.model.cleaning import fill_gaps
from sensorserve.training.dataset import Dataset, Rows

MAX_PRECISION_INPUTS = 200  # Beyond this the matrix would outweigh the network.
_SAMPLE_ROWS = 200_000
_RIDGE = 1e-3  # Keeps a pair of redundant sensors from making a matrix singular.

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Linear:
    weight: Array  # [outputs, inputs]
    bias: Array

    def __call__(self, x: Array) -> Array:
        # Unlike a matrix product, this starts no threads of its own beside the trials'.
        return np.asarray(np.einsum("ri,oi->ro", x, self.weight) + self.bias)


@dataclass(frozen=True)
class Scaled:
    """Standardised inputs `x` and targets `y`, with NaN for a missing value."""

    x: Array
    y: Array
    precision: NDArray[np.float64] | None

    def filled(self, x: Array) -> Array:
        x = x.copy()
        fill_gaps(x, self.precision)
        return x

    @cached_property
    def linear(self) -> Linear:
        """Fits a ridge regression to each output."""
        weights, biases = [], []
        for target in self.y.T:
            known = _subsample(np.flatnonzero(np.isfinite(target)))
            x, y = self.filled(self.x[known]).astype(float), target[known].astype(float)
            centre = x.mean(axis=0)
            x -= centre
            weights.append(np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ (y - y.mean())))
            biases.append(y.mean() - centre @ weights[-1])
        return Linear(np.array(weights, np.float32), np.array(biases, np.float32))


def scale(data: Dataset, rows: Rows) -> Scaled:
    x = _scale(data.readings, rows, data.inputs)
    return Scaled(x, _scale(data.truth, rows, data.outputs), precision_matrix(x))


def _scale(values: NDArray[np.float64], rows: Rows, columns: list[Column]) -> Array:
    scaled = np.empty((len(rows), len(columns)), np.float32)
    for i, (mean, spread) in enumerate(zip(*scaling(columns), strict=True)):
        scaled[:, i] = (values[rows, i] - mean) / spread
    return scaled


def _subsample(rows: Rows) -> Rows:
    if len(rows) <= _SAMPLE_ROWS:
        return rows
    return np.random.default_rng(0).choice(rows, _SAMPLE_ROWS, replace=False)


def precision_matrix(x: Array) -> NDArray[np.float64] | None:
    if x.shape[1] > MAX_PRECISION_INPUTS:
        return None
    sample = x[_subsample(np.arange(len(x)))].astype(float)
    complete = sample[np.isfinite(sample).all(axis=1)]
    # Complete rows keep the correlations whole. Zeros in the gaps only weaken them.
    sample = complete if 2 * len(complete) >= len(sample) else np.nan_to_num(sample)
    ridge = max(_RIDGE, x.shape[1] / len(sample) / 10)
    inverse = np.linalg.inv(sample.T @ sample / len(sample) + ridge * np.eye(x.shape[1]))
    return np.asarray((inverse + inverse.T) / 2)
