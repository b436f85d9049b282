"""Standardises the rows, fills their gaps, and averages each row's history over groups of lags."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.inference.scaling import fill_gaps
from sensorserve.model.card import Column, means_and_scales
from sensorserve.training.data.dataset import Dataset

MAX_PRECISION_INPUTS = 200  # Beyond this the matrix would be larger than the network.
_SAMPLE_ROWS = 200_000
_RIDGE = 1e-3  # Keeps a pair of redundant sensors from making the covariance singular.
_MAX_GROUPS, _MAX_FEATURES = 16, 768


@dataclass(frozen=True)
class Features:
    """Holds the standardised inputs and targets of a dataset's target rows."""

    x: Float32Array  # [rows, lag groups, sensors]. The first group is the latest reading.
    y: Float32Array  # [rows, outputs], with NaN for a missing value.
    precision: Float64Array | None

    def impute(self, x: Float32Array, sensor: int) -> Float32Array:
        """Returns [rows, lag groups]: the sensor's estimate from the others, as when it is lost."""
        if self.precision is None:
            return np.zeros(x.shape[:2], np.float32)
        weights = (self.precision[sensor] / self.precision[sensor, sensor]).astype(np.float32)
        return np.asarray(x[:, :, sensor] - np.einsum("rgs,s->rg", x, weights))


def lag_group_edges(lags: int, sensors: int) -> list[int]:
    """Returns the lag at which each group starts, and then the window. Older groups are longer."""
    groups = min(lags + 1, _MAX_GROUPS, max(3, _MAX_FEATURES // sensors))
    spare = (lags + 1 - groups) * np.linspace(0, 1, groups) ** 1.5
    return [0, *(1 + np.arange(groups) + spare.round().astype(int)).tolist()]


def make_features(data: Dataset, lags: int) -> Features:
    """Returns the features of the target rows, each of which must have `lags` rows of history."""
    edges, y = lag_group_edges(lags, len(data.inputs)), _standardise(data.truth, data.outputs)
    window_marks = np.zeros(len(data.readings) + 1, np.int64)
    np.add.at(window_marks, data.target_rows - lags, 1)
    np.add.at(window_marks, data.target_rows + 1, -1)
    needed = window_marks.cumsum()[:-1] > 0  # Whether a row is in any window.
    values = data.network_inputs if needed.all() else data.network_inputs[needed]
    readings = _standardise(values, data.inputs)
    precision, rows = precision_matrix(readings), (needed.cumsum() - 1)[data.target_rows]
    fill_gaps(readings, precision)
    if not lags:
        return Features(readings[rows, None], y, precision)
    x = np.empty((len(rows), len(edges) - 1, len(data.inputs)), np.float32)
    for sensor, column in enumerate(readings.T):
        sums = np.concatenate([[0], column.cumsum(dtype=float)])
        for group, (near, far) in enumerate(pairwise(edges)):
            x[:, group, sensor] = (sums[rows + 1 - near] - sums[rows + 1 - far]) / (far - near)
    return Features(x, y, precision)


def _standardise(values: Float64Array, columns: list[Column]) -> Float32Array:
    """Works in chunks of rows, so that it makes no float64 copy of the whole table."""
    standardised = np.empty(values.shape, np.float32)
    (mean, scale), chunk = means_and_scales(columns), 1 + 2**20 // len(columns)
    for first in range(0, len(values), chunk):
        standardised[first : first + chunk] = (values[first : first + chunk] - mean) / scale
    return standardised


def precision_matrix(x: Float32Array) -> Float64Array | None:
    """Returns the inverse covariance of standardised readings, or None for too many sensors."""
    if x.shape[1] > MAX_PRECISION_INPUTS:
        return None
    sample = x[:: 1 + len(x) // _SAMPLE_ROWS].astype(float)
    complete = sample[np.isfinite(sample).all(axis=1)]
    # Zeros in the gaps would weaken the correlations, so complete rows are preferred.
    sample = complete if 2 * len(complete) >= len(sample) else np.nan_to_num(sample)
    ridge = max(_RIDGE, x.shape[1] / len(sample) / 10)
    inverse = np.linalg.inv(sample.T @ sample / len(sample) + ridge * np.eye(x.shape[1]))
    return np.asarray((inverse + inverse.T) / 2)
