"""Tests whether one model's errors are smaller than another's on the same rows, in time order.

This is Diebold and Mariano's test. Neighbouring rows are alike, so the variance of the mean comes
from the series' slowest few cosines (Müller and Watson, 2015), which leaves a t statistic.
"""

import math
from bisect import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEAST_ROWS = 10
LEVEL = 0.05
_MOST_COSINES = 8
_ROWS_A_COSINE = 8  # Counting only as many rows as are independent.


@dataclass(frozen=True)
class PairedTest:
    """The mean difference, its 95% interval and its two-sided p value. Few rows give only it."""

    mean: float
    lower: float | None = None
    upper: float | None = None
    p_value: float | None = None

    @property
    def is_clear(self) -> bool:
        return self.p_value is not None and self.p_value < LEVEL


def paired_test(differences: NDArray[np.float64]) -> PairedTest:
    count, mean = len(differences), float(differences.mean())
    if count < LEAST_ROWS:
        return PairedTest(mean)
    rest = differences - mean
    if not (energy := float(rest @ rest)):
        return PairedTest(mean, mean, mean, float(mean == 0))
    alike = max(0, float(rest[1:] @ rest[:-1]) / energy)
    independent = count * (1 - alike) / (1 + alike)
    freedom = 2 * int(np.clip(independent / _ROWS_A_COSINE, 2, _MOST_COSINES) / 2)
    angles = np.pi * (np.arange(count) + 0.5) / count
    waves = [rest @ np.cos(k * angles) for k in range(1, freedom + 1)]
    error = max(math.sqrt(2 * np.square(waves).mean()) / count, 1e-150)
    critical = bisect(range(10_000), -LEVEL, key=lambda t: -_p_value(t / 1000, freedom)) / 1000
    p_value = _p_value(abs(mean) / error, freedom)
    return PairedTest(mean, mean - critical * error, mean + critical * error, p_value)


def _p_value(t: float, freedom: int) -> float:
    """Returns both tails of Student's distribution, which for even degrees is a finite sum."""
    angle = math.atan(t / math.sqrt(freedom))
    terms = (math.comb(2 * k, k) * (math.cos(angle) / 2) ** (2 * k) for k in range(freedom // 2))
    return max(0, 1 - math.sin(angle) * sum(terms))
