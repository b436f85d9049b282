"""Defines the options for reading a file. It imports nothing slow, since --help needs it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from sensorserve.common.units import column_key
from sensorserve.common.zones import fixed_offset

NOT_MISSING = "none"  # As a value of --missing, it says that suspected sentinels are real.
_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)


class _Column(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def missing_values(self) -> Sequence[float]: ...


class _Card(Protocol):
    """The part of a model's card that names its sentinels. This package may not import the card."""

    @property
    def inputs(self) -> Sequence[_Column]: ...
    @property
    def outputs(self) -> Sequence[_Column]: ...
    @property
    def missing_values(self) -> Sequence[float]: ...


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The command line's file-reading flags. None lets the reader detect that setting."""

    missing: tuple[str, ...] = ()  # Each is VALUE or COLUMN=VALUE.
    units: Mapping[str, str] = field(default_factory=dict)
    delimiter: str | None = None  # A space stands for any run of white space.
    decimal: str | None = None
    header_line: int | None = None  # 0: there is no header.
    encoding: str | None = None
    sheet: str | None = None
    skip_lines: int = 0
    bad_cells_missing: bool = False
    date_order: str | None = None
    time_columns: tuple[str, ...] = ()
    time_format: str | None = None
    time_zone: str | None = None  # For times that have no zone.
    every: float | None = None  # Seconds.
    stale_after: float | None = None
    stale_after_by_tag: Mapping[str, float] = field(default_factory=dict)  # Infinite for never.
    tag_columns: tuple[str, ...] = ()
    value_column: str | None = None
    good_quality: tuple[str, ...] = ()
    asset_column: str | None = None
    one_asset: bool = False
    ignore: tuple[str, ...] = ()
    where_columns: tuple[str, ...] = ()  # Those that --where tests, which may pick one series.
    # These are no flags. They describe the model that the file is read for.
    model_columns: tuple[str, ...] = ()
    model_outputs: tuple[str, ...] = ()  # Those that are not inputs too. None of them is a clock.
    has_lags: bool = False  # It is to be trained on windows, whose order a counter can give.
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Each one's labels.
    whole_numbers: tuple[str, ...] = ()
    steady: tuple[str, ...] = ()  # The inputs that are logged on change.
    model_period: float | None = None  # It needs rows at this period.
    model_sentinels: tuple[tuple[str, str], ...] = ()  # A column, and a sentinel of its own.

    def categories_among(self, headers: Sequence[str]) -> dict[int, Sequence[str]]:
        """Returns the labels for each position whose header names a category."""
        labels = {column_key(name): labels for name, labels in self.categories.items()}
        keys = (column_key(header.removeprefix("# ")) for header in headers if labels)
        return {i: labels[key] for i, key in enumerate(keys) if key in labels}

    def missing_by_column(self) -> list[tuple[str, str]]:
        """Returns each column name and value that --missing or the model may pair."""
        given = (pair for text in self.missing for pair in column_value_pairs(text))
        return [*given, *self.model_sentinels]

    def sentinels_of(self, column_name: str) -> list[float]:
        """Returns the sentinels that are given for this column alone, sorted.

        A name may differ in case or have a unit, unless it is another of `model_columns`.
        """
        key, others = column_key(column_name), set(self.model_columns) - {column_name}
        return parse_sentinels(
            value
            for name, value in self.missing_by_column()
            if column_key(name) == key and name not in others
        )

    def with_sentinels_of(self, card: _Card, *others: _Card) -> "ReadOptions":
        """Returns these options with a model's sentinels. Of several, with those that all have."""
        cards = card, *others
        everywhere = set.intersection(*(set(each.missing_values) for each in cards))
        pairs = {
            (c.name, value) for each in cards for c in _columns(each) for value in c.missing_values
        }
        own = [
            (name, repr(value))
            for name, value in sorted(pairs)
            if all(_is_missing_for(each, name, value) for each in cards)
        ]
        return replace(
            self,
            missing=(*self.missing, *map(repr, sorted(everywhere))),
            model_sentinels=(*self.model_sentinels, *own),
        )


def _columns(card: _Card) -> list[_Column]:
    return [*card.inputs, *card.outputs]


def _is_missing_for(card: _Card, name: str, value: float) -> bool:
    """Returns whether the model takes this value as missing, or does not use the column at all."""
    columns = (column for column in _columns(card) if column.name == name)
    return value in card.missing_values or all(value in c.missing_values for c in columns)


def column_value_pairs(text: str) -> list[tuple[str, str]]:
    """Returns each way to read a --missing as COLUMN=VALUE, since either part may hold an "=".

    A value such as "<=0.5" names no column, and gives none.
    """
    pairs = ((text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text))
    return [(name.strip(), value.strip()) for name, value in pairs if name.strip("<>=!~ ")]


def parse_sentinels(missing: Iterable[str]) -> list[float]:
    """Returns the values of --missing that are finite numbers, sorted."""
    numbers = (text.replace(",", ".") for text in missing)
    values = {float(text) for text in numbers if _PLAIN_NUMBER.fullmatch(text)}
    return sorted(filter(math.isfinite, values))


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The flags that choose the rows to train on or to evaluate. Lengths of time are in seconds."""

    where: tuple[str, ...] = ()
    exclude_periods: tuple[str, ...] = ()
    lab: tuple[Path, ...] = ()
    lab_flags: str = ""
    lab_delay: float = 0
    average: float = 0
    lab_time: float | None = None  # Since midnight, for samples that have only a date.
    skip_unmatched: bool = False
    keep_held: bool = False


def is_zone(zone: str) -> bool:
    """Returns whether it is a region such as Europe/Berlin, UTC, or a fixed offset."""
    import polars as pl

    try:
        pl.Series(dtype=pl.Datetime).dt.replace_time_zone(zone)
    except (pl.exceptions.PolarsError, ValueError):
        return fixed_offset(zone) is not None
    return "/" in zone or fixed_offset(zone) is not None
