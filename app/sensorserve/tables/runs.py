"""Finds the runs of consecutive rows in a file, which a model's window must keep within."""

import numpy as np
from numpy.typing import NDArray

from sensorserve.tables.table import TableError
from sensorserve.tables.times import Seconds

_GAP = 1.5  # Times the usual step.


def consecutive_runs(source: str, rows: int, seconds: Seconds | None) -> list[slice]:
    """Splits rows that are in time order at each gap. Without times they are one run."""
    steps: NDArray[np.float64] = np.diff(seconds) if seconds is not None else np.empty(0)
    if not len(steps):
        return [slice(0, rows)]
    if (usual := np.median(steps)) == 0:
        raise TableError(
            f"Most rows of {source} share their timestamp with another. "
            "A model with a window needs one row for each time: give each asset its own file."
        )
    starts = [0, *(np.flatnonzero((steps > _GAP * usual) | (steps == 0)) + 1).tolist(), rows]
    return [slice(starts[i], starts[i + 1]) for i in range(len(starts) - 1)]
