"""Makes up rows that test a file, which has none of its own.

The rules mark the tensors whose interesting values they know: a tree's thresholds, an encoder's
keys, a first layer's standard normal inputs. Changing one reading at a time shows which of those
values follow from a single reading, and so what that reading should be.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array
from sensorserve.convert.onnx.rules.table import Landmark
from sensorserve.convert.onnx.rules.values import Computed, graph_between
from sensorserve.model.card import Column
from sensorserve.model.format.network import Network

_PROBE_VALUES = 2**22  # In the rows of one run.
_BESIDE = 1e-4  # How far from a threshold, relative to its size, if arithmetic lies between.


@dataclass
class Hints:
    """Holds what a file shows of one column's readings."""

    centre: float | None = None  # The reading that its first layer gets as 0.
    spread: float = 1.0
    thresholds: list[Float64Array] = field(default_factory=list)  # On them, and on each side.
    choices: Float64Array | None = None  # All that it may be.
    takes_nan: bool = False

    @property
    def typical(self) -> float:
        """A reading that the file plainly expects, or else 0."""
        if self.choices is not None:
            return float(self.choices[0])
        if self.centre is None and self.thresholds:
            return float(np.quantile(np.concatenate(self.thresholds), 0.5, method="lower"))
        return self.centre or 0.0


def hints_of(matrix: Computed, columns: list[Column], landmarks: list[Landmark]) -> list[Hints]:
    """Returns each column's hints."""
    hints = [Hints() for _ in columns]
    dtype = torch.empty(0, dtype=matrix.dtype).numpy().dtype
    for landmark in landmarks:
        base = np.array([0 if own.choices is None else own.choices[0] for own in hints], float)
        for i, place, slope, offset in _lines(matrix, columns, landmark.value, base):
            own = hints[i]
            if landmark.kind == "gaps":
                own.takes_nan = not columns[i].is_discrete
            elif landmark.points is None and own.centre is None:
                own.centre, own.spread = -offset / slope + 0.0, abs(1 / slope)
            elif landmark.points is not None:
                points = np.asarray(landmark.points(place), float)
                points = (np.unique(points[np.abs(points) < 1e30]) - offset) / slope
                if landmark.kind == "choices" and len(points) and own.choices is None:
                    own.choices = points
                elif landmark.kind == "thresholds" and len(points):
                    is_direct = (slope, offset) == (1, 0)
                    own.thresholds.append(_around(points, slope, dtype, is_direct=is_direct))
    return hints


def _lines(
    matrix: Computed, columns: list[Column], value: Computed, base: Float64Array
) -> Iterator[tuple[int, int, float, float]]:
    """Yields each value that follows just one reading: that column, its place, slope and offset."""
    graph = graph_between([matrix], [value])
    size = max(matrix.meta.numel(), value.meta.numel())
    if (
        len(numbers := [i for i, c in enumerate(columns) if not c.labels]) * size
        > 64 * _PROBE_VALUES
    ):
        return
    run = Network(graph, torch.empty(0), torch.empty(0)).run_in_float64

    def changed(part: Any) -> NDArray[Any]:
        rows = np.tile(base, (max(1, len(part)), 1))
        rows[np.arange(len(part)), part] += 1
        x = torch.from_numpy(rows).reshape(len(rows), *[1] * (matrix.ndim - 1), -1)
        return run(x.expand(-1, *matrix.shape)).double().reshape(len(rows), -1).numpy()

    counts, followed = np.zeros(value.meta.numel(), int), np.zeros(value.meta.numel(), int)
    slopes, step = np.zeros(len(counts)), max(1, _PROBE_VALUES // size)
    try:
        (start,) = changed([])
        for part in (np.array(numbers[i : i + step]) for i in range(0, len(numbers), step)):
            with np.errstate(invalid="ignore"):
                moves = np.nan_to_num(changed(part) - start, posinf=0, neginf=0)
            counts += (moves != 0).sum(0)
            followed += part @ (moves != 0)
            slopes += moves.sum(0)
    except (RuntimeError, IndexError):  # These readings are no valid index on the way there.
        return
    width = (1, *value.shape)[-1]
    for place in np.flatnonzero(counts == 1).tolist():
        i, slope = int(followed[place]), float(slopes[place])
        yield i, place % width, slope, float(start[place] - slope * base[i])


def _around(points: Float64Array, slope: float, dtype: Any, *, is_direct: bool) -> Float64Array:
    """Returns readings on thresholds and next to them. After arithmetic, they are only near."""
    if not is_direct:
        step = _BESIDE * np.maximum(np.abs(points), abs(1 / slope))
        return np.concatenate([points - step, points + step])
    on = [points.astype(own) for own in {np.dtype(np.float32), dtype}]
    beside = [np.nextafter(x, x.dtype.type(side)) for x in on for side in (-np.inf, np.inf)]
    return np.sort(np.concatenate(on + beside)).astype(float)


def candidate_rows(
    matrix: Computed, columns: list[Column], hints: list[Hints], count: int
) -> torch.Tensor:
    """Returns rows to try. Some are all positive, for a file that takes logarithms or roots."""
    random, shape = np.random.default_rng(0), (count, *matrix.shape[:-1])
    kinds = (np.arange(count) % 4).reshape(-1, *[1] * (len(shape) - 1))
    drawn = []
    for column, own in zip(columns, hints, strict=True):
        if column.labels:
            drawn.append(random.integers(len(column.labels), size=shape).astype(float))
            continue
        x = (own.centre or 0) + own.spread * random.normal(size=shape)
        if own.thresholds:
            points = np.concatenate(own.thresholds)
            ends = points.min() - own.spread, points.max() + own.spread
            x = np.where(kinds == 0, random.uniform(*ends, shape), random.choice(points, shape))
        else:
            x = np.where(
                kinds == 3, np.maximum(np.abs(x), np.ceil(np.abs(x)) * column.is_discrete), x
            )
        x = x if own.choices is None else random.choice(own.choices, shape)
        if column.is_discrete:
            x = x.round().clip(*column.holds or (None, None))
        if own.takes_nan:
            x[(kinds == 1) & (random.random(shape) < 0.3)] = np.nan
        drawn.append(x)
    return torch.from_numpy(np.stack(drawn, -1)).to(matrix.dtype)


def enlarged(rows: torch.Tensor, columns: list[Column], hints: list[Hints]) -> torch.Tensor:
    """Returns the rows with readings of up to a million wherever the file shows no others.

    They are for a file that answers none near 0, as with the root of a temperature less 273.15.
    """
    is_free = [
        not (column.is_discrete or own.thresholds) and own.centre is None and own.choices is None
        for column, own in zip(columns, hints, strict=True)
    ]
    sizes = torch.logspace(6, 1, len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    return torch.where(torch.tensor(is_free), (1 + rows.abs()) * sizes, rows)
