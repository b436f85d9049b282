"""Predicts from readings in engineering units: preprocess, run the network, postprocess."""

from collections.abc import Callable, Sequence

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.extension.bindings import device_code
from sensorserve.inference.fused import FusedCall
from sensorserve.inference.intervals import Intervals
from sensorserve.inference.result import GOOD, MISSING, UNCERTAIN, InferenceResult
from sensorserve.inference.scaling import Scaling
from sensorserve.inference.sensor_checks import SensorChecks
from sensorserve.inference.windows import Fleet, Series, Windows
from sensorserve.model.card import ModelCard
from sensorserve.model.running import RunningCondition
from sensorserve.ops.plan.steps import Plan

# Scaled inputs, [n, inputs] or [n, window, inputs] -> scaled outputs [n, outputs].
Runner = Callable[[Float32Array], Float32Array]


class Predictor:
    """Wraps a network's runner in the scaling, windows, recipe and checks of its card."""

    def __init__(
        self,
        card: ModelCard,
        run: Runner,
        scaling: Scaling | None = None,
        fused_call: FusedCall | None = None,
    ) -> None:
        self.card = card
        self.inputs = [column.name for column in card.inputs]
        self.outputs = [column.name for column in card.outputs]
        self.run, self.scaling, self.fused_call = run, scaling or Scaling(card), fused_call
        self.intervals = Intervals(card, self.scaling)
        self.sensors = SensorChecks(card, card.sensors) if card.sensors else None
        self.sensors_but_frozen = self.sensors and self.sensors.without_frozen()
        self.running, (low, high) = RunningCondition.of(card), self.scaling.inputs[2:4]
        # If so, only a row with a flag can be of a stopped unit.
        self._in_range_is_running = not self.running or self.running.test_ranges(low, high).holds

    def __call__(
        self, readings: Float64Array, history: Float64Array | None = None
    ) -> InferenceResult:
        """Predicts from [rows, inputs] readings. NaN or a sentinel is a missing one.

        For a model over time they are consecutive, and follow those of `history`.
        """
        if self.card.window > 1:
            return self.predict_series([(history, readings)])
        return self.predict_rows(readings)

    def predict_rows(self, readings: Float64Array) -> InferenceResult:
        """Predicts from each row by itself. If the model averages, the rows are means already."""
        result = self.predict_fused(readings)
        if self.running and (result.input_flags is not None or not self._in_range_is_running):
            result.mark_stopped(self.running.failed_inputs(readings))
        return result

    def predict_series(self, series: Sequence[Series]) -> InferenceResult:
        """Predicts for each series' readings in turn, and returns one result for them all."""
        if self.card.window == 1:
            if isinstance(series, Fleet):
                return self(series.readings)
            parts = [readings for _, readings in series]
            return self(parts[0] if len(parts) == 1 else np.concatenate(parts))
        if self.fused_call and not self.card.average:
            if self._in_range_is_running:
                result = self.fused_call(series)
                if result and (result.input_flags is None or not self._has_stop(series)):
                    return result
            elif not self._has_stop(series) and (result := self.fused_call(series)):
                return result
        return self._predict_in_steps(series)

    def _has_stop(self, series: Sequence[Series]) -> bool:
        if not self.running:
            return False
        fleet = Fleet.of(series)
        return bool(self.running.test(np.concatenate([fleet.history, fleet.readings])).fails.any())

    def _predict_in_steps(self, series: Sequence[Series]) -> InferenceResult:
        windows = Windows(series, self.card.window, self.running)
        if self.card.average:
            means, codes = windows.means(self.card)
            result = self.predict_fused(means)
            result.means = means
            result.mark(codes)
            result.quality[windows.short & (result.quality == GOOD)] = UNCERTAIN
        else:
            rows = windows.preprocess(self.scaling, self.card)
            if self.fused_call:
                outputs = self.fused_call.run_windows(rows.scaled, *windows.edges)
            else:
                outputs = windows.run(self.run, rows.scaled)
            result = self.scaling.postprocess(outputs, rows)
        if self.running and windows.stopped.any():
            result.mark_stopped(self.running.failed_inputs(windows.latest(windows.rows)))
        result.short = windows.short if windows.short.any() else None
        return result

    def predict_windows(self, windows: Float64Array) -> InferenceResult:
        """Predicts once for each independent window, of [rows, window, inputs] or one row."""
        stacked = windows.reshape(len(windows), self.card.window, -1)
        return self.predict_series(Fleet.of_windows(stacked))

    def predict_fused(self, readings: Float64Array) -> InferenceResult:
        """Gives `predict_unfused`'s result, in one native call if every reading is usable."""
        if self.fused_call and (result := self.fused_call(((None, readings),))):
            return result
        return self.predict_unfused(readings)

    def predict_unfused(self, readings: Float64Array) -> InferenceResult:
        """Scales the rows and runs the network, in separate calls and with none of the recipe."""
        prepared = self.scaling.preprocess(readings)
        return self.scaling.postprocess(self.run(prepared.scaled), prepared)

    def fill_missing(self, readings: Float64Array) -> Float64Array:
        """Returns the readings with the estimates that stand in for the missing ones."""
        mean, scale, *_ = self.scaling.inputs
        scaled = self.scaling.preprocess(readings, always_fill=True).scaled
        gaps = np.isnan(self.card.mark_missing(readings))
        return np.where(gaps, scaled * scale + mean, readings)


class GpuPredictor(Predictor):
    """Runs the range checks, scaling and a plan on the GPU. `path` is the CUDA library."""

    def __init__(self, card: ModelCard, plan: Plan, scaling: Scaling, path: str) -> None:
        self.on_device = device_code.DevicePlan(path, *plan, *scaling.tables)
        super().__init__(card, self.on_device.run, scaling)

    def predict_fused(self, readings: Float64Array) -> InferenceResult:
        """Gives `predict_unfused`'s result, in one call to the device."""
        readings = self.card.mark_missing(readings) if self.card.own_sentinels else readings
        predictions, quality, flags = self.on_device.predict(readings)
        if not quality.any():
            return InferenceResult(predictions, quality, None)
        if (gaps := (flags == MISSING).any(axis=1)).any():  # Only the host can fill them.
            filled = self.predict_unfused(readings[gaps])
            predictions[gaps], quality[gaps] = filled.predictions, filled.quality
        return InferenceResult(predictions, quality, flags if flags.any() else None)
