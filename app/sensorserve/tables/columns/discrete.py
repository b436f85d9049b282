"""Marks the columns that a model takes as categories or whole numbers, and reads their labels."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array
from sensorserve.tables.columns.parse import as_labels, missing_texts
from sensorserve.tables.formats.cells import FORMULA, MISSING
from sensorserve.tables.options import ReadOptions, parse_sentinels
from sensorserve.tables.table import Field, Table

_UNKNOWN = -1.0  # As in model/categories.py, which this package may not import.
_ESCAPE = re.compile(f"^'(?={FORMULA[1:]})")
# What pandas adds to a whole number in a column with gaps, and the workbook reader to a fraction.
_NUMBER_SUFFIX = re.compile(r"(-?\d+)[.,]0+|(-?\d+\.\d+)e0")


def with_discrete_fields(fields: list[Field], options: ReadOptions) -> list[Field]:
    """Marks the discrete fields, before their text is parsed. A tag has one for each asset."""
    table = Table("", list({field.name: field for field in fields}.values()), [])
    whole = {field.name for name in options.whole_numbers if (field := table.get(name))}
    labels = {f.name: its for name, its in options.categories.items() if (f := table.get(name))}
    missing = missing_texts(fields, options)

    def marked(field: Field) -> Field:
        if field.name not in labels:
            return replace(field, discrete="integer") if field.name in whole else field
        values = _as_written_in(labels[field.name], as_labels(field.values), missing[field.name])
        return replace(field, kind="text", values=values, discrete="category")

    return [*map(marked, fields)]


def label_indices(field: Field, labels: Sequence[str]) -> Float64Array:
    """Returns each cell's index among the labels: -1 for other text, and NaN for an empty cell."""
    text = as_labels(field.values)
    indices = text.cast(pl.Enum(labels), strict=False).to_physical().cast(pl.Float64)
    return np.where(text.is_null().to_numpy(), np.nan, indices.fill_null(_UNKNOWN).to_numpy())


def _as_written_in(labels: Sequence[str], cells: pl.Series, missing: Sequence[str]) -> pl.Series:
    """Keeps labels and unknown text. Other cells become the label that they spell, or missing."""
    others = cells.filter(~cells.is_in(list(labels))).drop_nulls().unique()
    if others.is_empty():
        return cells
    known: dict[str, str | None] = {}  # With None for a spelling that two labels share.
    for label in labels:
        plain = _plain(label)
        known[plain] = None if plain in known else label
    is_sentinel = others.str.replace(",", ".").cast(pl.Float64, strict=False)
    is_missing = is_sentinel.is_in(parse_sentinels(missing)) | others.is_in(list(missing))
    is_missing |= others.str.contains(rf"(?i)^\s*{MISSING}?\s*$")
    meant = (
        known.get(_plain(text)) or (None if absent else text)
        for text, absent in zip(others, is_missing, strict=True)
    )
    return cells.replace(others, pl.Series(list(meant), dtype=pl.String))


def _plain(text: str) -> str:
    """Undoes what programs do to a label as they write it: TRUE, 3.0, '=x and padding."""
    text = unicodedata.normalize("NFC", text.strip())
    if number := _NUMBER_SUFFIX.fullmatch(text):
        return number[1] or number[2]
    return text.lower() if text.lower() in ("true", "false") else _ESCAPE.sub("", text)
