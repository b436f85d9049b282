"""Turns a grid's columns of text into named, typed fields.

Parses a column's text as numbers, whichever marks it uses for decimals and thousands.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from sensorserve.common.missing import mark_missing
from sensorserve.common.units import is_unit, names_and_units
from sensorserve.tables.formats.cells import MISSING, NUMBER
from sensorserve.tables.formats.grid import LINE, Grid
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.timestamps import are_timestamps, fits_format

_AMBIGUOUS_MARK = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 may be just over one, or over a thousand.
_SURE_POINT = r"^[+-]?(?:0\.[0-9]+|[0-9]+\.(?:[0-9][0-9]?|[0-9]{4,}))$"
_GROUP_SEPARATORS = r"['\u2019 \u00a0\u2009\u202f]"
_NEARLY_A_NUMBER = r"^[<>≤≥~≈=$€£('\"]*\s*[+\-−–]?\s*[$€£]?[.,]?\d"  # noqa: RUF001
_OTHER_MARK = {".": ",", ",": "."}


def sentinels(missing: Iterable[str]) -> list[float]:
    """Returns the values of --missing that are finite numbers, sorted."""
    values = pl.Series(list(missing), dtype=pl.String).str.replace(",", ".")
    return sorted(
        {v for v in values.cast(pl.Float64, strict=False).drop_nulls() if math.isfinite(v)}
    )


def unparsed_table(source: str, grid: Grid, options: ReadOptions) -> Table:
    """Moves the grid's columns into fields. Numbers that are written as text stay text."""
    cells = [grid.cells.drop_in_place(name) for name in grid.cells.columns if name != LINE]
    timed, fields = _holding_timestamps(cells, options.time_format), []
    for values, header, unit_row, (name, unit) in zip(
        cells, grid.headers, grid.units, names_and_units(grid.headers), strict=True
    ):
        field = Field(name=name, header=header, unit=unit_row or unit, kind="text", values=values)
        if not values.count():
            field = replace(field, kind="empty")
        elif values.name in timed:
            field = replace(field, kind="time")
        elif values.dtype != pl.String:
            field = replace(field, kind="number")
        if header or field.kind != "empty":
            fields.append(field)
    return with_roles(Table(source, fields, grid.notes, None, grid.warnings), options)


def with_roles(table: Table, options: ReadOptions) -> Table:
    """Applies --unit, --ignore and --asset-column to the columns that the table has."""
    changed: dict[int, Field] = {}

    def change(name: str | None, **how: Any) -> None:
        if name and (found := table.get(name)):
            changed[id(found)] = replace(changed.get(id(found), found), **how)

    for name, unit in options.units.items():
        change(name, unit=unit)
    for name in options.ignore:
        change(name, role="ignored")
    if options.asset_column and (asset := table.get(options.asset_column)):
        change(options.asset_column, role="asset", kind="text", values=as_labels(asset.values))
    return replace(table, fields=[changed.get(id(field), field) for field in table.fields])


def as_labels(values: pl.Series) -> pl.Series:
    return values if values.dtype == pl.String else values.cast(pl.String).str.strip_suffix(".0")


def _holding_timestamps(columns: list[pl.Series], time_format: str | None) -> set[str]:
    samples = {c.name: c.drop_nulls().head(200) for c in columns if c.dtype == pl.String}
    found = are_timestamps(pl.concat([pl.Series(dtype=pl.String), *samples.values()]))
    timed, start = set(), 0
    for name, sample in samples.items():
        if 2 * found.slice(start, len(sample)).sum() > len(sample) or fits_format(
            sample, time_format
        ):
            timed.add(name)
        start += len(sample)
    return timed


@dataclass(frozen=True)
class FieldParser:
    """Parses one file's fields. Their decimal marks are evidence for each other."""

    source: str
    options: ReadOptions
    decimal: str | None  # What the format suggests.

    def parse(self, fields: list[Field], lines: Iterable[pl.Series]) -> list[Field]:
        """Empties `fields` as it goes, which frees their text. Each has its own `lines`."""
        marks = [decimal_marks(f.values) if _is_unparsed(f) else set() for f in fields]
        in_file = set().union(*marks) or set(self.decimal or "")
        markers, parsed = sentinels(self.options.missing), []
        for own, places in zip(marks, lines, strict=False):
            field = fields.pop(0)
            if _is_unparsed(field):
                proven = own or in_file
                mark = self.options.decimal or (next(iter(proven)) if len(proven) == 1 else None)
                field = self._parse_text(field, mark, places)
            if field.kind == "number":
                values = pl.Series(mark_missing(field.values.to_numpy(), markers))
                field = replace(field, values=values.set(~values.is_finite(), None))
            parsed.append(field)
        return parsed

    def _parse_text(self, field: Field, mark: str | None, lines: pl.Series) -> Field:
        text, options = field.values, self.options
        if options.missing:
            text = text.set(text.is_in(list(options.missing)).fill_null(False), None)
        forced = options.decimal is not None
        found = to_numbers(text, mark, forced=forced, lenient=options.bad_cells_missing)
        if not found.values.count():
            if text.str.contains(f"(?i)^{MISSING}$").all():
                return replace(field, kind="empty")
            if not found.mixed_units:
                return field
            mixed = (
                f"{self.source}: the column {field.name!r} is in several units: "
                f"{' and '.join(found.mixed_units)}. Export it in one, since nothing is converted."
            )
            return replace(field, mixed_units=found.mixed_units, fault=mixed)
        fault = field.fault
        if found.ambiguity:
            row, why = found.ambiguity
            place = f"{self.source}, line {lines[row]}"
            fault = f"{place}: {text[row][:40]!r} in column {field.name!r} {why}"
        unit = field.unit or found.unit
        return replace(
            field, kind="number", values=found.values, unit=unit, words=found.words, fault=fault
        )


def _is_unparsed(field: Field) -> bool:
    return field.kind == "text" and field.role != "asset"


@dataclass(frozen=True)
class Numbers:
    values: pl.Series
    unit: str | None = None  # Written after every number, as in "75 %".
    words: dict[str, int] = field(default_factory=dict)
    ambiguity: tuple[int, str] | None = None  # A row, and why it cannot be read for certain.
    mixed_units: tuple[str, ...] = ()  # As in "850 W" and "1.05 kW".


def decimal_marks(text: pl.Series) -> set[str]:
    """Returns the decimal marks that the column's first 20,000 cells use unambiguously.

    9,887,715 implies the point, but counts only if no cell shows its mark.
    """
    text = text.drop_nulls().head(20_000)
    if not text.str.contains(",", literal=True).any() and text.str.contains(_SURE_POINT).any():
        return {"."}  # The usual case, at a tenth of the cost.
    text = _normalise(text)[0]
    sure = text.filter(text.str.contains("[.,]") & ~text.str.contains(_AMBIGUOUS_MARK))
    read = {mark: sure.filter(_parse(sure, mark).is_not_null()) for mark in ".,"}
    shown = {mark for mark, cells in read.items() if cells.str.contains(mark, literal=True).any()}
    return shown or {mark for mark, cells in read.items() if len(cells)}


def to_numbers(text: pl.Series, mark: str | None, *, forced: bool, lenient: bool) -> Numbers:
    """Parses a column of text as numbers, with null for a cell that is not one.

    `mark` is the decimal mark, if known. Unless it is `forced`, 1,5 and 1.5 are both read.
    `lenient` takes a cell that is nearly a number as missing.
    """
    if mark and (plain := _parse_plain(text, mark)):
        return plain
    written = text
    text, units = _normalise(text)
    values = _parse(text, mark or ".")
    if not forced and values.null_count() > text.null_count():
        other = _OTHER_MARK[mark or "."]
        shown = text.str.contains(other, literal=True).fill_null(False) | (mark is None)
        values = values.fill_null(_parse(text.set(~shown, None), other))
    unread = values.is_null() & text.is_not_null()
    if values.is_null().all() and (truth := _parse_booleans(text)) is not None:
        return Numbers(truth)
    ambiguity = None
    if mark is None and (open_ := text.str.contains(_AMBIGUOUS_MARK)).any():
        ambiguity = open_.arg_true()[0], "could have a decimal or a thousands mark. Give --decimal."
    odd = unread & text.str.contains(_NEARLY_A_NUMBER) & ~text.str.contains(f"(?i)^{MISSING}$")
    if odd.any() and values.count() >= int((unread & ~odd).sum()) and values.count():
        advice = "Correct it, check --decimal, or give --missing with it or --bad-cells missing."
        ambiguity = (
            ambiguity if lenient else (odd.arg_true()[0], f"is not a plain number. {advice}")
        )
    elif odd.sum() > values.count():  # Labels such as "3B", of which a few are all digits.
        values = values.clear(len(values))
    unit, mixed = (units[0], ()) if len(units) == 1 else (None, units)
    return Numbers(values, unit, _commonest(written.filter(unread)), ambiguity, mixed)


def _parse_plain(text: pl.Series, mark: str) -> Numbers | None:
    """Parses a column of bare numbers and digit-free words in one pass. Returns None for others."""
    if mark == "," and text.str.contains(".", literal=True).any():
        return None
    pointed = text.str.replace(",", ".", literal=True) if mark == "," else text
    values = pointed.cast(pl.Float64, strict=False)
    unread = ~values.is_finite().fill_null(False)
    words = text.filter(unread).drop_nulls()
    if unread.all() or words.str.contains(r"\d").any():
        return None
    return Numbers(values.set(unread, None), words=_commonest(words))


def _commonest(words: pl.Series) -> dict[str, int]:
    counts = words.alias("word").value_counts().sort("count", "word", descending=[True, False])
    return dict(counts.head(5).iter_rows())


def _normalise(text: pl.Series) -> tuple[pl.Series, tuple[str, ...]]:
    """Returns the text prepared for parsing, and the units, if every number carries one.

    It removes a unit that they all share and the spaces or apostrophes between thousands, and turns
    the Unicode minus sign into a hyphen.
    """
    if not text.str.contains(r"[^\d.,+\-eE]").any():
        return text, ()
    text = text.str.replace_all("−", "-", literal=True)  # noqa: RUF001
    parts = text.str.extract_groups(rf"^({NUMBER})\s*([^\d\s.,].*)?$").struct.unnest()
    number, suffix = parts.to_series(0), parts.to_series(1)
    suffixes = suffix.filter(number.is_not_null()).unique(maintain_order=True).head(9)
    units = tuple(suffixes) if all(each and is_unit(each) for each in suffixes) else ()
    if len(units) == 1:
        text = number.str.strip_chars().fill_null(text)
    spaced = text.str.contains(rf"^[+-]?\d{{1,3}}(?:{_GROUP_SEPARATORS}\d{{3}})+(?:[.,]\d+)?$")
    return text.str.replace_all(_GROUP_SEPARATORS, "").zip_with(
        spaced.fill_null(False), text
    ), units


def _parse(text: pl.Series, mark: str) -> pl.Series:
    """Parses the text with this decimal mark, giving null where it is not a finite number."""
    group = _OTHER_MARK[mark]
    has_group = text.str.contains(group, literal=True).fill_null(False)
    if has_group.any():
        grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+(?:[{mark}]\d*)?$")
        text = text.str.replace_all(group, "", literal=True).set(has_group & ~grouped, None)
    values = text.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    return values.set(~values.is_finite().fill_null(True), None)


def _parse_booleans(text: pl.Series) -> pl.Series | None:
    """Returns ones and zeros for a column of nothing but TRUE and FALSE, and None otherwise."""
    values = text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None)
    return values if 0 < values.count() == text.count() else None
