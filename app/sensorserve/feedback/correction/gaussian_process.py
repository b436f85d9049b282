"""A Gaussian process on one output's residuals, over time and the operating point.

Its covariance has three parts: a slow drift, a fast one, and a local part that only nearby
operating points share. The unit of time is the usual gap between samples, so one setting suits any
sampling rate. The unit of variance is the lab's noise.
"""

import numpy as np
import torch

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.inference.correction import CorrectionSurface, kernel
from sensorserve.model.card import CorrectionSettings

SAMPLES = 128  # The service fits it to this many of the latest samples.
_SLOW_VARIANCE, _SLOW_GAPS, _FAST_GAPS = 1.0, 200.0, 2.0
_HORIZON = 0.6  # It forecasts this far past the last sample whatever the time, so needs no clock.


def usual_gap(times: Float64Array) -> float | None:
    """Returns the upper quartile of the gaps between samples, which replicates hardly shorten."""
    gaps = np.sort(np.diff(times))
    return float(gaps[3 * len(gaps) // 4]) if len(gaps := gaps[gaps > 0]) else None


class ResidualGaussianProcess:
    """Fits samples in time order. Each innovation is clipped to `pull` times the spread.

    It may always reach that sample's `offset`, the bias filter's, or a ramp would leave it behind.
    """

    def __init__(
        self,
        settings: CorrectionSettings,
        times: Float64Array,
        points: Float64Array,
        residuals: Float64Array,
        offsets: Float64Array,
        spread: float,
    ) -> None:
        self._settings, self._points = settings, points
        self._times = (times - times[0]) / (usual_gap(times) or 1)
        covariance = self._covariance(points, slice(None), ahead=0)
        # Row j of the factor weighs the earlier samples' innovations into a forecast of sample j.
        self._factor = torch.linalg.cholesky(torch.from_numpy(covariance + np.eye(len(times))))
        factor = np.ascontiguousarray(self._factor.numpy())
        self._innovations = innovations = np.zeros(len(times))
        clip = settings.pull * spread
        values = zip(residuals.tolist(), offsets.tolist(), factor, strict=True)
        for j, (residual, offset, row) in enumerate(values):
            forecast = float(row @ innovations)
            low, high = min(forecast - clip, offset), max(forecast + clip, offset)
            innovations[j] = (max(low, min(residual, high)) - forecast) / row[j]

    def surface(self, level: float, limit: float) -> CorrectionSurface:
        """Returns the correction to serve after the last sample: `level` plus the forecast."""
        weights = _solve(self._factor.T, self._innovations[:, None], upper=True)[:, 0]
        shared, local = self._time_kernels(self._times[-1] + _HORIZON - self._times)
        return CorrectionSurface(
            level + float(weights @ shared), limit, self._points, weights * local
        )

    def hindcasts(self, known: Indices) -> Float64Array:
        """Returns the forecast of each sample i from the first `known[i]` samples."""
        return self._weigh_known(self._factor.numpy(), known)

    def forecasts(self, points: Float64Array, known: Indices) -> Float64Array:
        """Returns what `surface` would give at each point i after the first `known[i]` samples."""
        covariance = self._covariance(points, known - 1, _HORIZON)
        return self._weigh_known(_solve(self._factor, covariance.T, upper=False).T, known)

    def _weigh_known(self, weights: Float64Array, known: Indices) -> Float64Array:
        is_known = np.arange(len(self._times)) < known[:, None]
        return np.asarray(np.einsum("ij,j->i", weights * is_known, self._innovations))

    def _covariance(self, points: Float64Array, at: Indices | slice, ahead: float) -> Float64Array:
        """Returns [points, samples]. Point i is at the time of sample `at[i]`, plus `ahead`."""
        shared, local = self._time_kernels(np.abs(self._times[:, None] + ahead - self._times))
        # For speed, the kernel gets contiguous columns, and the rest is done in place.
        covariance = kernel(np.asfortranarray(points), np.asfortranarray(self._points))
        covariance *= local[at]
        return np.add(covariance, shared[at], out=covariance)

    def _time_kernels(self, ages: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Returns the covariance that all operating points share, and that of the local part."""
        shared = _SLOW_VARIANCE * np.exp(-ages / _SLOW_GAPS)
        shared += self._settings.fast * np.exp(-ages / _FAST_GAPS)
        return shared, self._settings.size * np.exp(-ages / self._settings.memory)


def _solve(triangle: torch.Tensor, values: Float64Array, *, upper: bool) -> Float64Array:
    """Uses torch, whose threads the service controls. NumPy's would spin on every core."""
    solution = torch.linalg.solve_triangular(triangle, torch.from_numpy(values), upper=upper)
    return np.asarray(solution)
