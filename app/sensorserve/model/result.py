"""Predictions, each with its quality."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from sensorserve.model.card import ModelCard

Bounds = tuple[NDArray[np.float32], NDArray[np.float32]]  # The intervals' lower and upper ends.
Quality = Literal["good", "uncertain", "bad"]
FlagCode = Literal["missing", "out_of_range"]
QUALITIES: tuple[Quality, ...] = ("good", "uncertain", "bad")
GOOD, UNCERTAIN, BAD = range(3)
MISSING, OUT_OF_RANGE = 1, 2
FLAG_CODES: dict[int, FlagCode] = {MISSING: "missing", OUT_OF_RANGE: "out_of_range"}


class Flag(TypedDict):
    row: int
    input: str
    code: FlagCode


@dataclass(slots=True)
class InferenceResult:
    predictions: NDArray[np.float32]  # [rows, outputs]. A bad row is all NaN.
    quality: NDArray[np.uint8]  # [rows]: GOOD, UNCERTAIN or BAD.
    input_flags: (
        NDArray[np.uint8] | None
    )  # [rows, inputs]: 0, MISSING or OUT_OF_RANGE. None if all 0.

    def __getitem__(self, rows: slice) -> "InferenceResult":
        input_flags = None if self.input_flags is None else self.input_flags[rows]
        return InferenceResult(self.predictions[rows], self.quality[rows], input_flags)

    def quality_names(self) -> list[Quality]:
        return [QUALITIES[grade] for grade in self.quality.tobytes()]

    def flags(self, inputs: list[str]) -> list[Flag]:
        if self.input_flags is None:
            return []
        rows, columns = self.input_flags.nonzero()
        codes = self.input_flags[rows, columns].tolist()
        return [
            {"row": row, "input": inputs[column], "code": FLAG_CODES[code]}
            for row, column, code in zip(rows.tolist(), columns.tolist(), codes, strict=True)
        ]


class Scorer(Protocol):
    """A model, here or behind a service."""

    card: ModelCard

    def with_intervals(
        self, readings: NDArray[np.float64]
    ) -> tuple[InferenceResult, Bounds | None]: ...
