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
class Answers:
    predictions: NDArray[np.float32]  # [rows, outputs]. A bad row is all NaN.
    grades: NDArray[np.uint8]  # [rows]: GOOD, UNCERTAIN or BAD.
    doubts: NDArray[np.uint8] | None  # [rows, inputs]: 0, MISSING or OUT_OF_RANGE. None if all 0.

    def __getitem__(self, rows: slice) -> "Answers":
        doubts = None if self.doubts is None else self.doubts[rows]
        return Answers(self.predictions[rows], self.grades[rows], doubts)

    def quality(self) -> list[Quality]:
        return [QUALITIES[grade] for grade in self.grades.tobytes()]

    def flags(self, inputs: list[str]) -> list[Flag]:
        if self.doubts is None:
            return []
        rows, columns = self.doubts.nonzero()
        codes = self.doubts[rows, columns].tolist()
        return [
            {"row": row, "input": inputs[column], "code": FLAG_CODES[code]}
            for row, column, code in zip(rows.tolist(), columns.tolist(), codes, strict=True)
        ]


class Scorer(Protocol):
    """A model, here or behind a service."""

    card: ModelCard

    def with_intervals(self, readings: NDArray[np.float64]) -> tuple[Answers, Bounds | None]: ...
