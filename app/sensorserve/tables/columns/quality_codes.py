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
from sensorserve.tables.reshape.series import Series
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.detect import subject

NO_QUALITY = "No quality column has a code of --good-quality, so every value is kept."
_NAME = re.compile(
    r"(?i).*quality(?:[\W_]*(?:code|detail|flag|\d+))?|status(?:[\W_]*(?:code|\d+))?|q|flags?"
    r"|questionable|(?:is[\W_]*)?(?:good|valid)|dataintegrity|validity|qualit(?:ä|ae)t"
)
_OWN_NAME = re.compile(r"(?i)(.*?)[\W_]*(?:quality|status)")  # As in "Flow Quality".
_GOOD = re.compile(r"(?i)good.*|ok|valid|normal|gut|approved|authori[sz]ed|final")
_BAD = re.compile(
    rf"(?i)(?:bad|uncertain|questionable|invalid|fail|fault|stale|suspect|reject|unreliable).*|{MISSING}"
)
_OPC_DA_GOOD = range(192, 256)
_OPC_UA_UNCERTAIN = 0x40000000  # And above it, bad.
_MOST_CODES = 16  # In an ordinary table, a column with more is a measurement.


def is_good_code(code: str | int) -> bool:
    """Judges one live reading's code. 0 is good in OPC UA but bad in OPC DA, so it is not good."""
    if isinstance(code, str) and not code.isdecimal():
        return bool(_GOOD.fullmatch(code.strip()))
    return code is True or int(code) in _OPC_DA_GOOD


def is_quality(field: Field) -> bool:
    return bool(_NAME.fullmatch(field.name))


def as_codes(field: Field) -> Field:
    """Returns it as text, with 192 for 192.0."""
    text = as_labels(field.values)
    decimal = {code: code[:-2] for code in text.drop_nulls().unique() if code[-2:] in (".0", ",0")}
    return replace(field, values=text.replace(decimal) if decimal else text)


def holds_any(field: Field, codes: Collection[str]) -> bool:
    """Returns whether a column of few values has one of these."""
    if not codes or field.role or field.values.n_unique() > _MOST_CODES:
        return False
    found = as_codes(field).values.drop_nulls().unique()
    return not {code.casefold() for code in codes}.isdisjoint(code.casefold() for code in found)


def without_bad_cells(table: Table, good: Sequence[str]) -> Table:
    """Applies an ordinary table's quality columns, each to the column that it is named after.

    One that is named after none may be a result. It applies to its rows if `good` has a code.
    """
    fields, count, judged = {field.name: field for field in table.fields}, 0, False
    for column in table.fields:
        if column.role or not (is_quality(column) or _OWN_NAME.fullmatch(column.name)):
            continue
        if column.kind == "empty" or column.values.n_unique() > _MOST_CODES:
            continue
        written = as_codes(column).values
        codes = set(written.drop_nulls().unique())
        bad, own = _bad_codes(column.name, codes, good), _described_by(column, table)
        if not own and is_quality(column) and holds_any(column, good):
            own = [f for f in table.fields if f.kind == "number" and not is_quality(f)]
            own = [f for f in own if not why_not_an_input(f) or f.values.count() < table.rows]
        doubtful = bad is None and len(codes) > 1 if own else bad and column.kind == "text"
        if doubtful and is_quality(column):
            table.warnings.append(
                f"If {column.name!r} marks bad values, give its good codes to --good-quality."
            )
        for field in own if bad is not None else ():
            values = _without(fields[field.name].values, written, bad or ())
            count += fields[field.name].values.count() - values.count()
            fields[field.name], judged = replace(field, values=values), True
    if count:
        table.notes.append(f"{count:,} values of bad quality are missing.")
    if good and not judged:
        table.warnings.append(NO_QUALITY)
    return replace(table, fields=list(fields.values()))


def _described_by(column: Field, table: Table) -> list[Field]:
    """Returns the column of its name or, if each tag has a "Quality", the one before it."""
    numbers = [f for f in table.fields if f.kind == "number" and not _OWN_NAME.fullmatch(f.name)]
    if (named := _OWN_NAME.fullmatch(column.name)) and named[1]:
        return [field for field in numbers if subject(field.name) == subject(named[1])]
    if sum(field.header == column.header for field in table.fields) < 2:
        return []
    pairs = pairwise(table.fields)
    return [before for before, field in pairs if field is column and before.kind == "number"]


def _without(values: pl.Series, written: pl.Series, bad: Collection[str]) -> pl.Series:
    return values.set(written.is_in(list(bad)).fill_null(False), None) if bad else values


def without_bad_values(series: Sequence[Series], good: Sequence[str]) -> tuple[list[Series], int]:
    """Returns the series with a missing value for each bad one, and how many those were.

    All files' codes are judged together, since 0 is bad beside 192, and good alone.
    """
    codes: dict[str, set[str]] = defaultdict(set)
    for each in series:
        for field in each.quality:
            codes[field.name].update(field.values.drop_nulls().unique())
    verdicts = {name: _bad_codes(name, found, good) for name, found in codes.items()}
    cleaned, count = [], 0
    for each in series:
        values, unknown = each.field.values, [f for f in each.quality if verdicts[f.name] is None]
        for field in each.quality:
            values = _without(values, field.values, verdicts[field.name] or ())
        for field in unknown:  # It may only say more about values that another column rejects.
            left = field.values.filter(values.is_not_null()).drop_nulls()
            if len(unknown) == len(each.quality) or left.n_unique() > 1:
                listed = ", ".join(repr(code[:40]) for code in sorted(codes[field.name])[:8])
                raise TableError(
                    f"{each.timeline.source}: it is not known which of {listed} in {field.name!r} "
                    "mean a good value. Give each to --good-quality, or give --ignore "
                    f"{field.name!r}."
                )
        count += each.field.values.count() - values.count()
        cleaned.append(replace(each, field=replace(each.field, values=values), quality=()))
    return cleaned, count


def _bad_codes(name: str, codes: set[str], good: Collection[str]) -> set[str] | None:
    """Returns None if the codes follow no known convention."""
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
    words = {
        code for code in codes if not re.fullmatch(r"-?[0-9]{1,10}|0[xX][0-9a-fA-F]{1,8}", code)
    }
    if not all(_GOOD.fullmatch(word) or _BAD.fullmatch(word) for word in words):
        return None
    numbers = {code: int(code, 16 if "x" in code.lower() else 10) for code in codes - words}
    bad = {word for word in words if not _GOOD.fullmatch(word)}
    if all(n <= 0 or n >= _OPC_UA_UNCERTAIN for n in numbers.values()):
        return bad | {code for code, n in numbers.items() if n}
    if any(n in _OPC_DA_GOOD for n in numbers.values()):  # A vendor may use the upper bits.
        return bad | {code for code, n in numbers.items() if n % 256 not in _OPC_DA_GOOD}
    return bad if set(numbers.values()) in ({1}, {100}) else None
