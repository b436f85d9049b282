"""Chooses the columns and rows to learn from, and finds how much history each row has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.metrics import spaced
from sensorserve.model.card import FLOAT32_MAX, Column
from sensorserve.tables.columns.roles import why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.timestamps import Seconds

MIN_ROWS = 20
_WILD_RANGES = 3
_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class Dataset:
    """What there is to learn from, in engineering units, with NaN for a missing value."""

    inputs: list[Column]
    outputs: list[Column]
    readings: Float64Array  # By asset and then by time. A row with no target is history.
    places: Indices  # Where each of those was in the history.
    starts: Mask  # Whether each does not follow on from the one before.
    rows: Indices  # Those with a target, in time order. The next three have an entry for each.
    depth: Indices  # How many consecutive rows precede it.
    truth: Float64Array
    seconds: Seconds | None
    zoned: bool
    period: float | None
    dropped: dict[str, str]  # Each column that is left out, and why.
    unusable_rows: int
    wild: list[str]  # A warning for each column that holds values far from all its others.

    def with_history(self, lags: int, most: int) -> "Dataset":
        """Returns the rows that have that much history, or about `most` of them."""
        known = np.isfinite(self.truth) & (self.depth >= lags)[:, None]
        for column, count in zip(self.outputs, known.sum(axis=0), strict=True):
            if count < MIN_ROWS:
                raise SensorserveError(
                    f"Only {count} values of {column.name!r} follow {lags} consecutive rows, and "
                    f"training needs {MIN_ROWS}. A gap or a removed row ends a run. Give fewer "
                    "--lags, or --every."
                )
        kept = spaced(known, most)
        seconds = None if self.seconds is None else self.seconds[kept]
        return replace(
            self,
            rows=self.rows[kept],
            depth=self.depth[kept],
            truth=self.truth[kept],
            seconds=seconds,
        )


def make_dataset(
    history: History, targets: Sequence[str], inputs: Sequence[str], *, lagged: bool = False
) -> Dataset:
    """Selects the target and input columns, and the rows that have both a target and a reading.

    With no `inputs`, it takes every other column that can be an input. Unless it is `lagged`, the
    other rows do not count towards the ranges, and their times need not make sense.
    """
    history, period = replace(history, order=np.arange(history.table.rows)), history.period
    try:
        history, starts = history.with_run_starts(quiet=not lagged)
    except TableError:
        if lagged:
            raise
        history, starts = history.without_filtered(), np.ones(history.kept.sum(), bool)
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
    blank, at = np.isnan(readings).all(axis=1), np.arange(len(readings))
    depth = at - np.maximum.accumulate(np.where(starts | np.roll(blank, 1), at, 0))
    rows = np.flatnonzero(~(blank | np.isnan(truth).all(axis=1)))
    rows = rows[history.order[rows].argsort()]
    truth, seconds = truth[rows], history.seconds
    for field, values in zip(outs, truth.T, strict=True):
        if (count := int(np.isfinite(values).sum())) < MIN_ROWS:
            raise SensorserveError(
                f"Training needs at least {MIN_ROWS} rows with a reading and a value of "
                f"{field.name!r}, and there are {count}."
            )
        if np.nanmin(values) == np.nanmax(values):
            raise SensorserveError(f"{field.name!r} is constant, so there is nothing to learn.")
    described = slice(None) if lagged else rows
    return Dataset(
        [
            _describe(field, values[described])
            for field, values in zip(ins, readings.T, strict=True)
        ],
        [_describe(*each) for each in zip(outs, truth.T, strict=True)],
        readings,
        history.order,
        starts,
        rows,
        depth[rows],
        truth,
        None if seconds is None else seconds[rows],
        bool(table.timeline and table.timeline.zoned),
        period,
        dropped,
        len(readings) - len(rows),
        [*filter(None, map(_wild_values, [*outs, *ins], [*truth.T, *readings[described].T]))],
    )


def plausible_range(values: Float64Array) -> tuple[float, float]:
    """Returns the range of the central 99% of the values, with three times its width each side."""
    known = values[:: 1 + len(values) // _SAMPLE_ROWS]
    known = np.sort(known[np.isfinite(known)])
    if len(known) < 100:
        return -np.inf, np.inf
    low, high = known[cut := len(known) // 200 + 1], known[-1 - cut]
    reach = _WILD_RANGES * (high - low) or np.inf
    return float(low - reach), float(high + reach)


def _wild_values(field: Field, values: Float64Array) -> str | None:
    low, high = plausible_range(values)
    if not len(wild := values[(values < low) | (values > high)]):
        return None
    worst = wild[np.abs(wild - (low + high) / 2).argmax()]
    return (
        f"{field.name!r} has {len(wild):,} value{'s' * (len(wild) > 1)} far from all its others, "
        f"such as {worst:.10g}. If that is a fault, remove it with --missing or --where: it "
        "distorts the scaling, the gains and the errors."
    )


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


def _numbers(field: Field) -> Float64Array:
    values = field.numbers()
    if np.isnan(values).all():
        raise SensorserveError(f"The column {field.name!r} holds no number.")
    if abs(extreme := float(values[np.nanargmax(np.abs(values))])) > FLOAT32_MAX:
        raise SensorserveError(
            f"The column {field.name!r} holds {extreme!r}, which is too large for float32. "
            f"If it stands for a failed reading, give --missing {extreme!r}."
        )
    return values


def _describe(field: Field, values: Float64Array) -> Column:
    values = values[np.isfinite(values)]
    if not len(values):
        raise SensorserveError(f"{field.name!r} has no value in any row that has a target.")
    low, high = float(values.min()), float(values.max())
    mean = min(max(float(values.mean()), low), high)
    scale = (float(values.std()) if high > low else 0) or 1.0
    return Column(name=field.name, unit=field.unit, mean=mean, scale=scale, min=low, max=high)
