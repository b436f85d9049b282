"""The result of inference, and its layout as the columns of a file or a frame."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Codes, Float32Array, Float64Array, Indices, Mask
from sensorserve.model.card import Column, ModelCard

Quality = Literal["good", "uncertain", "bad"]
FlagCode = Literal[
    "missing",
    "out_of_range",
    "short_history",
    "frozen",
    "spike",
    "inconsistent",
    "unknown_category",
    "not_running",
    "uncorrected",
    "drift",
]
QUALITIES: tuple[Quality, ...] = get_args(Quality)
GOOD, UNCERTAIN, BAD = range(3)
# In FlagCode's order. 0 is no flag. SHORT_HISTORY and the last two are about a row, not a reading.
MISSING, OUT_OF_RANGE, SHORT_HISTORY, FROZEN, SPIKE, INCONSISTENT, UNKNOWN_CATEGORY = range(1, 8)
NOT_RUNNING, UNCORRECTED, DRIFT = range(8, 11)
FLAG_CODES: dict[int, FlagCode] = dict(enumerate(get_args(FlagCode), MISSING))

_BY_ROW = (
    *("predictions", "quality", "input_flags", "raw", "lower", "upper", "short", "contributions"),
    *("means", "doubts"),
)

Values = TypeVar("Values")


class Preprocessed(NamedTuple):
    """Scaled readings, with each row's quality and each reading's flag."""

    scaled: Float32Array  # What the network takes, of the card's `input_dtype`.
    quality: Codes
    input_flags: Codes | None


@dataclass(slots=True)
class InferenceResult:
    """Predictions, with each row's quality and whatever else the request asked for."""

    predictions: Float32Array  # [rows, outputs], of the card's `output_dtype`. A bad row is NaN.
    quality: Codes  # [rows]: GOOD, UNCERTAIN or BAD.
    input_flags: Codes | None  # [rows, inputs]: 0 or a flag's code. None means all 0.
    raw: Float32Array | None = None  # The model's own predictions, if they were corrected.
    lower: Float32Array | None = None  # The ends of the intervals, if they were asked for.
    upper: Float32Array | None = None
    short: Mask | None = None  # [rows]: whether it had too little history.
    contributions: Float32Array | None = None  # [rows, outputs, inputs], if asked for.
    means: Float64Array | None = None  # [rows, inputs]: what the network took, if it averages.
    doubts: Codes | None = None  # [rows]: 0, UNCORRECTED or DRIFT.
    baseline: Float32Array | None = None  # [outputs]: the prediction that they start from.
    note: str | None = None  # What the caller should know about the correction.

    @property
    def uncorrected(self) -> Float32Array:
        """The model's own predictions, before any correction."""
        return self.predictions if self.raw is None else self.raw

    def network_readings(self, readings: Float64Array) -> Float64Array:
        """Returns the readings that it was predicted from or, if they were averaged, the means."""
        return readings if self.means is None else self.means

    def mark_stopped(self, failed: Mask) -> None:
        """Makes each row bad in which some input has `failed` the running condition.

        That is then the row's only flag, since nothing else about a stopped unit is a fault.
        """
        if (stopped := np.asarray(failed.any(axis=1))).any():
            others = 0 if self.input_flags is None else self.input_flags
            flags = np.where(stopped[:, None], failed * NOT_RUNNING, others)
            self.input_flags = flags.astype(np.uint8)
            self.quality[stopped], self.predictions[stopped] = BAD, np.nan

    def mark(self, faults: Codes) -> None:
        """Flags sensor faults. Call it after the intervals, which need the `missing` flags."""
        if (faulty := faults > 0).any():
            others = 0 if self.input_flags is None else self.input_flags
            self.input_flags = np.where(faulty, faults, others).astype(np.uint8)
            doubtful = faulty.any(axis=1) & (self.quality == GOOD)
            self.quality = np.where(doubtful, UNCERTAIN, self.quality).astype(np.uint8)

    def mark_doubts(self, codes: Codes | int) -> None:
        """Flags the rows whose correction is in doubt. A bad row has no prediction to doubt."""
        self.doubts = ((self.quality != BAD) * codes).astype(np.uint8)
        self.quality = np.maximum(self.quality, (self.doubts > 0) * np.uint8(UNCERTAIN))

    def all_flags(self, inputs: int) -> Codes | None:
        """Returns `input_flags`, with one more column if some row as a whole has a flag."""
        if self.short is None and self.doubts is None:
            return self.input_flags
        flags = np.zeros((len(self.quality), inputs + 1), np.uint8)
        flags[:, :-1] = 0 if self.input_flags is None else self.input_flags
        flags[:, -1] = 0 if self.doubts is None else self.doubts
        if self.short is not None:
            flags[self.short, -1] = SHORT_HISTORY
        return flags

    def set_flags(self, flags: Codes) -> None:
        """Takes [rows, inputs + 1] codes, as `all_flags` gives them."""
        self.input_flags, self.short = flags[:, :-1], flags[:, -1] == SHORT_HISTORY
        self.doubts = flags[:, -1] * ~self.short

    @staticmethod
    def joined(parts: Sequence["InferenceResult"]) -> "InferenceResult":
        """Concatenates the parts' rows. Either all have intervals, or none."""
        whole, first = parts[0].like(sum(len(part.quality) for part in parts)), 0
        for part in parts:
            whole.put(slice(first, first := first + len(part.quality)), part)
        return whole

    def like(self, rows: int) -> "InferenceResult":
        """Returns a result of this kind with room for so many rows, which `put` fills in order."""
        predictions = np.empty((rows, *self.predictions.shape[1:]), self.predictions.dtype)
        quality = np.empty(rows, np.uint8)
        return InferenceResult(predictions, quality, None, baseline=self.baseline, note=self.note)

    def put(self, rows: slice, part: "InferenceResult") -> None:
        """Copies a part into these rows. Flags that only some parts have are 0 in the others."""
        if self.raw is None and part.raw is not None:
            self.raw = self.predictions.copy()
        for name in _BY_ROW:
            values = (
                part.uncorrected if name == "raw" and self.raw is not None else getattr(part, name)
            )
            if values is not None:
                if getattr(self, name) is None:
                    setattr(
                        self, name, np.zeros((len(self.quality), *values.shape[1:]), values.dtype)
                    )
                getattr(self, name)[rows] = values

    def rows(self, chosen: slice | Indices) -> "InferenceResult":
        """Returns the result for the chosen rows."""
        arrays = (getattr(self, name) for name in _BY_ROW)
        return InferenceResult(*[None if array is None else array[chosen] for array in arrays])  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int:
        """The size of its arrays."""
        arrays = (getattr(self, name) for name in _BY_ROW)
        return sum(array.nbytes for array in arrays if array is not None)


def number_columns(card: ModelCard, result: InferenceResult) -> list[tuple[str, Any]]:
    """Returns each output's predictions and interval bounds, with their column names.

    Numbers are arrays. A discrete output has no bounds, and is a list as `shown_values` gives it.
    """
    columns: list[tuple[str, Any]] = []
    for i, output in enumerate(card.outputs):
        values = result.predictions[:, i]
        columns.append(
            (output.name, shown_values(output, values) if output.is_discrete else values)
        )
        if result.lower is not None and result.upper is not None and not output.is_discrete:
            columns.append((f"{output.name}_lower", result.lower[:, i]))
            columns.append((f"{output.name}_upper", result.upper[:, i]))
    return columns


def shown_values(column: Column, values: NDArray[np.floating]) -> list[Any]:
    """Returns a discrete column's labels or integers, with None for NaN."""
    distinct, indices = np.unique(values, return_inverse=True)
    return [*np.array([*map(column.shown, distinct.tolist())], object)[indices]]


def flag_texts(
    card: ModelCard, result: InferenceResult
) -> tuple[NDArray[np.uint32], list[str | None]]:
    """Returns each row's index into a list of texts. The first, None, is for a row with no flag."""
    indices, codes = np.zeros(len(result.quality), np.uint32), result.all_flags(len(card.inputs))
    if codes is None or not len(rows := np.flatnonzero(result.quality)):
        return indices, [None]
    flagged = np.ascontiguousarray(codes[rows])
    patterns, inverse = np.unique(flagged.view(f"V{flagged.shape[1]}"), return_inverse=True)
    indices[rows] = inverse.ravel() + 1
    prefixes = [*(f"{column.name}: " for column in card.inputs), ""]
    texts = (
        "; ".join(prefixes[i] + FLAG_CODES[code] for i, code in enumerate(pattern) if code) or None
        for pattern in map(bytes, patterns)
    )
    return indices, [None, *texts]


def with_unique_names(columns: Iterable[tuple[str, Values]]) -> dict[str, Values]:
    """Adds an underscore to a name that is already taken."""
    named: dict[str, Values] = {}
    for name, values in columns:
        while name in named:
            name = f"{name}_"
        named[name] = values
    return named
