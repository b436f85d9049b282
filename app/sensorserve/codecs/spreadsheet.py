"""Writes results as CSV that is safe to open in a spreadsheet."""

import numpy as np
import polars as pl

from sensorserve.model.card import ModelCard
from sensorserve.model.result import FLAG_CODES, QUALITIES, InferenceResult
from sensorserve.tables.cells import FORMULA, escape_formula
from sensorserve.tables.survey import TIME_PART, is_timestamp, why_not_an_input
from sensorserve.tables.table import Table


def timestamps(table: Table, card: ModelCard) -> list[pl.Series]:
    """Returns the columns that say when and where each row was taken, as text."""
    columns = []
    for field in table.fields:
        if any(table.get(column.name) is field for column in card.inputs + card.outputs):
            continue
        if is_timestamp(field) or why_not_an_input(field) in (TIME_PART, "the asset"):
            text = field.values.cast(pl.String).alias(field.header or field.name)
            columns.append(
                text.str.strip_suffix(".0") if field.kind == "number" else _escape_formulas(text)
            )
    return columns


def _escape_formulas(text: pl.Series) -> pl.Series:
    return text.str.replace(FORMULA, "'$1")


def _to_csv(columns: list[pl.Series], *, header: bool = True) -> bytes:
    """Encodes the columns as CSV, adding an underscore to a name that is already taken."""
    named: dict[str, pl.Series] = {}
    for name, column in zip((escape_formula(c.name) for c in columns), columns, strict=True):
        while name in named:
            name += "_"
        named[name] = column
    return pl.DataFrame(named).write_csv(include_header=header).encode()


def result_csv(
    card: ModelCard, times: list[pl.Series], result: InferenceResult, *, header: bool
) -> bytes:
    parts = {"": result.predictions, "_lower": result.lower, "_upper": result.upper}
    numbers = [
        pl.Series(output.name + suffix, values[:, i], nan_to_null=True)
        for i, output in enumerate(card.outputs)
        for suffix, values in parts.items()
        if values is not None
    ]
    quality = pl.Series("quality", QUALITIES).gather(result.quality)
    return _to_csv([*times, *numbers, quality, _flags(card, result)], header=header)


def _flags(card: ModelCard, result: InferenceResult) -> pl.Series:
    flags = pl.Series("flags", dtype=pl.String).clear(len(result.quality))
    codes = result.all_flags(len(card.inputs))
    if codes is None or not len(rows := np.flatnonzero(codes.any(axis=1))):
        return flags
    patterns, which = np.unique(codes[rows], axis=0, return_inverse=True)
    about = [*(f"{column.name}: " for column in card.inputs), ""]
    texts = [
        "; ".join(about[i] + FLAG_CODES[each[i]] for i in np.flatnonzero(each)) for each in patterns
    ]
    return flags.scatter(rows, _escape_formulas(pl.Series(texts)).gather(which.ravel()))
