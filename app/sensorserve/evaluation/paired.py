"""Tests whether one model's errors differ from another's on the same rows."""

import math
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.evaluation.metrics import SIGNIFICANCE, t_critical_value, t_p_value

_MIN_ROWS = 10
_MAX_COSINES = 8
_ROWS_PER_COSINE = 8  # In effective, independent rows.


@dataclass(frozen=True)
class PairedTest:
    """A mean difference, with its 95% interval and two-sided p value. Few rows give only a mean."""

    mean: float
    lower: float | None = None
    upper: float | None = None
    p_value: float | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the difference is significant at the 5% level."""
        return self.p_value is not None and self.p_value < SIGNIFICANCE


def paired_test(differences: Float64Array) -> PairedTest:
    """Runs Diebold and Mariano's test on two models' differences in loss, in time order.

    Neighbouring rows are correlated, so the standard error comes from the series' slowest few
    cosines (Müller and Watson, 2015), which leaves a t statistic.
    """
    count, mean = len(differences), float(differences.mean())
    if count < _MIN_ROWS:
        return PairedTest(mean)
    centred = differences - mean
    if not (sum_of_squares := float(centred @ centred)):
        return PairedTest(mean, mean, mean, float(mean == 0))
    autocorrelation = max(0, float(centred[1:] @ centred[:-1]) / sum_of_squares)
    effective_rows = count * (1 - autocorrelation) / (1 + autocorrelation)
    freedom = 2 * int(np.clip(effective_rows / _ROWS_PER_COSINE, 2, _MAX_COSINES) / 2)
    angles = np.pi * (np.arange(count) + 0.5) / count
    projections = [centred @ np.cos(k * angles) for k in range(1, freedom + 1)]
    standard_error = max(math.sqrt(2 * np.square(projections).mean()) / count, 1e-150)
    margin = t_critical_value(freedom) * standard_error
    return PairedTest(mean, mean - margin, mean + margin, t_p_value(mean / standard_error, freedom))
