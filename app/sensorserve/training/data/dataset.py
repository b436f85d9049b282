"""Chooses the columns and rows to learn from, and finds how much history each row has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from msgspec import structs

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.metrics import sample_known_rows
from sensorserve.model.card import FLOAT32_MAX, Column, averaged_window
from sensorserve.tables.columns.roles import (
    NotAnInput,
    describe_exclusion,
    is_timestamp,
    why_not_an_input,
)
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import Selection
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.averages import Averages
from sensorserve.tables.table import Field, Table

MIN_ROWS = 20  # With fewer, a 90% interval would rest on the largest error or two.
_OUTLIER_RANGES = 3
_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class Dataset:
    """Holds the training data, in engineering units, with NaN for a missing value."""

    inputs: list[Column]
    outputs: list[Column]
    readings: Float64Array  # By asset and then by time. A row with no target serves as history.
    network_inputs: Float64Array  # The readings or, with `average`, each target row's means.
    file_rows: Indices  # For each row of readings, its position in the files.
    strides: Indices  # For each row of readings, how far it is from the last. 0 starts a run.
    target_rows: Indices  # The rows of readings that have a target, in time order.
    history_rows: Indices  # For each target row, how many consecutive rows precede it.
    truth: Float64Array  # [target rows, outputs]
    seconds: Float64Array | None  # Each target row's time.
    has_time_zone: bool
    period: float | None
    average: float  # Seconds.
    dropped: dict[str, str]  # Each column that is left out, and why.

    def with_history(self, lags: int, max_rows: int) -> "Dataset":
        """Keeps the target rows that have `lags` rows of history, or a sample of `max_rows`."""
        usable = np.isfinite(self.truth) & (self.history_rows >= lags)[:, None]
        for column, count in zip(self.outputs, usable.sum(axis=0), strict=True):
            if count < MIN_ROWS:
                raise SensorserveError(
                    f"Only {count} values of {column.name!r} follow {lags} consecutive rows, and "
                    f"training needs {MIN_ROWS}. A gap or a removed row ends a run.",
                    hint="Give fewer --lags, or --every.",
                )
        kept = sample_known_rows(usable, max_rows)
        return replace(
            self,
            target_rows=self.target_rows[kept],
            history_rows=self.history_rows[kept],
            truth=self.truth[kept],
            seconds=None if self.seconds is None else self.seconds[kept],
        )


def make_dataset(
    history: History,
    targets: Sequence[str],
    inputs: Sequence[str],
    *,
    lagged: bool = False,
    selection: Selection | None = None,
) -> Dataset:
    """Selects the target and input columns, and the rows that have both a target and a reading.

    With no `inputs`, it takes every other column that can be an input. Unless it is `lagged`, the
    other rows do not count towards the ranges, and their times need not make sense. `selection`
    says how the lab's samples were joined, and so over which rows to average.
    """
    history, period = replace(history, order=np.arange(history.table.rows)), history.period
    average = selection.average if selection else 0
    try:
        history, strides = history.with_strides(
            None, averaged_window(average, period), quiet=not lagged
        )
    except TableError:
        if lagged:
            raise
        history, strides = history.only_kept(), np.zeros(history.kept.sum(), np.intp)
    table, run_starts = history.table, strides != 1
    if selection and average:
        table = _with_means(history, selection, targets)
    x_fields, y_fields, dropped = choose_fields(table, targets, inputs)
    readings = raw = np.column_stack([_numbers(field) for field in x_fields])
    if average:
        raw = np.column_stack([history.table.find(field.name).numbers() for field in x_fields])
    truth = np.column_stack([_numbers(field) for field in y_fields])
    blank, index = np.isnan(readings).all(axis=1), np.arange(len(readings))
    history_rows = index - np.maximum.accumulate(np.where(run_starts | np.roll(blank, 1), index, 0))
    rows = np.flatnonzero(~(blank | np.isnan(truth).all(axis=1)))
    rows = rows[history.order[rows].argsort()]
    x_columns = list(zip(x_fields, (readings if lagged else readings[rows]).T, strict=True))
    y_columns = list(zip(y_fields, truth[rows].T, strict=True))
    for field, values in y_columns:
        if (count := int(np.isfinite(values).sum())) < MIN_ROWS:
            raise SensorserveError(
                f"Training needs at least {MIN_ROWS} rows with a reading and a value of "
                f"{field.name!r}, and there are {count}."
            )
        if np.nanmin(values) == np.nanmax(values):
            raise SensorserveError(f"{field.name!r} is constant, so there is nothing to learn.")
    columns = [_describe(*column) for column in x_columns]
    return Dataset(
        inputs=[*map(_as_averaged, columns, x_fields, raw.T)] if average else columns,
        outputs=[_describe(*column) for column in y_columns],
        readings=raw,
        network_inputs=readings,
        file_rows=history.order,
        strides=strides,
        target_rows=rows,
        history_rows=history_rows[rows] * (not average),  # An averaged model takes no lags.
        truth=truth[rows],
        seconds=None if history.seconds is None else history.seconds[rows],
        has_time_zone=bool(history.table.timeline and history.table.timeline.zoned),
        period=period,
        average=average,
        dropped=dropped,
    )


def _with_means(history: History, selection: Selection, targets: Sequence[str]) -> Table:
    """Returns the table in which the row of each lab sample has the means of the readings."""
    assert history.sampled is not None
    table, rows = history.table, np.flatnonzero(~np.isnan(history.sampled))
    moments = history.sampled[rows] - selection.lab_delay
    averages = Averages(history, rows, moments, selection.average)
    results = {table.find(name).name for name in targets}

    def averaged(field: Field) -> Field:
        if field.kind != "number" or field.name in results or _is_instant(field):
            return field
        if why_not_an_input(field) is NotAnInput.CONSTANT:  # Rounding would make its means vary.
            return field
        means = pl.Series(averages.of(field.values.to_numpy()), nan_to_null=True)
        return replace(field, values=field.values.clone().scatter(rows, means))

    return replace(table, fields=[*map(averaged, table.fields)])


def _as_averaged(column: Column, field: Field, readings: Float64Array) -> Column:
    """Says how a model that averages takes this input.

    A reading that is out of range spoils a whole window, so it gets half the range as a margin.
    """
    if _is_instant(field):
        return structs.replace(column, instant=True)
    low, high = float(np.nanmin(readings)), float(np.nanmax(readings))
    margin = (high - low) / 2
    return structs.replace(column, reading_range=(low - margin, high + margin))


def _is_instant(field: Field) -> bool:
    """Returns whether a column holds times, counts or labels, of which a mean makes no sense."""
    kinds = NotAnInput.ROW_COUNTER, NotAnInput.TIME_PART, NotAnInput.LABEL
    return is_timestamp(field) or why_not_an_input(field) in kinds


def plausible_range(values: Float64Array) -> tuple[float, float]:
    """Returns the range of the central 99% of the values, widened each side by three times that."""
    sample = values[:: 1 + len(values) // _SAMPLE_ROWS]
    sample = np.sort(sample[np.isfinite(sample)])
    if len(sample) < 100:
        return -np.inf, np.inf
    low, high = sample[tail := len(sample) // 200 + 1], sample[-1 - tail]
    margin = _OUTLIER_RANGES * (high - low) or np.inf
    return float(low - margin), float(high + margin)


def choose_fields(
    table: Table, targets: Sequence[str], inputs: Sequence[str]
) -> tuple[list[Field], list[Field], dict[str, str]]:
    """Returns the inputs, the targets, and why each other column cannot be an input."""
    y_fields = [table.find(name).measured() for name in targets]
    x_fields = [table.find(name) for name in inputs]
    names = [field.name for field in y_fields + x_fields]
    if ignored := [field.name for field in y_fields + x_fields if field.role == "ignored"]:
        raise SensorserveError(f"{ignored[0]!r} is named by --ignore, and by --target or --input.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SensorserveError(f"{repeated[0]!r} is named twice in --target and --input.")
    if x_fields:
        return x_fields, y_fields, {}
    others = [field for field in table.fields if field.name not in names]
    has_target = np.any([np.isfinite(field.numbers()) for field in y_fields], axis=0)
    dropped = {f.name: why for f in others if (why := describe_exclusion(f, has_target))}
    if len(dropped) == len(others):
        reasons = "".join(f" {name!r} is {why}." for name, why in dropped.items())
        raise SensorserveError(f"No column is left to be an input.{reasons}")
    return [field for field in others if field.name not in dropped], y_fields, dropped


def _numbers(field: Field) -> Float64Array:
    values = field.numbers()
    if np.isnan(values).all():
        raise SensorserveError(f"The column {field.name!r} holds no number.")
    if abs(extreme := float(values[np.nanargmax(np.abs(values))])) > FLOAT32_MAX:
        raise SensorserveError(
            f"The column {field.name!r} holds {extreme!r}, which is too large for float32.",
            hint=f"If it stands for a failed reading, give --missing {extreme!r}.",
        )
    return values


def _describe(field: Field, values: Float64Array) -> Column:
    values = values[np.isfinite(values)]
    if not len(values):
        raise SensorserveError(f"{field.name!r} has no value in any row that has a target.")
    low, high = float(values.min()), float(values.max())
    mean = min(max(float(values.mean()), low), high)
    scale = (float(values.std()) if high > low else 0) or 1.0
    return Column(
        name=field.name,
        unit=field.unit,
        mean=mean,
        scale=scale,
        min=low,
        max=high,
        steady=field.steady,
    )
