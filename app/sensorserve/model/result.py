"""The result of inference: predictions, each with its quality."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Quality = Literal["good", "uncertain", "bad"]
FlagCode = Literal["missing", "out_of_range"]
QUALITIES: tuple[Quality, ...] = ("good", "uncertain", "bad")
GOOD, UNCERTAIN, BAD = range(3)
MISSING, OUT_OF_RANGE = 1, 2
FLAG_CODES: dict[int, FlagCode] = {MISSING: "missing", OUT_OF_RANGE: "out_of_range"}


@dataclass(slots=True)
class InferenceResult:
    predictions: NDArray[np.float32]  # [rows, outputs]. A bad row is all NaN.
    quality: NDArray[np.uint8]  # [rows]: GOOD, UNCERTAIN or BAD.
    input_flags: NDArray[np.uint8] | None  # [rows, inputs]: 0 or a flag's code. None means all 0.
    raw: NDArray[np.float32] | None = None  # The model's own predictions, if they were corrected.
    lower: NDArray[np.float32] | None = None  # The ends of the intervals, if they were asked for.
    upper: NDArray[np.float32] | None = None

    @property
    def nbytes(self) -> int:
        arrays = self.predictions, self.quality, self.input_flags, self.raw, self.lower, self.upper
        return sum(array.nbytes for array in arrays if array is not None)
