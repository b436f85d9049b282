"""Readings in engineering units -> answers, each with its quality."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from sensorserve.model.card import ModelCard, scaling

Quality = Literal["good", "uncertain", "bad"]
FlagCode = Literal["missing", "out_of_range"]
# Scaled inputs [n, inputs] -> scaled outputs [n, outputs].
Runner = Callable[[NDArray[np.float32]], NDArray[np.float32]]

# Beside a scaled reading this large, float32 rounds every ordinary reading away.
_SWAMPING = 2.0**24
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Flag(TypedDict):
    row: int
    input: str
    code: FlagCode


@dataclass(frozen=True)
class Answers:
    predictions: NDArray[np.float32]  # A bad row is all NaN.
    quality: list[Quality]
    flags: list[Flag]


class Predictor:
    """Scales in float64, so that a reading such as 101,325.2 keeps its last digit."""

    def __init__(self, card: ModelCard, runner: Runner) -> None:
        self._runner = runner
        self._names = [column.name for column in card.inputs]
        self._mean, self._scale = scaling(card.inputs)
        self._output_mean, self._output_scale = scaling(card.outputs)
        self._floor = self._mean - _SWAMPING * self._scale
        self._ceiling = self._mean + _SWAMPING * self._scale
        # A missing bound becomes NaN, which fmax and fmin pass over.
        self._low = np.fmax(self._floor, np.array([c.min for c in card.inputs], dtype=float))
        self._high = np.fmin(self._ceiling, np.array([c.max for c in card.inputs], dtype=float))

    def __call__(self, readings: NDArray[np.float64]) -> Answers:
        """readings is [n, inputs], with NaN for a missing one; the training mean stands in."""
        quality: list[Quality] = ["good"] * len(readings)
        flags: list[Flag] = []
        bad = np.zeros(len(readings), dtype=bool)
        in_range = (readings >= self._low) & (readings <= self._high)
        if not in_range.all():
            missing = np.isnan(readings)
            swamping = (readings < self._floor) | (readings > self._ceiling)
            bad |= missing.all(axis=1) | swamping.any(axis=1)
            readings = np.where(missing | swamping, self._mean, readings)
            places = np.argwhere(~in_range).tolist()
            for (row, index), absent in zip(places, missing[~in_range].tolist(), strict=True):
                code: FlagCode = "missing" if absent else "out_of_range"
                flags.append({"row": row, "input": self._names[index], "code": code})
                quality[row] = "uncertain"

        scaled = ((readings - self._mean) / self._scale).astype(np.float32)
        predictions = self._runner(scaled) * self._output_scale + self._output_mean
        representable = np.abs(predictions) <= _FLOAT32_MAX
        if flags or not representable.all():
            bad |= ~representable.all(axis=1)
            predictions[bad] = np.nan
            for row in np.flatnonzero(bad).tolist():
                quality[row] = "bad"
        return Answers(predictions.astype(np.float32), quality, flags)
