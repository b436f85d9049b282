"""Estimates missing readings, in the same way for training, files and requests."""

import numpy as np
from numpy.typing import NDArray

MAX_INFERRED = 8  # In a row with more gaps than this, the training means stand in.
_VALUES_AT_ONCE = 1 << 20


def fill_gaps(scaled: NDArray[np.float32], precision: NDArray[np.float64] | None) -> None:
    """Replaces each NaN with its best linear estimate from the rest of its row, in place.

    `precision` is the inverse covariance of the scaled inputs; without it the mean, 0, stands in.
    Each row is solved by itself, so its result does not depend on the batch.
    """
    gaps = np.isnan(scaled)
    scaled[gaps] = 0
    if precision is None:
        return
    counts = gaps.sum(axis=1)
    for count in range(1, min(int(counts.max(initial=0)), MAX_INFERRED) + 1):
        found = np.flatnonzero(counts == count)
        step = max(1, _VALUES_AT_ONCE // (count * scaled.shape[1]))
        for rows in (found[first : first + step] for first in range(0, len(found), step)):
            columns = np.nonzero(gaps[rows])[1].reshape(len(rows), count)
            pull = (precision[columns] * scaled[rows, None, :]).sum(axis=2, keepdims=True)
            block = precision[columns[:, :, None], columns[:, None, :]]
            scaled[rows[:, None], columns] = -np.linalg.solve(block, pull)[:, :, 0]
