"""Tells a lab's replicate analyses, which are averaged, from a result beside its correction."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array, Indices

CORRECTION_HINT = "Delete the wrong one. If both are right, put their mean in their place."

_ENOUGH = 5  # Samples, to estimate a spread from.
_FAR = 5  # Times the usual spread.
_CLOSE, _CLOSE_AMONG_FEW = 0.02, 0.25  # Shares of the value.
_SLIPPED = 3  # A ratio that suggests a slipped decimal mark or another unit.


def disagreeing_pair(values: Float64Array, samples: NDArray[np.generic]) -> Indices | None:
    """Returns the positions of two results of one sample that are too far apart to average.

    `values` are all the results of one quantity, with NaN for none. Those with equal `samples`
    are of one sample. They agree if they are about as close as the other replicates, or close for
    their size, or close compared with how much the quantity varies between samples.
    """
    frame = pl.DataFrame({"sample": samples, "value": values}, nan_to_null=True)
    value, row = pl.col("value"), pl.col("row")
    groups = frame.with_row_index("row").drop_nulls().group_by("sample", maintain_order=True)
    ends = groups.agg(low=row.get(value.arg_min()), high=row.get(value.arg_max()))
    pairs = ends.select("low", "high").to_numpy().astype(np.intp)
    low, high = values[pairs.T]
    spread, size = high - low, np.maximum(abs(low), abs(high))
    if not spread.any():
        return None
    if len(pairs) < _ENOUGH:
        apart = spread > _CLOSE_AMONG_FEW * size
    else:
        usual = _deviation(np.where(abs(low) < abs(high), low, high))
        slipped = size > _SLIPPED * np.minimum(abs(low), abs(high))
        apart = (spread > _CLOSE * size) & (spread > np.where(slipped, 1, _FAR) * usual)
    if len(replicated := np.flatnonzero(spread)) >= _ENOUGH:
        precision = np.median(spread[replicated]), np.median(spread[replicated] / size[replicated])
        apart &= spread > _FAR * np.maximum(precision[0], min(precision[1], 0.15) * size)
    return np.sort(pairs[apart.argmax()]) if apart.any() else None


def _deviation(values: Float64Array) -> float:
    """Returns a robust standard deviation, which is at least the step that results come in."""
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    steps = np.diff(np.unique(values))
    return float(max((high - low) / 2.56, steps.min() if len(steps) else 0))
