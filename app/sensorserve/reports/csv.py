"""Writes predictions and lab values as CSV, with formulas escaped for spreadsheets."""

import csv
import io
import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any

import polars as pl

from sensorserve.feedback.correction.replay import AssetState
from sensorserve.feedback.observation import Observation
from sensorserve.inference.result import (
    QUALITIES,
    InferenceResult,
    flag_texts,
    number_columns,
    with_unique_names,
)
from sensorserve.model.card import Column, ModelCard
from sensorserve.tables.columns.parse import as_labels
from sensorserve.tables.columns.roles import is_time_or_asset
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import FORMULA, escape_formula
from sensorserve.tables.table import Table
from sensorserve.tables.time.timeline import exact_times

log = logging.getLogger(__name__)


def timestamps(table: Table, card: ModelCard) -> list[pl.Series]:
    """Returns the columns that say when and where each row was taken, as text."""
    columns = []
    for field in table.fields:
        is_modelled = any(table.get(c.name) is field for c in card.inputs + card.outputs)
        if field.role == "asset" or (not is_modelled and is_time_or_asset(field)):
            text = as_labels(field.values).alias(field.header or field.name)
            columns.append(text if field.kind == "number" else _escape_formulas(text))
    return columns


def lab_times(table: Table, card: ModelCard) -> list[pl.Series]:
    """Returns, for a model with a delay and rows with dates, when the lab would see each value."""
    if not card.lab_delay or table.timeline is None or table.timeline.kind != "dates":
        return []
    try:
        (seconds,) = exact_times([table.timeline])
    except TableError as error:  # The predictions themselves need no dates.
        log.warning("There is no column lab_time. %s", error.with_hint())
        return []
    return [table.timeline.as_text(seconds + card.lab_delay).alias("lab_time")]


def result_csv(
    card: ModelCard,
    times: list[pl.Series],
    result: InferenceResult,
    later: Sequence[pl.Series],
    *,
    header: bool,
) -> bytes:
    """Returns the predictions as CSV, between the columns from `timestamps` and `lab_times`."""
    text_of_row, texts = flag_texts(card, result)
    columns = [
        *starmap(_as_column, number_columns(card, result)),
        pl.Series("quality", QUALITIES).gather(result.quality),
        _escape_formulas(pl.Series("flags", texts, pl.String)).gather(text_of_row),
        *later,
    ]
    # The times come first, but give way if one has the name of a prediction.
    named = with_unique_names((escape_formula(c.name), c) for c in [*columns, *times])
    names = [*named][len(columns) :] + [*named][: len(columns)]
    return (
        pl.DataFrame({name: named[name] for name in names})
        .write_csv(include_header=header)
        .encode()
    )


def observations_header(card: ModelCard) -> str:
    """Returns the first line of an export of lab values, after the BOM that Excel needs."""
    names = [f"{c.name} [{c.unit}]" if c.unit else c.name for c in card.inputs + card.outputs]
    return "\ufeff" + _to_csv([["time", "asset", "id", *map(escape_formula, names)]])


def observations_csv(
    card: ModelCard, observations: Iterable[Observation], states: Mapping[str, AssetState]
) -> str:
    """Returns the lab values as CSV rows that `train` reads, without a header.

    A cell is empty if its unit differs from the card's, or if its asset's state refuses it. So
    are readings that were taken with another lab delay or average.
    """
    rows, columns = [], card.inputs + card.outputs
    for sample in observations:
        refusals = state.refusals if (state := states.get(sample.asset)) else {}
        kept = {k: v for k, v in sample.measured.items() if sample.id not in refusals.get(k, ())}
        is_own = sample.recipe == (card.lab_delay, card.average)
        values = sample.features | kept if is_own else kept
        labels = sample.time.isoformat(), escape_formula(sample.asset), escape_formula(sample.id)
        rows.append(
            [
                *labels,
                *(_as_cell(c, values.get(c.name)) if sample.has(c) else None for c in columns),
            ]
        )
    return _to_csv(rows)


def _as_column(name: str, values: Any) -> pl.Series:
    column = pl.Series(name, values, nan_to_null=True)
    if column.dtype.is_float():  # Beside whole numbers it is float64, with no more true digits.
        return column.cast(pl.Float32)
    return _escape_formulas(column) if column.dtype == pl.String else column


def _as_cell(column: Column, value: float | str | None) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    return value if value is None or column.labels else column.shown(value)


def _escape_formulas(text: pl.Series) -> pl.Series:
    return text.str.replace(FORMULA, "'$1")


def _to_csv(cells: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    return text.getvalue()
