"""Parses columns of text into typed fields, whichever marks their numbers use."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from sensorserve.common.missing import mark_missing
from sensorserve.common.units import is_unit, names_and_units
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING, NUMBER
from sensorserve.tables.formats.raw_table import LINE, RawTable
from sensorserve.tables.options import ReadOptions, column_value_pairs, parse_sentinels
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.timestamps import are_timestamps, fits_format

_AMBIGUOUS_MARK = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 may be just over one, or over a thousand.
_SURE_POINT = r"^[+-]?(?:0\.[0-9]+|[0-9]+\.(?:[0-9][0-9]?|[0-9]{4,}))$"
_GROUP_SEPARATORS = r"['\u2019 \u00a0\u2009\u202f]"
_NEARLY_A_NUMBER = r"^[<>≤≥~≈=$€£('\"]*\s*[+\-−–]?\s*[$€£]?[.,]?\d"  # noqa: RUF001
_IS_MISSING = f"(?i)^{MISSING}$"
_OTHER_MARK = {".": ",", ",": "."}


def missing_texts(fields: Iterable[Field], options: ReadOptions) -> dict[str, tuple[str, ...]]:
    """Returns the values of --missing that apply to each field, by the field's name."""
    table = Table("", list({field.name: field for field in fields}.values()), [])
    texts = {field.name: options.missing for field in table.fields}
    for name, value in options.missing_by_column():
        if field := table.get(name):
            texts[field.name] += (value,)
    return texts


def unparsed_table(source: str, raw: RawTable, options: ReadOptions) -> Table:
    """Moves the raw table's columns into fields. Numbers that are written as text stay text."""
    cells = [raw.cells.drop_in_place(name) for name in raw.cells.columns if name != LINE]
    timed, fields = _timestamp_columns(cells, options.time_format), []
    for values, header, unit_row, (name, unit) in zip(
        cells, raw.headers, raw.units, names_and_units(raw.headers), strict=True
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
    return with_roles(Table(source, fields, raw.notes), options)


def with_roles(table: Table, options: ReadOptions) -> Table:
    """Applies --unit, --ignore and --asset-column to the columns that the table has."""
    changed: dict[int, Field] = {}

    def change(name: str | None, **changes: Any) -> None:
        if name and (field := table.get(name)):
            changed[id(field)] = replace(changed.get(id(field), field), **changes)

    for name, unit in options.units.items():
        change(name, unit=unit)
    for name in options.ignore:
        change(name, role="ignored")
    if options.asset_column and (asset := table.get(options.asset_column)):
        change(options.asset_column, role="asset", kind="text", values=as_labels(asset.values))
    return replace(table, fields=[changed.get(id(field), field) for field in table.fields])


def as_labels(values: pl.Series) -> pl.Series:
    """Returns the values as text, with "3" for the number 3.0."""
    if values.dtype == pl.String:
        return values
    values = values.fill_nan(None) if values.dtype.is_float() else values
    return values.cast(pl.String).str.strip_suffix(".0")


def _timestamp_columns(columns: list[pl.Series], time_format: str | None) -> set[str]:
    samples = {c.name: c.drop_nulls().head(200) for c in columns if c.dtype == pl.String}
    matches = are_timestamps(pl.concat([pl.Series(dtype=pl.String), *samples.values()]))
    timed, start = set(), 0
    for name, sample in samples.items():
        mostly_times = 2 * matches.slice(start, len(sample)).sum() > len(sample)
        if mostly_times or fits_format(sample, time_format):
            timed.add(name)
        start += len(sample)
    return timed


@dataclass(frozen=True)
class FieldParser:
    """Parses one file's fields. A column whose decimal mark is unclear takes the others'."""

    source: str
    options: ReadOptions
    decimal: str | None  # The format's usual decimal mark.

    def parse(self, fields: list[Field], lines: Iterable[pl.Series]) -> list[Field]:
        """Parses each field, given its line numbers. It empties `fields`, to free their text."""
        marks = [_decimal_marks(f.values) if _is_unparsed(f) else set() for f in fields]
        in_file = set().union(*marks) or set(self.decimal or "")
        texts, parsed = missing_texts(fields, self.options), []
        for in_column, field_lines in zip(marks, lines, strict=False):
            field = fields.pop(0)
            missing = texts[field.name]
            if _is_unparsed(field):
                proven = in_column or in_file
                mark = self.options.decimal or (next(iter(proven)) if len(proven) == 1 else None)
                field = self._parse_text(field, mark, field_lines, missing)
            if field.kind == "number":
                values = pl.Series(mark_missing(field.values.to_numpy(), parse_sentinels(missing)))
                field = replace(field, values=values.set(~values.is_finite(), None))
            parsed.append(field)
        return parsed

    def _parse_text(
        self, field: Field, mark: str | None, lines: pl.Series, missing: tuple[str, ...]
    ) -> Field:
        """Parses a column as numbers if it holds any. `mark` is the decimal mark, if known."""
        text = field.values
        if missing:
            text = text.set(text.is_in(list(missing)).fill_null(False), None)
        # A cell such as "ERR=5" is counted, to show that this --missing names no column.
        counts = {
            word: int((field.values == word).sum()) for word in filter(column_value_pairs, missing)
        }
        field = replace(field, missing_words={word: n for word, n in counts.items() if n})
        if mark and (values := _parse_plain(text, mark)) is not None:
            return _as_numeric(field, text, values)
        cells, units = _normalise(text)
        values = _parse(cells, mark or ".")
        if not self.options.decimal and values.null_count() > cells.null_count():
            other = _OTHER_MARK[mark or "."]  # Both 1,5 and 1.5 are read.
            has_other = cells.str.contains(other, literal=True).fill_null(False) | (mark is None)
            values = values.fill_null(_parse(cells.set(~has_other, None), other))
        if not values.count() and (booleans := _parse_booleans(cells)) is not None:
            return _as_numeric(field, text, booleans)
        unparsed = values.is_null() & cells.is_not_null()
        near = unparsed & cells.str.contains(_NEARLY_A_NUMBER) & ~cells.str.contains(_IS_MISSING)
        has_typos = near.any() and values.count() >= max(1, int((unparsed & ~near).sum()))
        # Labels such as "3B" stay text, even if a few of them are all digits.
        if not values.count() or (not has_typos and near.sum() > values.count()):
            return self._as_non_numeric(field, text, units)

        def fault_at(rows: pl.Series, problem: str, hint: str) -> TableError:
            row = rows.arg_true()[0]
            cell = f"{text[row][:40]!r} in column {field.name!r}"
            return TableError(f"{self.source}, line {lines[row]}: {cell} {problem}.", hint=hint)

        fault = field.fault
        if has_typos and not self.options.bad_cells_missing:
            hint = "Correct it, check --decimal, or give --missing with it or --bad-cells missing."
            fault = fault_at(near, "is not a plain number", hint)
        elif mark is None and (rows := cells.str.contains(_AMBIGUOUS_MARK)).any():
            fault = fault_at(rows, "could have a decimal or a thousands mark", "Give --decimal.")
        unit = field.unit or (units[0] if len(units) == 1 else None)
        return _as_numeric(replace(field, unit=unit, fault=fault), text, values)

    def _as_non_numeric(self, field: Field, text: pl.Series, units: tuple[str, ...]) -> Field:
        if text.str.contains(_IS_MISSING).all():
            return replace(field, kind="empty")
        if len(units) < 2:
            return field
        fault = TableError(
            f"{self.source}: the column {field.name!r} is in several units: "
            f"{' and '.join(units)}. Export it in one, since nothing is converted."
        )
        return replace(field, mixed_units=units, fault=fault)


def _is_unparsed(field: Field) -> bool:
    return field.kind == "text" and field.role != "asset" and field.discrete != "category"


def _as_numeric(field: Field, text: pl.Series, values: pl.Series) -> Field:
    """Gives a field its parsed values, and counts the commonest words that became missing."""
    counts = text.filter(values.is_null()).drop_nulls().alias("word").value_counts()
    commonest = counts.sort("count", "word", descending=[True, False]).head(5)
    words = {**field.missing_words, **dict(commonest.iter_rows())}
    return replace(field, kind="number", values=values, missing_words=words)


def _decimal_marks(text: pl.Series) -> set[str]:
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


def _parse_plain(text: pl.Series, mark: str) -> pl.Series | None:
    """Parses a column of bare numbers and digit-free words in one pass. Returns None for others."""
    if mark == "," and text.str.contains(".", literal=True).any():
        return None
    pointed = text.str.replace(",", ".", literal=True) if mark == "," else text
    values = pointed.cast(pl.Float64, strict=False)
    unparsed = ~values.is_finite().fill_null(False)
    if unparsed.all() or text.filter(unparsed).str.contains(r"\d").any():
        return None
    return values.set(unparsed, None)


def _normalise(text: pl.Series) -> tuple[pl.Series, tuple[str, ...]]:
    """Strips a shared unit and thousands separators. Returns the units too, if all have one."""
    if not text.str.contains(r"[^\d.,+\-eE]").any():
        return text, ()
    text = text.str.replace_all("−", "-", literal=True)  # noqa: RUF001
    text = text.str.replace(r"^([+-]) +(\d)", "$1$2")  # A logger may pad between sign and digits.
    parts = text.str.extract_groups(rf"^({NUMBER})\s*([^\d\s.,].*)?$").struct.unnest()
    number, suffix = parts.to_series(0), parts.to_series(1)
    suffixes = suffix.filter(number.is_not_null()).unique(maintain_order=True).head(9)
    units = tuple(suffixes) if all(unit and is_unit(unit) for unit in suffixes) else ()
    if len(units) == 1:
        text = number.str.strip_chars().fill_null(text)
    spaced = text.str.contains(rf"^[+-]?\d{{1,3}}(?:{_GROUP_SEPARATORS}\d{{3}})+(?:[.,]\d+)?$")
    joined = text.str.replace_all(_GROUP_SEPARATORS, "")
    return joined.zip_with(spaced.fill_null(False), text), units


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
