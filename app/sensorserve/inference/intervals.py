"""Works out each prediction's 90% interval."""

from collections.abc import Sequence

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.inference.result import MISSING, InferenceResult
from sensorserve.inference.scaling import Scaling
from sensorserve.inference.windows import Series, Windows
from sensorserve.model.card import FLOAT32_MAX, Curve, ModelCard, Widths
from sensorserve.model.running import RunningCondition


class Intervals:
    """Applies the calibration in a model's card. Its methods take a result and its readings."""

    def __init__(self, card: ModelCard, scaling: Scaling) -> None:
        self._card, self._scaling, self._running = card, scaling, RunningCondition.of(card)
        of_mean = card.accuracy.baselines.get("mean", {}) if card.accuracy else {}
        self._output_spreads = np.array(
            [of_mean[c.name].rmse if c.name in of_mean else c.scale for c in card.outputs]
        )
        ranges = np.array([(column.min, column.max) for column in card.inputs], float).T
        self._low, self._high = (ranges - scaling.inputs[0]) / scaling.inputs[1]

    def add_to(
        self, result: InferenceResult, series: Sequence[Series], adapted: Float64Array | None = None
    ) -> None:
        """Sets the result's `lower` and `upper`, if the model was calibrated."""
        if (margins := self.half_widths(result, series, adapted)) is not None:
            result.lower = np.maximum(result.predictions - margins, -FLOAT32_MAX).astype(np.float32)
            result.upper = np.minimum(result.predictions + margins, FLOAT32_MAX).astype(np.float32)

    @np.errstate(over="ignore", invalid="ignore")
    def half_widths(
        self, result: InferenceResult, series: Sequence[Series], adapted: Float64Array | None = None
    ) -> Float64Array | None:
        """Returns [rows, outputs] half-widths, or None if the model was never calibrated.

        One missing reading gets its own calibrated margin. Several add in quadrature.
        `adapted` replaces the margins for a complete row, once lab values have measured them. It
        may have a row for each prediction, with NaN where they have not.
        A whole number or a category has no interval, so its half-width is NaN.
        """
        if (margins := self._card.margins) is None:
            return None
        complete = np.array(margins.complete)
        usual, factor = complete, np.ones((len(result.quality), 1))
        if widths := self._card.widths:
            series = series if result.means is None else [(None, result.means)]
            windows = Windows(series, self._card.network_window, self._running)
            scaled = self._scaling.preprocess(windows.rows, always_fill=True).scaled
            usual = self._in_range(widths, windows.latest(scaled), result.uncorrected)
            factor = windows.largest(self._extrapolation(widths, scaled))[:, None]
        floor = complete**2
        if adapted is not None:
            unmeasured = np.isnan(adapted)
            varies_by_row = self._card.correction is not None and complete.all()
            adapted = adapted * usual / complete if varies_by_row else adapted
            usual, floor = np.where(unmeasured, usual, adapted), floor * unmeasured
        squares = np.zeros(result.predictions.shape) + usual**2
        if result.input_flags is not None:
            missing = result.input_flags == MISSING
            for i in np.flatnonzero(missing.any(axis=0)):
                squares[missing[:, i]] += np.fmax(np.square(margins.without[i]) - complete**2, 0)
            # An estimate may fall where the intervals are narrow.
            squares = np.where(missing.any(axis=1)[:, None], np.fmax(squares, floor), squares)
        if result.short is not None:
            squares[result.short] += (2 * self._output_spreads) ** 2
        if self._card.is_typed:
            squares[:, [not column.is_quantity for column in self._card.outputs]] = np.nan
        return np.asarray(np.sqrt(squares) * factor)

    @np.errstate(all="ignore")
    def relative_widths(self, result: InferenceResult, series: Sequence[Series]) -> Float64Array:
        """Returns each half-width over its output's margin, or 1 if the correction is an offset."""
        margins = self._card.correction and self._card.margins
        if not margins or (half_widths := self.half_widths(result, series)) is None:
            return np.ones(result.predictions.shape)
        ratios = half_widths / margins.complete
        return np.where((ratios > 0) & np.isfinite(ratios), ratios, 1)

    def _in_range(self, widths: Widths, scaled: Float32Array, raw: Float32Array) -> Float64Array:
        """Returns the half-widths for complete rows like those of training."""
        values = np.hstack([scaled, (raw - self._scaling.outputs[0]) / self._scaling.outputs[1]])
        logs = np.column_stack([log_factor(curves, values) for curves in widths.curves])
        return np.asarray(np.exp(logs) * widths.base)

    def _extrapolation(self, widths: Widths, scaled: Float32Array) -> Float64Array:
        """Returns a factor for each row: 1 among the training rows, and more outside them."""
        beyond = np.fmax(np.fmax(scaled - self._high, self._low - scaled), 0).max(axis=1)
        far = mahalanobis_distances(scaled, self._scaling.precision) / widths.usual_distance
        return np.asarray(np.maximum(1 + beyond, far))


def log_factor(curves: list[Curve], values: Float64Array) -> Float64Array:
    """Returns the sum of the curves at each row of values."""
    total = np.zeros(len(values))
    for curve in curves:
        total += np.interp(values[:, curve.column], curve.knots, curve.logs)
    return total


def mahalanobis_distances(scaled: Float32Array, precision: Float64Array | None) -> Float64Array:
    """Returns each row's Mahalanobis distance from the training mean."""
    x = scaled.astype(float, order="C")
    pulled = x if precision is None else np.einsum("ri,ji->rj", x, precision)
    return np.asarray(np.sqrt(np.abs((x * pulled).sum(axis=1))))
