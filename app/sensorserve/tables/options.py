"""Defines the options for reading a file. It imports nothing slow, since --help needs it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sensorserve.common.units import column_key


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The command line's file-reading flags. None lets the reader detect that setting."""

    missing: tuple[str, ...] = ()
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
    tag_columns: tuple[str, ...] = ()
    value_column: str | None = None
    good_quality: tuple[str, ...] = ()
    asset_column: str | None = None
    one_asset: bool = False
    ignore: tuple[str, ...] = ()
    # These are no flags. They describe the model that the file is read for.
    model_columns: tuple[str, ...] = ()
    model_outputs: tuple[str, ...] = ()  # Those that are not inputs too. None of them is a clock.
    has_lags: bool = False  # It is to be trained on windows, whose order a counter can give.
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Each one's labels.
    whole_numbers: tuple[str, ...] = ()
    steady: tuple[str, ...] = ()  # The inputs that are logged on change.

    def categories_among(self, headers: Sequence[str]) -> dict[int, Sequence[str]]:
        """Returns the labels for each position whose header names a category."""
        labels = {column_key(name): labels for name, labels in self.categories.items()}
        keys = (column_key(header.removeprefix("# ")) for header in headers if labels)
        return {i: labels[key] for i, key in enumerate(keys) if key in labels}

    def with_sentinels(self, values: Iterable[float]) -> "ReadOptions":
        """Returns these options with more sentinel values, such as those of a model."""
        return replace(self, missing=(*self.missing, *map(repr, values)))


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The flags that choose the rows to train on or to evaluate. Lengths of time are in seconds."""

    where: tuple[str, ...] = ()
    exclude_periods: tuple[str, ...] = ()
    lab: tuple[Path, ...] = ()
    lab_flags: str = ""
    lab_delay: float = 0
    average: float = 0


def fixed_offset(zone: str) -> float | None:
    """Returns the seconds east of UTC for UTC or +01:00, and None for any other zone."""
    match = re.fullmatch(r"(?i)(?:utc|gmt|z|(?=[+-]))(?:([+-])([01]?\d)(?::?([0-5]\d))?)?", zone)
    if match is None:
        return None
    return (-1 if match[1] == "-" else 1) * (int(match[2] or 0) * 3600 + int(match[3] or 0) * 60)


def is_zone(zone: str) -> bool:
    """Returns whether it is a region such as Europe/Berlin, UTC, or a fixed offset."""
    import polars as pl

    try:
        pl.Series(dtype=pl.Datetime).dt.replace_time_zone(zone)
    except (pl.exceptions.PolarsError, ValueError):
        return fixed_offset(zone) is not None
    return "/" in zone or fixed_offset(zone) is not None
