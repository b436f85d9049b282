"""Works out each row's interval from its readings."""

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.model.card import Curve, ModelCard, Widths, scaling


class RowWidths:
    """Its methods take scaled readings with no gaps, and each row by itself."""

    def __init__(self, card: ModelCard, widths: Widths) -> None:
        self._widths, self._outputs = widths, scaling(card.outputs)
        self._precision = None if card.precision is None else np.array(card.precision)
        mean, scale = scaling(card.inputs)
        self._low, self._high = (
            np.array([(c.min, c.max) for c in card.inputs], float).T - mean
        ) / scale

    def usual(self, scaled: Float32Array, predictions: Float32Array) -> Float64Array:
        """Returns [rows, outputs] half-widths, for rows like those of training."""
        values = np.hstack([scaled, (predictions - self._outputs[0]) / self._outputs[1]])
        logs = np.column_stack([log_factor(own, values) for own in self._widths.curves])
        return np.asarray(np.exp(logs) * self._widths.base)

    def strangeness(self, scaled: Float32Array) -> Float64Array:
        """Returns a factor for each row: 1 among the training rows, and more outside them."""
        beyond = np.fmax(np.fmax(scaled - self._high, self._low - scaled), 0).max(axis=1)
        far = distances(scaled, self._precision) / self._widths.usual_distance
        return np.asarray(np.maximum(1 + beyond, far))


def log_factor(curves: list[Curve], values: Float64Array) -> Float64Array:
    total = np.zeros(len(values))
    for curve in curves:
        total += np.interp(values[:, curve.column], curve.knots, curve.logs)
    return total


def distances(scaled: Float32Array, precision: Float64Array | None) -> Float64Array:
    """Returns each row's Mahalanobis distance from the training mean."""
    x = scaled.astype(float, order="C")
    pulled = x if precision is None else np.einsum("ri,ji->rj", x, precision)
    return np.asarray(np.sqrt(np.abs((x * pulled).sum(axis=1))))
