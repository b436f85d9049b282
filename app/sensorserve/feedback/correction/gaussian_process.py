"""A Gaussian process on one output's residuals, over time and the operating point.

Time counts in the lab's usual gaps between samples, so one setting suits any rhythm. Variances
count in the lab's own noise.
"""

import numpy as np
import torch

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.inference.correction import Surface, kernel
from sensorserve.model.card import CorrectionSettings

SAMPLES = 128  # The latest so many make the correction.
_SLOW, _SLOW_GAPS, _FAST_GAPS = 1.0, 200.0, 2.0
# The correction is for this long after the last sample, and stays so: it needs no clock.
_HORIZON = 0.6


def usual_gap(times: Float64Array) -> float | None:
    """Returns the seconds between samples. Replicates a few minutes apart hardly shorten it."""
    gaps = np.sort(np.diff(times))
    return float(gaps[3 * len(gaps) // 4]) if len(gaps := gaps[gaps > 0]) else None


class ResidualGaussianProcess:
    def __init__(
        self,
        settings: CorrectionSettings,
        times: Float64Array,
        points: Float64Array,
        residuals: Float64Array,
        spread: float,
    ) -> None:
        """Takes the samples in time order. No one pulls by more than so many spreads."""
        self._settings, self._points = settings, points
        self._times = (times - times[0]) / (usual_gap(times) or 1)
        covariance = self._covariance(self._times, points)
        # Row j of the factor weighs the earlier samples' surprises into a forecast of sample j.
        self._factor = torch.linalg.cholesky(torch.from_numpy(covariance + np.eye(len(times))))
        factor = np.ascontiguousarray(self._factor.numpy())
        self._surprises = surprises = np.zeros(len(times))
        most = settings.pull * spread
        for j, (residual, row) in enumerate(zip(residuals.tolist(), factor, strict=True)):
            surprises[j] = max(-most, min(residual - row @ surprises, most)) / row[j]

    def surface(self, level: float, limit: float) -> Surface:
        weights = _solve(self._factor.T, self._surprises[:, None], upper=True)[:, 0]
        everywhere, nearby = self._fading(self._times[-1] + _HORIZON - self._times)
        return Surface(level + float(weights @ everywhere), limit, self._points, weights * nearby)

    def hindcasts(self, known: Indices) -> Float64Array:
        """Returns what each sample was expected to be, when only the first `known` were."""
        return self._from_the_first(self._factor.numpy(), known)

    def forecasts(self, points: Float64Array, known: Indices) -> Float64Array:
        """Returns what `surface` would give at each point, after the first `known` samples."""
        covariance = self._covariance(self._times[known - 1] + _HORIZON, points)
        return self._from_the_first(_solve(self._factor, covariance.T, upper=False).T, known)

    def _from_the_first(self, weights: Float64Array, known: Indices) -> Float64Array:
        counted = np.arange(len(self._times)) < known[:, None]
        return np.asarray(np.einsum("ij,j->i", weights * counted, self._surprises))

    def _covariance(self, times: Float64Array, points: Float64Array) -> Float64Array:
        everywhere, nearby = self._fading(np.abs(times[:, None] - self._times))
        return everywhere + nearby * kernel(points, self._points)

    def _fading(self, ages: Float64Array) -> tuple[Float64Array, Float64Array]:
        own = self._settings
        everywhere = _SLOW * np.exp(-ages / _SLOW_GAPS) + own.fast * np.exp(-ages / _FAST_GAPS)
        return everywhere, own.size * np.exp(-ages / own.memory)


def _solve(triangle: torch.Tensor, values: Float64Array, *, upper: bool) -> Float64Array:
    """It uses torch, whose threads the service controls. NumPy's would spin on every core."""
    return np.asarray(
        torch.linalg.solve_triangular(triangle, torch.from_numpy(values), upper=upper)
    )
