"""Readings in engineering units -> answers and their intervals."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sensorserve.missing import mark_missing
from sensorserve.model.card import FLOAT32_MAX, ModelCard, scaling
from sensorserve.model.cleaning import fill_gaps
from sensorserve.model.result import BAD, MISSING, OUT_OF_RANGE, UNCERTAIN, Bounds, InferenceResult

# Scaled inputs [n, inputs] -> scaled outputs [n, outputs].
Runner = Callable[[NDArray[np.float32]], NDArray[np.float32]]

# Beside a scaled reading this large, float32 rounds every ordinary reading away.
_SWAMPING = 2.0**24
_REPEATED_VALUES = 20_000


class Predictor:
    """Scales in float64, so that a reading such as 101,325.2 keeps its last digit."""

    def __init__(self, card: ModelCard, runner: Runner) -> None:
        self.card = card
        self.inputs = [column.name for column in card.inputs]
        self.outputs = [column.name for column in card.outputs]
        self._runner = runner
        self._precision = None if card.precision is None else np.array(card.precision)
        mean, scale = scaling(card.inputs)
        self._floor, self._ceiling = mean - _SWAMPING * scale, mean + _SWAMPING * scale
        low, high = np.array([(c.min, c.max) for c in card.inputs], dtype=float).T
        with np.errstate(over="ignore"):  # A reading at a bound may come rounded to float32.
            low, high = np.minimum(low, low.astype("f")), np.maximum(high, high.astype("f"))
        # A missing bound is NaN, which fmax and fmin pass over.
        low, high = np.fmax(self._floor, low), np.fmin(self._ceiling, high)
        self._constants = _repeated(low, high, mean, scale, *scaling(card.outputs))

    def __call__(self, readings: NDArray[np.float64]) -> InferenceResult:
        """readings is [n, inputs], with NaN or one of the card's sentinels for a missing one."""
        low, high, mean, scale, output_mean, output_scale = self._constants(len(readings))
        readings = mark_missing(readings, self.card.missing_values)
        in_range = (readings >= low) & (readings <= high)
        input_flags, quality = None, np.zeros(len(readings), np.uint8)
        if not _all(in_range):
            missing = np.isnan(readings)
            input_flags = np.where(missing, np.uint8(MISSING), ~in_range * np.uint8(OUT_OF_RANGE))
            rows = np.unique(np.flatnonzero(input_flags) // len(self.inputs))
            swamping = (readings[rows] < self._floor) | (readings[rows] > self._ceiling)
            quality[rows] = np.where(
                missing[rows].all(axis=1) | swamping.any(axis=1), BAD, UNCERTAIN
            )
            if (bad := quality == BAD).any():
                readings = np.where(bad[:, None], mean, readings)
        scaled = ((readings - mean) / scale).astype(np.float32, order="C")
        if input_flags is not None:
            fill_gaps(scaled, self._precision)

        predictions = self._runner(scaled) * output_scale + output_mean
        if not _all(representable := np.abs(predictions) <= FLOAT32_MAX):
            quality[~representable.all(axis=1)] = BAD
        if BAD in quality.tobytes():
            predictions[quality == BAD] = np.nan
        return InferenceResult(predictions.astype(np.float32), quality, input_flags)

    def with_intervals(
        self, readings: NDArray[np.float64]
    ) -> tuple[InferenceResult, Bounds | None]:
        answers = self(readings)
        margins = self.margins(answers)
        return answers, None if margins is None else bounds(answers.predictions, margins)

    def margins(
        self, answers: InferenceResult, adapted: NDArray[np.float64] | None = None
    ) -> NDArray[np.float64] | None:
        """Half the width of each answer's interval, or None if the model was never calibrated.

        One missing reading gets its own calibrated margin. Several add in quadrature.
        `adapted` takes the place of the margins for a complete row.
        """
        if self.card.margins is None:
            return None
        complete = np.array(self.card.margins.complete)
        squares = (
            np.zeros(answers.predictions.shape) + (complete if adapted is None else adapted) ** 2
        )
        if answers.input_flags is not None:
            missing = answers.input_flags == MISSING
            for i in np.flatnonzero(missing.any(axis=0)):
                excess = np.square(self.card.margins.without[i]) - complete**2
                squares[missing[:, i]] += np.maximum(excess, 0)
        return np.asarray(np.sqrt(squares))


def _all(mask: NDArray[np.bool_]) -> bool:
    return 0 not in mask.tobytes()  # On a few rows, a tenth of the time of mask.all().


def _repeated(*vectors: NDArray[np.float64]) -> Callable[[int], Sequence[NDArray[np.float64]]]:
    """Gives the vectors repeated for so many rows, as NumPy is slow to broadcast a short row."""
    most = _REPEATED_VALUES // max(map(len, vectors))
    tiles = [np.tile(vector, (most, 1)) for vector in vectors]
    return lru_cache(128)(lambda rows: [tile[:rows] for tile in tiles] if rows <= most else vectors)


def bounds(predictions: NDArray[np.float32], margins: NDArray[np.float64]) -> Bounds:
    lower = np.maximum(predictions - margins, -FLOAT32_MAX)
    upper = np.minimum(predictions + margins, FLOAT32_MAX)
    return lower.astype(np.float32), upper.astype(np.float32)
