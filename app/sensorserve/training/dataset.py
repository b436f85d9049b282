"""Chooses the columns and rows to learn from, and splits off the rows to validate on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sensorserve.errors import SensorserveError
from sensorserve.model.card import FLOAT32_MAX, Column
from sensorserve.tables.combine import History
from sensorserve.tables.survey import why_not_an_input
from sensorserve.tables.table import Field, Table
from sensorserve.tables.timestamps import Seconds

MIN_ROWS = 20
_VALIDATION_SHARE = 0.2
_VALIDATION_ROWS = (10, 50_000)  # A 90% interval needs nine rows.

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Dataset:
    """The rows to learn from, in engineering units and time order, with NaN for a missing value."""

    inputs: list[Column]
    outputs: list[Column]
    readings: NDArray[np.float64]
    truth: NDArray[np.float64]
    seconds: Seconds | None
    dropped: dict[str, str]  # Each column that is left out, and why.
    unusable_rows: int


def make_dataset(history: History, targets: Sequence[str], inputs: Sequence[str]) -> Dataset:
    """Selects the target and input columns, and the rows that have both a target and a reading.

    With no `inputs`, it takes every other column that can be an input.
    """
    history = history.without_filtered()
    table = history.table
    outs, ins = [table.find(name).measured() for name in targets], [*map(table.find, inputs)]
    if ignored := [field.name for field in (*outs, *ins) if field.role == "ignored"]:
        raise SensorserveError(f"{ignored[0]!r} is named by --ignore, and by --target or --input.")
    named = [field.name for field in (*outs, *ins)]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise SensorserveError(f"{repeated[0]!r} is named twice in --target and --input.")
    dropped: dict[str, str] = {}
    if not inputs:
        ins, dropped = _choose_inputs(table, named)
    readings, truth = (np.column_stack([_numbers(f) for f in fields]) for fields in (ins, outs))
    usable = ~(np.isnan(readings).all(axis=1) | np.isnan(truth).all(axis=1))
    seconds = history.seconds
    if not usable.all():
        readings, truth = readings[usable], truth[usable]
        seconds = None if seconds is None else seconds[usable]
    for field, values in zip(outs, truth.T, strict=True):
        if (count := int(np.isfinite(values).sum())) < MIN_ROWS:
            raise SensorserveError(
                f"Training needs at least {MIN_ROWS} rows with a reading and a value of "
                f"{field.name!r}, and there are {count}."
            )
        if np.nanmin(values) == np.nanmax(values):
            raise SensorserveError(f"{field.name!r} is constant, so there is nothing to learn.")
    return Dataset(
        [_describe(*each) for each in zip(ins, readings.T, strict=True)],
        [_describe(*each) for each in zip(outs, truth.T, strict=True)],
        readings,
        truth,
        seconds,
        dropped,
        int((~usable).sum()),
    )


def split(data: Dataset, *, shuffle: bool, seed: int) -> tuple[Rows, Rows]:
    """Returns the training rows and the validation rows, which hold enough of every output."""
    count = len(data.truth)
    order = np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)
    known = [np.flatnonzero(np.isfinite(values[order])) for values in data.truth.T]
    wanted = [np.clip(round(len(rows) * _VALIDATION_SHARE), *_VALIDATION_ROWS) for rows in known]
    start = min(rows[-n] for rows, n in zip(known, wanted, strict=True))
    for column, rows in zip(data.outputs, known, strict=True):
        if (rows < start).sum() < MIN_ROWS // 2:
            raise SensorserveError(
                f"{column.name!r} has too few values before the rows that validate the other "
                "targets. Train it as a model of its own, or give --split random."
            )
    return np.sort(order[:start]), np.sort(order[start:])


def _choose_inputs(table: Table, targets: list[str]) -> tuple[list[Field], dict[str, str]]:
    others = [field for field in table.fields if field.name not in targets]
    labelled = np.any(
        [np.isfinite(table.find(name).measured().numbers()) for name in targets], axis=0
    )
    dropped = {f.name: why for f in others if (why := why_not_an_input(f, labelled))}
    if len(dropped) == len(others):
        reasons = "".join(f" {name!r} is {why}." for name, why in dropped.items())
        raise SensorserveError(f"No column is left to be an input.{reasons}")
    return [field for field in others if field.name not in dropped], dropped


def _numbers(field: Field) -> NDArray[np.float64]:
    values = field.numbers()
    if np.isnan(values).all():
        raise SensorserveError(f"The column {field.name!r} holds no number.")
    if abs(extreme := float(values[np.nanargmax(np.abs(values))])) > FLOAT32_MAX:
        raise SensorserveError(
            f"The column {field.name!r} holds {extreme!r}, which is too large for float32. "
            f"If it stands for a failed reading, give --missing {extreme!r}."
        )
    return values


def _describe(field: Field, values: NDArray[np.float64]) -> Column:
    values = values[np.isfinite(values)]
    if not len(values):
        raise SensorserveError(f"{field.name!r} has no value in any row that has a target.")
    low, high = float(values.min()), float(values.max())
    mean = min(max(float(values.mean()), low), high)
    scale = (float(values.std()) if high > low else 0) or 1.0
    return Column(name=field.name, unit=field.unit, mean=mean, scale=scale, min=low, max=high)
