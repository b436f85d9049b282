"""Writes predictions as CSV, with formulas escaped for spreadsheets."""

import logging
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import polars as pl

from sensorserve.inference.result import (
    QUALITIES,
    InferenceResult,
    flag_texts,
    number_columns,
    with_unique_names,
)
from sensorserve.model.card import ModelCard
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


def _as_column(name: str, values: Any) -> pl.Series:
    column = pl.Series(name, values, nan_to_null=True)
    if column.dtype.is_float():  # Beside whole numbers it is float64, with no more true digits.
        return column.cast(pl.Float32)
    return _escape_formulas(column) if column.dtype == pl.String else column


def _escape_formulas(text: pl.Series) -> pl.Series:
    is_number = text.str.contains(r"^-[0-9]+(\.[0-9]+)?$").fill_null(False)  # As the class -1 is.
    return text.zip_with(is_number, text.str.replace(FORMULA, "'$1"))
