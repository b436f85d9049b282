"""Writes results as CSV that is safe to open in a spreadsheet.

Exports observations as CSV that `train` reads.
"""

import csv
import io
from collections.abc import Iterable, Mapping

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
from sensorserve.model.card import ModelCard
from sensorserve.tables.columns.roles import says_when_or_where
from sensorserve.tables.formats.cells import FORMULA, escape_formula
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


def header(card: ModelCard) -> str:
    names = [f"{c.name} [{c.unit}]" if c.unit else c.name for c in card.inputs + card.outputs]
    return "\ufeff" + _to_csv(
        [["time", "asset", "id", *map(escape_formula, names)]]
    )  # Excel needs the BOM.


def rows(
    card: ModelCard, observations: Iterable[Observation], states: Mapping[str, AssetState]
) -> str:
    """Returns the observations as CSV rows, without a header.

    A cell is empty if its unit differs from the card's, or if `states` records it as refused.
    """

    def cells(each: Observation) -> list[object]:
        state = states.get(each.asset)
        refused = state.refusals.get(each.id, {}) if state else {}
        values = each.features | {k: v for k, v in each.measured.items() if k not in refused}
        numbers = (values.get(c.name) if each.fits(c) else None for c in card.inputs + card.outputs)
        return [
            each.time.isoformat(),
            escape_formula(each.asset),
            escape_formula(each.id),
            *numbers,
        ]

    return _to_csv(map(cells, observations))


def _to_csv(cells: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    return text.getvalue()
