"""Decides which of a historian's quality codes mean that a value is good."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import polars as pl

from sensorserve.tables.columns.parse import as_labels
from sensorserve.tables.columns.roles import why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.table import Field, Table, TagSeries
from sensorserve.tables.time.names import subject

NO_QUALITY = "No quality column has a code of --good-quality, so every value is kept."
_NAME = re.compile(
    r"(?i).*quality(?:[\W_]*(?:code|detail|flag|\d+))?|status(?:[\W_]*(?:code|\d+))?|q|flags?"
    r"|questionable|(?:is[\W_]*)?(?:good|valid)|dataintegrity|validity|qualit(?:ä|ae)t"
)
_NAMED_AFTER_TAG = re.compile(r"(?i)(.*?)[\W_]*(?:quality|status)")  # As in "Flow Quality".
_GOOD = re.compile(r"(?i)good.*|ok|valid|normal|gut|approved|authori[sz]ed|final")
_BAD = re.compile(
    rf"(?i)(?:bad|uncertain|questionable|invalid|fail|fault|stale|suspect|reject|unreliable).*|{MISSING}"
)
_NUMERIC_CODE = re.compile(r"-?[0-9]{1,10}|0[xX][0-9a-fA-F]{1,8}")
_OPC_DA_GOOD = range(192, 256)
_OPC_UA_UNCERTAIN = 0x40000000  # And above it, bad.
_MAX_CODES = 16  # In a wide table, a column with more is a measurement.


def is_good_code(code: str | int) -> bool:
    """Returns whether one live reading's code is good. 0 is not, since it is bad in OPC DA."""
    if isinstance(code, str) and not code.isdecimal():
        return bool(_GOOD.fullmatch(code.strip()))
    return code is True or int(code) in _OPC_DA_GOOD


def is_quality(field: Field) -> bool:
    """Returns whether the column is named like a quality or status column."""
    return not field.discrete and bool(_NAME.fullmatch(field.name))


def as_codes(field: Field) -> Field:
    """Returns the column as text codes, with "192" for 192.0."""
    text = as_labels(field.values)
    decimal = {code: code[:-2] for code in text.drop_nulls().unique() if code[-2:] in (".0", ",0")}
    return replace(field, values=text.replace(decimal) if decimal else text)


def has_any_code(field: Field, codes: Collection[str]) -> bool:
    """Returns whether a column of few values has one of these codes."""
    if not codes or field.role or field.values.n_unique() > _MAX_CODES:
        return False
    present = as_codes(field).values.drop_nulls().unique()
    return not {code.casefold() for code in codes}.isdisjoint(code.casefold() for code in present)


def apply_table_quality(table: Table, good: Sequence[str]) -> Table:
    """Makes a wide table's bad values missing, by the quality column named after each column.

    A bare "Quality" may be a lab result, so it applies to its whole rows only if `good` fits it.
    """
    fields, count, applied = {field.name: field for field in table.fields}, 0, False
    for column in table.fields:
        if column.role or not (is_quality(column) or _NAMED_AFTER_TAG.fullmatch(column.name)):
            continue
        if column.discrete or column.kind == "empty" or column.values.n_unique() > _MAX_CODES:
            continue
        row_codes = as_codes(column).values
        codes = set(row_codes.drop_nulls().unique())
        bad, subjects = _bad_codes(column.name, codes, good), _subjects_of(column, table)
        if not subjects and is_quality(column) and has_any_code(column, good):
            subjects = [
                f
                for f in table.fields
                if _holds_readings(f) and not is_quality(f)
                if f.discrete or not why_not_an_input(f) or f.values.count() < table.rows
            ]
        unclear = bad is None and len(codes) > 1 if subjects else bad and column.kind == "text"
        if unclear and is_quality(column):
            table.warnings.append(
                f"If {column.name!r} marks bad values, give its good codes to --good-quality."
            )
        for field in subjects if bad is not None else ():
            values = _mask_bad(fields[field.name].values, row_codes, bad or ())
            count += fields[field.name].values.count() - values.count()
            fields[field.name], applied = replace(field, values=values), True
    if count:
        table.notes.append(f"{count:,} values of bad quality are missing.")
    if good and not applied:
        table.warnings.append(NO_QUALITY)
    return replace(table, fields=list(fields.values()))


def _subjects_of(column: Field, table: Table) -> list[Field]:
    """Returns the column that a quality column is named after, or else the one before it."""
    numbers = [
        f for f in table.fields if _holds_readings(f) and not _NAMED_AFTER_TAG.fullmatch(f.name)
    ]
    if (named := _NAMED_AFTER_TAG.fullmatch(column.name)) and named[1]:
        return [field for field in numbers if subject(field.name) == subject(named[1])]
    if sum(field.header == column.header for field in table.fields) < 2:  # Not one for each tag.
        return []
    pairs = pairwise(table.fields)
    return [before for before, field in pairs if field is column and _holds_readings(before)]


def _holds_readings(field: Field) -> bool:
    return field.kind == "number" or (field.discrete is not None and field.role != "asset")


def _mask_bad(values: pl.Series, row_codes: pl.Series, bad: Collection[str]) -> pl.Series:
    return values.set(row_codes.is_in(list(bad)).fill_null(False), None) if bad else values


def apply_series_quality(
    series: Sequence[TagSeries], good: Sequence[str]
) -> tuple[list[TagSeries], int]:
    """Makes the series' bad values missing. Returns the series, and the count of those values.

    All files' codes are applied together, since 0 is bad beside 192, and good alone.
    """
    codes: dict[str, set[str]] = defaultdict(set)
    for tag in series:
        for field in tag.quality:
            codes[field.name].update(field.values.drop_nulls().unique())
    bad = {name: _bad_codes(name, seen, good) for name, seen in codes.items()}
    cleaned, count = [], 0
    for tag in series:
        values, unknown = tag.field.values, [f for f in tag.quality if bad[f.name] is None]
        for field in tag.quality:
            values = _mask_bad(values, field.values, bad[field.name] or ())
        for field in unknown:  # It may only say more about values that another column rejects.
            left = field.values.filter(values.is_not_null()).drop_nulls()
            if len(unknown) == len(tag.quality) or left.n_unique() > 1:
                listed = ", ".join(repr(code[:40]) for code in sorted(codes[field.name])[:8])
                raise TableError(
                    f"{tag.timeline.source}: it is not known which of {listed} in {field.name!r} "
                    "mean a good value.",
                    hint=f"Give each to --good-quality, or give --ignore {field.name!r}.",
                )
        count += tag.field.values.count() - values.count()
        cleaned.append(replace(tag, field=replace(tag.field, values=values), quality=()))
    return cleaned, count


def _bad_codes(name: str, codes: set[str], good: Collection[str]) -> set[str] | None:
    """Returns the codes that mean a bad value, or None if they follow no known convention."""
    if {code.lower() for code in codes} <= {"true", "false", "0", "1"}:
        if re.fullmatch("(?i)questionable", name):
            return {code for code in codes if code.lower() in ("true", "1")}
        if re.search("(?i)(?:good|(?<!in)valid)$", name):
            return {code for code in codes if code.lower() in ("false", "0")}
    if good:
        given = {code.casefold() for code in good}
        bad = {code for code in codes if code.casefold() not in given}
        return bad if bad != codes else None
    if {code.lower() for code in codes} <= {"true", "false"}:
        says_bad = "true" if "flag" in name.lower() else "false"
        return {code for code in codes if code.lower() == says_bad}
    words = {code for code in codes if not _NUMERIC_CODE.fullmatch(code)}
    if not all(_GOOD.fullmatch(word) or _BAD.fullmatch(word) for word in words):
        return None
    numbers = {code: int(code, 16 if "x" in code.lower() else 10) for code in codes - words}
    bad = {word for word in words if not _GOOD.fullmatch(word)}
    if all(n <= 0 or n >= _OPC_UA_UNCERTAIN for n in numbers.values()):
        return bad | {code for code, n in numbers.items() if n}
    if any(n in _OPC_DA_GOOD for n in numbers.values()):  # A vendor may use the upper bits.
        return bad | {code for code, n in numbers.items() if n % 256 not in _OPC_DA_GOOD}
    return bad if set(numbers.values()) in ({1}, {100}) else None
