"""Applies a correction: an offset, plus a kernel term for each lab sample's operating point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.scaling import NativeScaling
from sensorserve.model.card import ModelCard

_MAX_COORDINATE = 1e6  # As in csrc/host/correction.cpp.
_ROWS_AT_ONCE = 512

# [rows, inputs] readings with no gaps, and the model's own predictions -> the corrected ones.
Corrector = Callable[[Float64Array, Float32Array], Float32Array]


def operating_point_axes(card: ModelCard, output: int) -> Float64Array:
    """Returns a column, a centre and a weight for each axis of an output's operating point."""
    if card.correction is None:
        return np.empty((0, 3))
    settings, columns = card.correction[output], [*card.inputs, card.outputs[output]]
    chosen = zip(settings.columns, settings.weights, strict=True)
    return np.array([(i, columns[i].mean, w / columns[i].scale) for i, w in chosen], float)


@np.errstate(over="ignore", invalid="ignore")
def operating_points(
    axes: Float64Array, readings: Float64Array, raw: NDArray[np.floating]
) -> Float64Array:
    """Returns each row's operating point, from its readings and one output's own prediction."""
    columns, inputs = axes[:, 0].astype(int), readings.shape[1]
    values = np.where(columns == inputs, raw[:, None], readings[:, columns % inputs])
    return np.asarray(((values - axes[:, 1]) * axes[:, 2]).clip(-_MAX_COORDINATE, _MAX_COORDINATE))


def kernel(a: Float64Array, b: Float64Array) -> Float64Array:
    """Returns the [a, b] similarities of two sets of operating points: 1 / (1 + distance)²."""
    squares = np.zeros((len(a), len(b)))
    for a_axis, b_axis in zip(a.T, b.T, strict=True):
        squares += (a_axis[:, None] - b_axis) ** 2
    return np.asarray(1 / (1 + np.sqrt(squares)) ** 2)


@dataclass(frozen=True)
class CorrectionSurface:
    """One output's correction, as a function of the operating point. It may be a plain offset."""

    level: float
    limit: float = math.inf
    points: Float64Array = field(default_factory=lambda: np.empty((0, 0)))  # [samples, axes]
    gains: Float64Array = field(default_factory=lambda: np.empty(0))

    def at(self, points: Float64Array) -> Float64Array:
        """Returns the correction at each operating point."""
        total = np.full(len(points), self.level)
        for first in range(0, len(points) if len(self.gains) else 0, _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            total[part] += (kernel(points[part], self.points) * self.gains).sum(axis=1)
        return total.clip(-self.limit, self.limit)


def plain_corrector(card: ModelCard, surfaces: Sequence[CorrectionSurface]) -> Corrector:
    """Returns a corrector in NumPy. It is the native one's reference, and its fallback."""
    axes = [operating_point_axes(card, i) for i in range(len(surfaces))]

    def correct(readings: Float64Array, raw: Float32Array) -> Float32Array:
        outputs = zip(surfaces, axes, raw.T, strict=True)
        added = [
            surface.at(operating_points(its_axes, readings, values))
            for surface, its_axes, values in outputs
        ]
        return np.asarray(raw + np.column_stack(added), np.float32)

    return correct


def corrector(predictor: Predictor, surfaces: Sequence[CorrectionSurface]) -> Corrector:
    """Returns a corrector with a surface for each output. It leaves discrete outputs alone."""
    correct = fastest_corrector(predictor, surfaces)
    if not any(discrete := [column.is_discrete for column in predictor.card.outputs]):
        return correct
    return lambda readings, raw: np.where(discrete, raw, correct(readings, raw))


def fastest_corrector(predictor: Predictor, surfaces: Sequence[CorrectionSurface]) -> Corrector:
    """Returns a corrector of every output, in native code where there is any."""
    card, scaling = predictor.card, predictor.scaling
    if not any(len(surface.gains) for surface in surfaces):
        offsets = np.array([[surface.at(np.empty((1, 0)))[0] for surface in surfaces]], np.float32)
        return lambda _, raw: raw + offsets
    if not isinstance(scaling, NativeScaling):
        return plain_corrector(card, surfaces)
    tables = [
        (surface.level, surface.limit, operating_point_axes(card, i), surface.points, surface.gains)
        for i, surface in enumerate(surfaces)
    ]
    return scaling.kernels.corrector(tables)
