"""Standardises the rows, fills their gaps, and averages each one's history over boxes of time."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.inference.scaling import fill_gaps
from sensorserve.model.card import Column, scaling
from sensorserve.training.data.dataset import Dataset

MAX_PRECISION_INPUTS = 200  # Beyond this the matrix would outweigh the network.
_SAMPLE_ROWS = 200_000
_RIDGE = 1e-3  # Keeps a pair of redundant sensors from making a matrix singular.
_MOST_BOXES, _MOST_COLUMNS = 16, 768


@dataclass(frozen=True)
class Scaled:
    x: Float32Array  # [rows, boxes, sensors], the latest box first
    y: Float32Array  # With NaN for a missing value.
    precision: Float64Array | None

    def estimate(self, x: Float32Array, sensor: int) -> Float32Array:
        """Returns [rows, boxes]: what stands in for a sensor that is missing."""
        if self.precision is None:
            return np.zeros(x.shape[:2], np.float32)
        pull = (self.precision[sensor] / self.precision[sensor, sensor]).astype(np.float32)
        return np.asarray(x[:, :, sensor] - np.einsum("rbs,s->rb", x, pull))


def box_edges(lags: int, sensors: int) -> list[int]:
    """Returns how many rows back each box starts, and then the window. Later boxes are longer."""
    boxes = min(lags + 1, _MOST_BOXES, max(3, _MOST_COLUMNS // sensors))
    if boxes == 1:
        return [0, 1]
    spare = (lags + 1 - boxes) * np.linspace(0, 1, boxes) ** 1.5
    return [0, *(1 + np.arange(boxes) + spare.round().astype(int)).tolist()]


def scale(data: Dataset, lags: int) -> Scaled:
    """Each of the data's rows must have that much history."""
    edges, y = box_edges(lags, len(data.inputs)), _scale(data.truth, data.outputs)
    reach = np.zeros(len(data.readings) + 1, np.int64)
    np.add.at(reach, data.rows - lags, 1)
    np.add.at(reach, data.rows + 1, -1)
    needed = reach.cumsum()[:-1] > 0
    scaled = _scale(data.readings if needed.all() else data.readings[needed], data.inputs)
    precision, rows = precision_matrix(scaled), (needed.cumsum() - 1)[data.rows]
    fill_gaps(scaled, precision)
    if not lags:
        return Scaled(scaled[rows, None], y, precision)
    x = np.empty((len(rows), len(edges) - 1, len(data.inputs)), np.float32)
    for sensor, column in enumerate(scaled.T):
        sums = np.concatenate([[0], column.cumsum(dtype=float)])
        for box, (near, far) in enumerate(pairwise(edges)):
            x[:, box, sensor] = (sums[rows + 1 - near] - sums[rows + 1 - far]) / (far - near)
    return Scaled(x, y, precision)


def _scale(values: Float64Array, columns: list[Column]) -> Float32Array:
    scaled = np.empty(values.shape, np.float32)
    (mean, spread), step = scaling(columns), 1 + 2**20 // len(columns)
    for first in range(0, len(values), step):
        scaled[first : first + step] = (values[first : first + step] - mean) / spread
    return scaled


def precision_matrix(x: Float32Array) -> Float64Array | None:
    if x.shape[1] > MAX_PRECISION_INPUTS:
        return None
    sample = x[:: 1 + len(x) // _SAMPLE_ROWS].astype(float)
    complete = sample[np.isfinite(sample).all(axis=1)]
    # Complete rows keep the correlations whole. Zeros in the gaps only weaken them.
    sample = complete if 2 * len(complete) >= len(sample) else np.nan_to_num(sample)
    ridge = max(_RIDGE, x.shape[1] / len(sample) / 10)
    inverse = np.linalg.inv(sample.T @ sample / len(sample) + ridge * np.eye(x.shape[1]))
    return np.asarray((inverse + inverse.T) / 2)
