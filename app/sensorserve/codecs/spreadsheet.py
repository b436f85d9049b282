"""Writes results as CSV that is safe to open in a spreadsheet."""

import polars as pl

from sensorserve.model.card import ModelCard
from sensorserve.model.result import QUALITIES, InferenceResult
from sensorserve.model.result_columns import flag_texts, number_columns, with_unique_names
from sensorserve.tables.cells import FORMULA, escape_formula
from sensorserve.tables.survey import says_when_or_where
from sensorserve.tables.table import Table


def timestamps(table: Table, card: ModelCard) -> list[pl.Series]:
    """Returns the columns that say when and where each row was taken, as text."""
    columns = []
    for field in table.fields:
        if any(table.get(column.name) is field for column in card.inputs + card.outputs):
            continue
        if says_when_or_where(field):
            text = field.values.cast(pl.String).alias(field.header or field.name)
            columns.append(
                text.str.strip_suffix(".0") if field.kind == "number" else _escape_formulas(text)
            )
    return columns


def _escape_formulas(text: pl.Series) -> pl.Series:
    return text.str.replace(FORMULA, "'$1")


def result_csv(
    card: ModelCard, times: list[pl.Series], result: InferenceResult, *, header: bool
) -> bytes:
    which, texts = flag_texts(card, result)
    columns = [
        *times,
        *(pl.Series(*column, nan_to_null=True) for column in number_columns(card, result)),
        pl.Series("quality", QUALITIES).gather(result.quality),
        _escape_formulas(pl.Series("flags", texts, pl.String)).gather(which),
    ]
    named = with_unique_names((escape_formula(column.name), column) for column in columns)
    return pl.DataFrame(named).write_csv(include_header=header).encode()
