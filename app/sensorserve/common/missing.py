"""Decides what counts as a missing reading, alike in files, training and requests."""

from collections.abc import Sequence

import numpy as np

from sensorserve.common.arrays import Float64Array


def sentinel_values(sentinels: Sequence[float]) -> list[float]:
    """Returns each sentinel, and what it becomes if it is rounded to float32 on its way here."""
    with np.errstate(over="ignore"):
        return list({form for s in sentinels for form in (s, float(np.float32(s)))})


def mark_missing(values: Float64Array, sentinels: Sequence[float]) -> Float64Array:
    """Returns the values with NaN in place of each sentinel."""
    for sentinel in sentinel_values(sentinels):
        if (matches := values == sentinel).any():
            values = np.where(matches, np.nan, values)
    return values
