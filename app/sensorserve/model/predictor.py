"""Readings in engineering units -> answers and their intervals."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sensorserve.model.answers import BAD, MISSING, OUT_OF_RANGE, Answers, Bounds
from sensorserve.model.card import ModelCard, scaling
from sensorserve.model.cleaning import fill_gaps, mark_missing

# Scaled inputs [n, inputs] -> scaled outputs [n, outputs].
Runner = Callable[[NDArray[np.float32]], NDArray[np.float32]]

# Beside a scaled reading this large, float32 rounds every ordinary reading away.
_SWAMPING = 2.0**24
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Predictor:
    """Scales in float64, so that a reading such as 101,325.2 keeps its last digit."""

    def __init__(self, card: ModelCard, runner: Runner) -> None:
        self.card = card
        self.inputs = [column.name for column in card.inputs]
        self.outputs = [column.name for column in card.outputs]
        self._runner = runner
        self._mean, self._scale = scaling(card.inputs)
        self._output_mean, self._output_scale = scaling(card.outputs)
        self._precision = None if card.precision is None else np.array(card.precision)
        self._floor = self._mean - _SWAMPING * self._scale
        self._ceiling = self._mean + _SWAMPING * self._scale
        # A missing bound becomes NaN, which fmax and fmin pass over.
        self._low = np.fmax(self._floor, np.array([c.min for c in card.inputs], dtype=float))
        self._high = np.fmin(self._ceiling, np.array([c.max for c in card.inputs], dtype=float))

    def __call__(self, readings: NDArray[np.float64]) -> Answers:
        """readings is [n, inputs], with NaN or one of the card's sentinels for a missing one."""
        readings = mark_missing(readings, self.card.missing_values)
        in_range = (readings >= self._low) & (readings <= self._high)
        doubts, grades = None, np.zeros(len(readings), np.uint8)
        if in_range.all():
            scaled = self._scaled(readings)
        else:
            missing = np.isnan(readings)
            doubts = np.where(missing, np.uint8(MISSING), ~in_range * np.uint8(OUT_OF_RANGE))
            grades[:] = doubts.any(axis=1)
            swamping = (readings < self._floor) | (readings > self._ceiling)
            grades[missing.all(axis=1) | swamping.any(axis=1)] = BAD
            scaled = self._scaled(np.where(swamping, self._mean, readings))
            fill_gaps(scaled, self._precision)

        predictions = self._runner(scaled) * self._output_scale + self._output_mean
        representable = np.abs(predictions) <= _FLOAT32_MAX
        if doubts is not None or not representable.all():
            grades[~representable.all(axis=1)] = BAD
            predictions[grades == BAD] = np.nan
        return Answers(predictions.astype(np.float32), grades, doubts)

    def with_intervals(self, readings: NDArray[np.float64]) -> tuple[Answers, Bounds | None]:
        answers = self(readings)
        margins = self.margins(answers)
        return answers, None if margins is None else bounds(answers.predictions, margins)

    def margins(self, answers: Answers) -> NDArray[np.float64] | None:
        """Half the width of each answer's interval, or None if the model was never calibrated.

        One missing reading gets its own calibrated margin. Several add in quadrature.
        """
        if self.card.margins is None:
            return None
        complete = np.array(self.card.margins.complete)
        squares = np.tile(complete**2, (len(answers.grades), 1))
        if answers.doubts is not None:
            missing = answers.doubts == MISSING
            for i in np.flatnonzero(missing.any(axis=0)):
                excess = np.square(self.card.margins.without[i]) - complete**2
                squares[missing[:, i]] += np.maximum(excess, 0)
        return np.asarray(np.sqrt(squares))

    def _scaled(self, readings: NDArray[np.float64]) -> NDArray[np.float32]:
        return ((readings - self._mean) / self._scale).astype(np.float32, order="C")


def bounds(predictions: NDArray[np.float32], margins: NDArray[np.float64]) -> Bounds:
    lower = np.maximum(predictions - margins, -_FLOAT32_MAX)
    upper = np.minimum(predictions + margins, _FLOAT32_MAX)
    return lower.astype(np.float32), upper.astype(np.float32)
