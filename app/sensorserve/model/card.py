"""The model card: a model's columns, scaling, accuracy, calibration and training recipe."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.common.conditions import ColumnName, Condition, Operand
from sensorserve.common.missing import mark_missing, sentinel_values
from sensorserve.common.units import column_key, same_unit, split_header
from sensorserve.model.categories import UNKNOWN, check_labels, label_text

COVERAGE = 0.9
MAX_WINDOW = 4096  # The rows that a network takes. An average may cover more.
MAX_REPEATS, SPIKE_ROWS = 256, 3  # The longest frozen-sensor limit; the spike check's window.
MAX_AXES = 13  # The dimensions of an operating point.
FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_WHOLE, MAX_WHOLE_FLOAT32 = 2**53 - 1, 2**24 - 1  # A larger one may have been rounded.
ColumnType = Literal["number", "integer", "category"]
TensorType = Literal["float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]
_Margin = Annotated[float, Meta(ge=0)]
_Positive = Annotated[float, Meta(gt=0)]
_Duration = Annotated[float, Meta(ge=0, le=4e8)]
_Setting = Annotated[float, Meta(ge=0, le=1e4)]


class Column(Struct, frozen=True, kw_only=True, dict=True):
    """One input or output, with its scaling and its training range, min to max.

    The network takes, or gives, (value - mean) / scale. An imported network may scale its readings
    itself, so `typical` and `spread` then give the readings' centre and standard deviation.

    In an array of readings or predictions, a category is the index of its label. Whole numbers and
    categories are never scaled, estimated or corrected.
    """

    name: Annotated[str, Meta(min_length=1)]
    unit: str | None = None
    mean: float
    scale: Annotated[float, Meta(gt=0)]
    min: float | None = None
    max: float | None = None
    typical: float | None = None
    spread: Annotated[float, Meta(gt=0)] | None = None
    type: ColumnType = "number"
    labels: list[str] | None = None  # A category's.
    optional: bool = False  # Whether this discrete input, if it is missing, is passed on as NaN.
    probability: bool = False  # Whether this output is a class's, which nobody can measure.
    holds: tuple[float, float] | None = None  # An input beyond these would overflow or be rounded.
    max_scaled: _Positive | None = None  # A larger scaled input may overflow inside the network.
    missing_values: list[float] = []  # Its own sentinels, besides the card's.
    steady: bool = False  # Whether it is logged on change, so that a value holds until the next.
    instant: bool = False  # Whether a model that averages takes it from the latest row instead.
    # If it is averaged, `min` and `max` are of the means, and one reading should be within these.
    reading_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if (self.type == "category") != (self.labels is not None):
            raise ValueError(f"{self.name!r} has labels if, and only if, it is a category")
        if self.labels is not None:
            check_labels(self.name, self.labels)
        if self.is_discrete and (self.mean, self.scale) != (0, 1):
            raise ValueError(f"{self.name!r} holds whole numbers or labels, so it cannot be scaled")

    @property
    def is_discrete(self) -> bool:
        """Whether it holds whole numbers or categories."""
        return self.type != "number"

    @property
    def is_quantity(self) -> bool:
        """Whether it is a number that can be measured, and so have an interval and a correction."""
        return not (self.is_discrete or self.probability)

    @property
    def valid_range(self) -> tuple[float, float] | None:
        """The least and the most that it can be in an array: its labels' indices, or `holds`."""
        return (0, len(self.labels) - 1) if self.labels else self.holds

    def index_of(self, value: object) -> float:
        """Returns a category's index: UNKNOWN for an unknown label, and NaN for None, NaN or ""."""
        if not (text := label_text(value)):
            return math.nan
        if isinstance(value, bool | np.bool_):  # The label may be spelt True or TRUE.
            spellings = text, text.title(), text.upper()
            text = next((spelt for spelt in spellings if spelt in self._indices), text)
        return self._indices.get(text, UNKNOWN)

    def shown(self, value: float) -> float | int | str | None:
        """Returns a value from an array as JSON has it. NaN and an unknown category are None."""
        if math.isnan(value):
            return None
        if self.labels is not None:
            return self.labels[int(value)] if 0 <= value < len(self.labels) else None
        return int(value) if self.type == "integer" and value % 1 == 0 else value

    def refusal(self, value: float) -> str:
        """Says why this input cannot hold the value."""
        low, high = self.holds or (-MAX_WHOLE, MAX_WHOLE)
        kind = "whole numbers" if self.type == "integer" else "numbers"
        why = "" if self.is_discrete else ", which float32 would round. Save it as a whole number"
        return f"{self.name} holds {kind} from {low:,.0f} to {high:,.0f}, not {value:.17g}{why}"

    @cached_property
    def _indices(self) -> dict[str, float]:
        return {label: float(i) for i, label in enumerate(self.labels or ())}

    @property
    def centre(self) -> float:
        """The typical reading."""
        return self.mean if self.typical is None else self.typical


class TensorSpec(Struct, frozen=True):
    """One tensor that the module takes or gives. It has the next `columns` of the card's columns.

    An input with more values than columns has them for each of the window's latest rows.
    """

    name: Annotated[str, Meta(min_length=1)]
    dtype: TensorType
    shape: list[Annotated[int, Meta(ge=1)]]  # Without the first dimension, which is the rows.
    columns: Annotated[int, Meta(ge=1)]

    @property
    def time_steps(self) -> int:
        """How many rows of the window an input holds."""
        return math.prod(self.shape) // self.columns


@dataclass(frozen=True)
class Errors:
    """One output's errors. `bias` is the mean of prediction minus truth."""

    mae: float
    rmse: float
    bias: float


@dataclass(frozen=True)
class Accuracy:
    """Each output's errors, on rows that the measured network was not fitted to.

    `baselines` has those of the `mean` and of a `linear` model on the same rows, and `without`
    those with each input missing in turn. A category has no errors, only its `share_right`.
    """

    method: str
    rows: int
    outputs: dict[str, Errors]
    baselines: dict[str, dict[str, Errors]] = field(default_factory=dict)
    without: dict[str, dict[str, Errors]] = field(default_factory=dict)
    share_right: dict[str, float] = field(default_factory=dict)  # For each discrete output.


class Margins(Struct, frozen=True):
    """Half the width of each output's 90% interval, on average over the validation rows."""

    complete: list[_Margin]
    without: list[list[_Margin]]  # With each input missing in turn.


class Curve(Struct, frozen=True):
    """A piecewise linear function of one column: the logarithm of a factor on a half-width."""

    column: Annotated[int, Meta(ge=0)]  # An index into the scaled inputs, then the outputs.
    knots: Annotated[list[float], Meta(min_length=1)]
    logs: list[Annotated[float, Meta(ge=-50, le=50)]]

    def __post_init__(self) -> None:
        if len(self.logs) != len(self.knots) or sorted(set(self.knots)) != self.knots:
            raise ValueError("a curve needs rising knots, and a value for each")


class Widths(Struct, frozen=True):
    """How the half-widths vary by row: each is its `base` times the factors of its `curves`."""

    base: list[_Margin]
    curves: list[Annotated[list[Curve], Meta(max_length=64)]]
    usual_distance: Annotated[float, Meta(gt=0)]  # The training rows' 99th percentile.


class SensorLimits(Struct, frozen=True):
    """The limits of the sensor checks, for each input. None turns that check off for it."""

    repeats: list[Annotated[int, Meta(ge=1, le=MAX_REPEATS)] | None]  # Equal readings in a row.
    steps: list[_Positive | None]  # A residual's jump, in standard deviations.
    residuals: list[_Positive | None]

    @property
    def rows_back(self) -> int:
        """How many earlier rows the checks use."""
        return 2 * max(limit or 0 for limit in self.repeats) + SPIKE_ROWS


class CorrectionSettings(Struct, frozen=True, kw_only=True):
    """The hyperparameters of one output's correction. feedback/correction has their units."""

    # The operating point's axes, as indices into the scaled inputs followed by this output.
    columns: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1, max_length=MAX_AXES)]
    weights: list[_Setting]  # Each axis is multiplied by its weight.
    size: _Setting  # The amplitude of the part that depends on the operating point.
    memory: _Positive  # That part's time constant.
    fast: _Setting  # The amplitude of the part that decays within a few samples.
    pull: _Positive  # Each innovation is clipped to this many half-widths.


@dataclass(frozen=True)
class Source:
    """A training file. A pipe has no `sha256`."""

    name: str
    sha256: str | None


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How `train` made the model. `first` and `last` are the times of its rows with a target."""

    files: list[Source]
    first: str | None
    last: str | None
    filters: list[str]
    command: str
    seed: int
    date: str
    versions: dict[str, str]


class ModelCard(Struct, frozen=True, kw_only=True, dict=True):
    """Everything about a model but its network. docs/models.md describes the fields."""

    inputs: Annotated[list[Column], Meta(min_length=1)]
    outputs: Annotated[list[Column], Meta(min_length=1)]
    description: str = ""
    accuracy: Accuracy | None = None
    missing_values: list[float] = []  # Readings that mean "no reading".
    precision: list[list[float]] | None = None  # The standardised inputs' inverse covariance.
    margins: Margins | None = None
    window: Annotated[int, Meta(ge=1, le=2**53)] = 1  # The rows that each answer needs.
    widths: Widths | None = None
    sensors: SensorLimits | None = None
    correction: list[CorrectionSettings] | None = None  # None means a plain offset.
    provenance: Provenance | None = None
    verified: bool = False  # Whether it has matched outputs from where it was trained.
    failed_checks: list[str] = []  # Why it goes live only when it is promoted.
    # The module's tensors, in the order of their columns. With none, it has one matrix.
    input_tensors: list[TensorSpec] = []
    output_tensors: list[TensorSpec] = []
    # The predictions' type. It is float64 if some are whole numbers that float32 could round.
    output_dtype: Literal["float32", "float64"] = "float32"
    float64_inputs: bool = False  # Whether the network takes its readings unrounded.
    fill_missing: bool = True  # Otherwise the network gets NaN for a missing number.
    # The recipe: how its training rows were prepared. Lengths of time are in seconds.
    period: Annotated[float, Meta(gt=0)] | None = None  # Between two rows.
    average: _Duration = 0  # The network takes the means over this long, which is the window.
    lab_delay: _Duration = 0  # How long a lab value's time lags its readings'.
    time_zone: str | None = None  # Of timestamps that have none.
    running_when: list[str] = []  # Conditions on its inputs. A row that fails one is stopped.

    def rows_back(self, *, checked: bool) -> int:
        """Returns how many earlier rows an answer depends on, with the sensor checks or without."""
        return self.window - 1 + (self.sensors.rows_back if checked and self.sensors else 0)

    @cached_property
    def network_window(self) -> int:
        """The rows that the network takes. If the model averages, that is one row of means."""
        return 1 if self.average else self.window

    @cached_property
    def averaged_rows(self) -> int:
        """The rows that each mean is taken over, which is 1 unless the model averages."""
        return self.window if self.average else 1

    @cached_property
    def reading_ranges(self) -> Float64Array:
        """[2, inputs]: the least and the most that one of the averaged readings should be."""
        return np.array([c.reading_range or (-np.inf, np.inf) for c in self.inputs]).T

    @cached_property
    def is_typed(self) -> bool:
        """Whether some input or output holds whole numbers or categories."""
        return any(column.is_discrete for column in self.inputs + self.outputs)

    @cached_property
    def input_dtype(self) -> Literal["float32", "float64"]:
        """The type of the matrix that the network takes. Whole numbers need float64."""
        is_wide = self.float64_inputs or any(c.type == "integer" for c in self.inputs)
        return "float64" if is_wide else "float32"

    @cached_property
    def latest_only(self) -> list[int]:
        """The positions of the inputs that a model over time takes from the latest row alone."""
        if self.window > self.network_window:
            return [i for i, c in enumerate(self.inputs) if c.instant or c.is_discrete]
        steps = (t.time_steps for t in self.input_tensors for _ in range(t.columns))
        return [i for i, count in enumerate(steps) if count == 1 < self.window]

    def sentinels_of(self, column: Column) -> list[float]:
        """Returns the values that mean "no reading" in a column: the card's, and its own."""
        return list(dict.fromkeys([*self.missing_values, *column.missing_values]))

    @cached_property
    def own_sentinels(self) -> list[Float64Array]:
        """The inputs' own sentinels, as rows of readings that are padded with NaN."""
        columns = (sentinel_values(column.missing_values) for column in self.inputs)
        return [*map(np.array, zip_longest(*columns, fillvalue=np.nan))]

    def mark_missing(self, readings: Float64Array) -> Float64Array:
        """Returns [..., inputs] readings with NaN for each sentinel. No category's index is one."""
        marked = mark_missing(readings, self.missing_values)
        for sentinels in self.own_sentinels:
            if (matches := readings == sentinels).any():
                marked = np.where(matches, np.nan, marked)
        if marked is not readings and self.is_typed:
            return np.where([c.type == "category" for c in self.inputs], readings, marked)
        return marked

    @cached_property
    def exact_inputs(self) -> list[tuple[int, float, float, bool]]:
        """For each input that can have `misfits`: its position, its range and if it is whole."""
        ranges = enumerate(self._exact_ranges.T.tolist())
        return [
            (i, low, high, bool(whole))
            for i, (low, high, whole) in ranges
            if whole or high < np.inf
        ]

    @np.errstate(invalid="ignore")
    def misfits(self, readings: Float64Array) -> Mask:
        """Returns which readings their inputs cannot hold, such as 1.5 for a whole number."""
        readings, (low, high, whole) = self.mark_missing(readings), self._exact_ranges
        return np.asarray((readings < low) | (readings > high) | (readings % 1 * whole > 0))

    @cached_property
    def _exact_ranges(self) -> Float64Array:
        ranges = [(*(c.holds or (-np.inf, np.inf)), c.type == "integer") for c in self.inputs]
        return np.array(ranges).T

    def __post_init__(self) -> None:
        sides = (self.inputs, self.input_tensors), (self.outputs, self.output_tensors)
        for columns, tensors in sides:
            if len({column.name for column in columns}) < len(columns):
                raise ValueError("two inputs or two outputs have the same name")
            if tensors and sum(tensor.columns for tensor in tensors) != len(columns):
                raise ValueError("its tensors do not fit its inputs and outputs")
        if self.fill_missing and any(column.optional for column in self.inputs):
            raise ValueError("an input can be optional only if fill_missing is false")
        if self.network_window > MAX_WINDOW:
            raise ValueError(f"its window is over {MAX_WINDOW:,} rows")
        if self.average and self.window not in (1, averaged_window(self.average, self.period)):
            raise ValueError("its window is not the rows that its average covers")
        if not all(_tests_inputs(Condition(text), self.inputs) for text in self.running_when):
            raise ValueError("its running_when does not fit its inputs")
        for tensors, most in (self.input_tensors, self.network_window), (self.output_tensors, 1):
            if any(math.prod(t.shape) % t.columns or t.time_steps > most for t in tensors):
                raise ValueError("a tensor's shape does not fit its columns")
        inputs, outputs = len(self.inputs), len(self.outputs)
        if self.margins is not None:
            rows = [self.margins.complete, *self.margins.without]
            if [len(row) for row in rows] != [outputs] * (1 + inputs):
                raise ValueError("its margins do not fit its inputs and outputs")
        if (widths := self.widths) is not None:
            last = max((curve.column for curves in widths.curves for curve in curves), default=0)
            if {len(widths.base), len(widths.curves)} != {outputs} or last >= inputs + outputs:
                raise ValueError("its widths do not fit its inputs and outputs")
        limits = self.sensors
        if limits and {len(limits.repeats), len(limits.steps), len(limits.residuals)} != {inputs}:
            raise ValueError("its sensor limits do not fit its inputs")
        if (settings := self.correction) is not None:
            fits = (max(c.columns) <= inputs and len(c.columns) == len(c.weights) for c in settings)
            if len(settings) != outputs or not all(fits):
                raise ValueError("its correction settings do not fit its inputs and outputs")
            if any(self.inputs[i].labels for c in settings for i in c.columns if i < inputs):
                raise ValueError("a category cannot be an axis of its correction")
        if self.precision is not None:
            if [len(row) for row in self.precision] != [inputs] * inputs:
                raise ValueError("its precision matrix does not fit its inputs")
            matrix = np.array(self.precision)
            if (matrix != matrix.T).any() or np.linalg.eigvalsh(matrix)[0] <= 0:
                raise ValueError("its precision matrix is not symmetric and positive definite")


def with_columns(tensors: list[TensorSpec]) -> list[tuple[TensorSpec, slice]]:
    """Pairs each of a card's input or output tensors with the positions of its columns."""
    ends = zip(tensors, accumulate(tensor.columns for tensor in tensors), strict=True)
    return [(tensor, slice(end - tensor.columns, end)) for tensor, end in ends]


def averaged_window(average: float, period: float | None) -> int:
    """Returns how many rows, one each period, lie in the last `average` seconds up to a row."""
    return max(1, math.ceil(average / period - 1e-6)) if period else 1


def running_conditions(conditions: Iterable[str], inputs: Sequence[Column]) -> list[str]:
    """Returns the parts of the conditions that test only these inputs, as a request allows."""
    parts = (part for text in conditions for part in Condition(text).parts())
    return list(dict.fromkeys(part.text for part in parts if _tests_inputs(part, inputs)))


def find_input(name: str, inputs: Sequence[Column]) -> int | None:
    """Returns the position of the input that a condition means by this name, if there is one."""
    if name in (names := [column.name for column in inputs]):
        return names.index(name)
    key, unit = column_key(name), split_header(name)[1]
    alike = [
        i for i, c in enumerate(inputs) if column_key(c.name) == key and same_unit(unit, c.unit)
    ]
    return alike[0] if len(alike) == 1 else None


def _tests_inputs(condition: Condition, inputs: Sequence[Column]) -> bool:
    """Returns whether it compares only inputs: numbers with numbers, and categories with text."""

    def kind(operand: Operand) -> str:
        if not isinstance(operand, ColumnName):
            return "text" if isinstance(operand, str) else "number"
        if (i := find_input(operand.name, inputs)) is None:
            return "unknown"
        return "category" if inputs[i].labels else "number"

    kinds = ({*map(kind, operands)} for _, operands in condition.comparisons)
    return all(pair in ({"number"}, {"category", "text"}) for pair in kinds)


def plain_columns(letter: str, count: int) -> list[Column]:
    """Returns columns with no scaling, named such as x1, x2, ..."""
    return [Column(name=f"{letter}{i + 1}", mean=0, scale=1) for i in range(count)]


def conformal_index(count: int, coverage: float = COVERAGE) -> int:
    """Returns the index, among `count` errors sorted by size, of the split conformal quantile."""
    return min(math.ceil((count + 1) * coverage), count) - 1


def means_and_scales(columns: list[Column]) -> tuple[Float64Array, Float64Array]:
    """Returns the columns' means and their scales."""
    return np.array([c.mean for c in columns]), np.array([c.scale for c in columns])
