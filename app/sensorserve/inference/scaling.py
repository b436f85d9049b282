"""The steps around a network: range checks, scaling, gap filling and quality.

They work in float64, so that a reading such as 101,325.2 keeps its last digit.
"""

from typing import Any

import numpy as np

from sensorserve.common.arrays import Codes, Float32Array, Float64Array
from sensorserve.common.missing import mark_missing, sentinel_values
from sensorserve.inference.result import (
    BAD,
    GOOD,
    MISSING,
    OUT_OF_RANGE,
    UNCERTAIN,
    InferenceResult,
    Preprocessed,
)
from sensorserve.inference.typed_columns import TypedColumns
from sensorserve.model.card import FLOAT32_MAX, ModelCard, means_and_scales

# Beside a scaled reading this large, float32 rounds every ordinary reading away.
_MAX_SCALED = 2.0**24

SUM_ROUNDING = 1e-14  # How far the order of a sum can move a mean of equal readings, as a share.

_MAX_ESTIMATED = 8  # In a row with more gaps than this, the training means stand in.
_VALUES_AT_ONCE = 1 << 20


class Scaling:
    """Scales readings and outputs in NumPy. It is the native code's reference, and its fallback."""

    def __init__(self, card: ModelCard) -> None:
        self.precision = None if card.precision is None else np.array(card.precision)
        # A category's index may equal a sentinel, so a typed model's are replaced beforehand.
        self.sentinels = [] if card.is_typed else sentinel_values(card.missing_values)
        self._card, self._types = card, TypedColumns(card) if card.is_typed else None
        mean, scale = means_and_scales(card.inputs)
        low, high = np.array([(c.min, c.max) for c in card.inputs], dtype=float).T
        centre = np.array([column.centre for column in card.inputs])
        self.centres, self.discrete = centre, [column.is_discrete for column in card.inputs]
        spread = np.array([column.spread or column.scale for column in card.inputs])
        unknown = [column.typical is not None and not column.spread for column in card.inputs]
        with np.errstate(over="ignore"):
            self._standard = None  # From scaled readings to standardised ones, if those differ.
            if any(column.typical is not None for column in card.inputs):
                self._standard = (centre - mean) / scale, spread / scale
            reach = np.where(unknown, FLOAT32_MAX / 2 * scale, _MAX_SCALED * spread)
            floor, ceiling = centre - reach, centre + reach
            for i, column in enumerate(card.inputs):
                floor[i], ceiling[i] = column.valid_range or (floor[i], ceiling[i])
            largest = np.array([column.max_scaled or np.inf for column in card.inputs]) * scale
            floor, ceiling = np.maximum(floor, mean - largest), np.minimum(ceiling, mean + largest)
            # A reading at a bound may come rounded to float32.
            low, high = np.minimum(low, low.astype("f")), np.maximum(high, high.astype("f"))
            if card.average:
                low, high = low - np.abs(low) * SUM_ROUNDING, high + np.abs(high) * SUM_ROUNDING
        # A missing bound is NaN, which fmax and fmin pass over.
        low, high = np.fmax(floor, low), np.fmin(ceiling, high)
        self.inputs = np.array([mean, scale, low, high, floor, ceiling])
        self.outputs = np.array(means_and_scales(card.outputs))

    @property
    def tables(self) -> tuple[Float64Array, ...]:
        """The input columns, output columns and sentinels, as csrc/math/scaling.h lays them out."""
        return self.inputs.T, self.outputs.T, np.array(self.sentinels)

    def preprocess(self, readings: Float64Array, *, always_fill: bool = False) -> Preprocessed:
        """Checks and scales [rows, inputs] readings. NaN or a sentinel is a missing one.

        Each gap gets an estimate, unless the model takes NaN and `always_fill` is not set.
        """
        if self._types is not None or self._card.own_sentinels:  # `sentinels` lacks these.
            readings = self._card.mark_missing(readings)
        rows = self._scale(readings)
        if self._types is not None:
            rows = self._types.check_inputs(readings, rows)
        if self._card.float64_inputs:
            rows = self._unrounded(readings, rows)
        if rows.input_flags is not None and not (self._card.fill_missing or always_fill):
            rows.scaled[(rows.input_flags == MISSING) & (rows.quality != BAD)[:, None]] = np.nan
        return rows

    def postprocess(self, outputs: Float32Array, prepared: Preprocessed) -> InferenceResult:
        """Turns the network's outputs into engineering units. A row that overflows becomes bad."""
        if self._types is not None:
            prepared.quality[self._types.has_invalid_output(outputs)] = BAD
        predictions = self._unscale(outputs, prepared.quality)
        return InferenceResult(predictions, prepared.quality, prepared.input_flags)

    def _scale(self, readings: Float64Array) -> Preprocessed:
        mean, scale, low, high, floor, ceiling = self.inputs
        readings = mark_missing(readings, self.sentinels)
        missing, outside = np.isnan(readings), (readings < low) | (readings > high)
        flags = missing * np.uint8(MISSING) + outside * np.uint8(OUT_OF_RANGE)
        bad = missing.all(axis=1) | ((readings < floor) | (readings > ceiling)).any(axis=1)
        quality = np.select([bad, flags.any(axis=1)], [BAD, UNCERTAIN], GOOD).astype(np.uint8)
        with np.errstate(over="ignore"):
            scaled = ((readings - mean) / scale).astype(np.float32, order="C")
        scaled[bad] = 0
        self._fill_gaps(scaled)
        return Preprocessed(scaled, quality, flags if quality.any() else None)

    @np.errstate(over="ignore")
    def _unrounded(self, readings: Float64Array, rows: Preprocessed) -> Preprocessed:
        """Scales the usable readings again, in float64. Estimates and bad rows stay as they are."""
        scaled: Any = np.ascontiguousarray((readings - self.inputs[0]) / self.inputs[1])
        if rows.input_flags is not None:
            kept = (rows.input_flags == MISSING) | (rows.quality == BAD)[:, None]
            scaled[kept] = rows.scaled[kept]
        return rows._replace(scaled=scaled)

    def _fill_gaps(self, scaled: Float32Array) -> None:
        if self._standard is None:
            fill_gaps(scaled, self.precision)
            return
        (centre, spread), gaps = self._standard, np.isnan(scaled)
        standardised = ((scaled - centre) / spread).astype(np.float32)
        fill_gaps(standardised, self.precision)
        scaled[gaps] = (standardised * spread + centre)[gaps]

    def _unscale(self, outputs: Float32Array, quality: Codes) -> Float32Array:
        mean, scale = self.outputs
        with np.errstate(over="ignore"):
            predictions = outputs * scale + mean
        quality[~(np.abs(predictions) <= FLOAT32_MAX).all(axis=1)] = BAD
        predictions[quality == BAD] = np.nan
        return np.asarray(predictions, self._card.output_dtype)


class NativeScaling(Scaling):
    """Scales in the extension, with NumPy's bits. Only gap filling is left to NumPy."""

    def __init__(self, card: ModelCard, library_path: str) -> None:
        # Imported here, since the extension imports torch and the client imports this module.
        from sensorserve.extension.bindings.host_code import ScalingKernels

        super().__init__(card)
        self.kernels = ScalingKernels(library_path, *self.tables)

    def _scale(self, readings: Float64Array) -> Preprocessed:
        scaled, flags, quality, seen = self.kernels.preprocess(readings)
        if seen & MISSING:
            self._fill_gaps(scaled)
        return Preprocessed(scaled, quality, flags if seen else None)

    def _unscale(self, outputs: Float32Array, quality: Codes) -> Float32Array:
        if self._card.output_dtype == "float64":
            return super()._unscale(outputs, quality)
        return self.kernels.postprocess(outputs, quality)


def fill_gaps(scaled: Float32Array, precision: Float64Array | None) -> None:
    """Replaces each NaN with its best linear estimate from the rest of its row, in place.

    `precision` is the inverse covariance of the scaled inputs; without it the mean, 0, stands in.
    Each row is solved by itself, so its result does not depend on the batch.
    """
    gaps = np.isnan(scaled)
    scaled[gaps] = 0
    if precision is None:
        return
    counts = gaps.sum(axis=1)
    for count in range(1, min(int(counts.max(initial=0)), _MAX_ESTIMATED) + 1):
        gap_rows = np.flatnonzero(counts == count)
        step = max(1, _VALUES_AT_ONCE // (count * scaled.shape[1]))
        for rows in (gap_rows[first : first + step] for first in range(0, len(gap_rows), step)):
            columns = np.nonzero(gaps[rows])[1].reshape(len(rows), count)
            weighted = (precision[columns] * scaled[rows, None, :]).sum(axis=2, keepdims=True)
            block = precision[columns[:, :, None], columns[:, None, :]]
            scaled[rows[:, None], columns] = -np.linalg.solve(block, weighted)[:, :, 0]
