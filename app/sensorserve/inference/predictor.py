"""Predicts from readings in engineering units: preprocess, run the network, postprocess.

Predicts with a row program on the GPU, where the range checks and scaling then run too.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.common.missing import mark_missing
from sensorserve.extension.bindings.device_code import DeviceProgram
from sensorserve.inference.intervals import RowWidths
from sensorserve.inference.result import MISSING, InferenceResult
from sensorserve.inference.scaling import Scaling
from sensorserve.inference.sensor_checks import SensorChecks
from sensorserve.inference.windows import Series, Windows
from sensorserve.model.card import FLOAT32_MAX, ModelCard
from sensorserve.ops.program.steps import Program

# Scaled inputs, [n, inputs] or [n, window, inputs] -> scaled outputs [n, outputs].
Runner = Callable[[Float32Array], Float32Array]
# Readings -> predictions without returning to Python between the steps, which at one row costs more
# than they do. It gives None unless every row is good.
InOneCall = Callable[[Float64Array], Float32Array | None]


class Predictor:
    def __init__(
        self,
        card: ModelCard,
        run: Runner,
        scaling: Scaling | None = None,
        in_one_call: InOneCall | None = None,
    ) -> None:
        self.card = card
        self.inputs = [column.name for column in card.inputs]
        self.outputs = [column.name for column in card.outputs]
        self.run, self.scaling, self.in_one_call = run, scaling or Scaling(card), in_one_call
        guessing = card.accuracy.baselines.get("mean", {}) if card.accuracy else {}
        self._spreads = np.array(
            [guessing[c.name].rmse if c.name in guessing else c.scale for c in card.outputs]
        )
        self._widths = RowWidths(card, card.widths) if card.widths else None
        self.sensors = SensorChecks(card, card.sensors) if card.sensors else None

    def __call__(
        self, readings: Float64Array, history: Float64Array | None = None
    ) -> InferenceResult:
        """Predicts from [rows, inputs] readings. NaN or a sentinel is a missing one.

        For a model over time they are consecutive, and follow those of `history`.
        """
        if self.card.window > 1:
            return self.of_series([(history, readings)])
        if self.in_one_call and (predictions := self.in_one_call(readings)) is not None:
            return InferenceResult(predictions, np.zeros(len(readings), np.uint8), None)
        return self.step_by_step(readings)

    def of_series(self, series: Sequence[Series]) -> InferenceResult:
        """Predicts for each series' readings in turn, with one result for them all."""
        if self.card.window == 1:
            parts = [readings for _, readings in series]
            return self(parts[0] if len(parts) == 1 else np.concatenate(parts))
        windows = Windows(series, self.card.window)
        rows = self.scaling.preprocess(windows.rows)
        result = self.scaling.postprocess(
            windows.run(self.run, rows.scaled), windows.verdicts(rows)
        )
        result.short = windows.short if windows.short.any() else None
        return result

    def step_by_step(self, readings: Float64Array) -> InferenceResult:
        prepared = self.scaling.preprocess(readings)
        return self.scaling.postprocess(self.run(prepared.scaled), prepared)

    def without_gaps(self, readings: Float64Array) -> Float64Array:
        """Returns the readings with the estimates that stand in for the missing ones."""
        (mean, scale, *_), scaled = self.scaling.inputs, self.scaling.preprocess(readings).scaled
        gaps = np.isnan(mark_missing(readings, self.card.missing_values))
        return np.where(gaps, scaled * scale + mean, readings)

    @np.errstate(all="ignore")
    def shapes(self, result: InferenceResult, series: Sequence[Series]) -> Float64Array:
        """Returns [rows, outputs]: each row's interval, as a share of the one that is adapted.

        It is 1 for a model whose correction is a plain offset.
        """
        if not (self.card.correction and self.card.margins):
            return np.ones(result.predictions.shape)
        shapes = np.divide(self.margins(result, series), self.card.margins.complete)  # type: ignore[arg-type]
        return np.where((shapes > 0) & np.isfinite(shapes), shapes, 1)

    @np.errstate(over="ignore", invalid="ignore")
    def margins(
        self,
        result: InferenceResult,
        series: Sequence[Series],
        adapted: Float64Array | None = None,
    ) -> Float64Array | None:
        """Returns half the width of each interval, or None if the model was never calibrated.

        One missing reading gets its own calibrated margin. Several add in quadrature.
        `adapted` takes the place of the margins for a complete row like those of training.
        """
        if self.card.margins is None:
            return None
        complete = np.array(self.card.margins.complete)
        usual, factor = complete, np.ones((len(result.quality), 1))
        if self._widths is not None:
            windows = Windows(series, self.card.window)
            scaled = self.scaling.preprocess(windows.rows).scaled
            usual = self._widths.usual(windows.latest(scaled), result.uncorrected)
            factor = windows.largest(self._widths.strangeness(scaled))[:, None]
        if adapted is not None:
            keeps_shape = self.card.correction is not None and complete.all()
            usual = adapted * usual / complete if keeps_shape else adapted
        squares = np.zeros(result.predictions.shape) + usual**2
        if result.input_flags is not None:
            missing = result.input_flags == MISSING
            for i in np.flatnonzero(missing.any(axis=0)):
                excess = np.square(self.card.margins.without[i]) - complete**2
                squares[missing[:, i]] += np.fmax(excess, 0)
            gaps = missing.any(axis=1)  # Its estimate may fall where the intervals are narrow.
            squares[gaps] = np.fmax(squares[gaps], complete**2 if adapted is None else 0)
        if result.short is not None:
            squares[result.short] += (2 * self._spreads) ** 2
        return np.asarray(np.sqrt(squares) * factor)

    def add_intervals(
        self,
        result: InferenceResult,
        series: Sequence[Series],
        adapted: Float64Array | None = None,
    ) -> None:
        """Sets the result's `lower` and `upper`, if the model was calibrated."""
        if (margins := self.margins(result, series, adapted)) is not None:
            result.lower = np.maximum(result.predictions - margins, -FLOAT32_MAX).astype(np.float32)
            result.upper = np.minimum(result.predictions + margins, FLOAT32_MAX).astype(np.float32)


class GpuPredictor(Predictor):
    """For a model without a window. `path` is the CUDA library."""

    def __init__(self, card: ModelCard, program: Program, scaling: Scaling, path: str) -> None:
        self.on_device = DeviceProgram(path, *program, *scaling.tables)
        super().__init__(card, self.on_device.run, scaling)

    def __call__(
        self, readings: Float64Array, history: Float64Array | None = None
    ) -> InferenceResult:
        predictions, quality, flags = self.on_device.predict(readings)
        if not quality.any():
            return InferenceResult(predictions, quality, None)
        if (gaps := (flags == MISSING).any(axis=1)).any():  # Only the host can fill them.
            filled = self.step_by_step(readings[gaps])
            predictions[gaps], quality[gaps] = filled.predictions, filled.quality
        return InferenceResult(predictions, quality, flags if flags.any() else None)
