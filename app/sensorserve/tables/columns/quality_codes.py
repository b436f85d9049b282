"""Decides which of a historian's quality codes mean that a value is good."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import polars as pl

from sensorserve.tables.columns.parse import as_labels
from sensorserve.tables.columns.roles import NotAnInput, is_time_or_asset, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import Field, Table, TagSeries
from sensorserve.tables.time.names import subject

NO_QUALITY = "No column has a code of --good-quality, so every value is kept."
_NAME = re.compile(
    r"(?i).*quality(?:[\W_]*(?:code|detail|flag|\d+))?|status(?:[\W_]*(?:code|\d+))?|q|flags?"
    r"|questionable|(?:is[\W_]*)?(?:good|valid)|dataintegrity|validity|qualit(?:ä|ae)t"
    r"|.*qstatus|sts_\d+"
)
_NAMED_AFTER_TAG = re.compile(
    r"(?i)(.*?)[\W_]*(?:quality|status)(?:[\W_]*code)?\W*"
)  # Flow Quality.
_MAY_BE_NAMED_AFTER_TAG = re.compile(  # "Grid Q" may be reactive power.
    r"(?i)(.+?)[\W_]+(?:q[cf]?|qual|flag)|(?:quality|status)[\W_]+(\D.*)"
)
_OF_THE_ROW = re.compile(r"(?i)(?:data|signal|sensor|tag|opc|record|row)[\W_]*(?:status|flag)|qc")
_OF_THE_PRODUCT = re.compile(r"(?i)(?:product|air|water|batch|part|lot|final|output|surface).+")
_PLACEHOLDER = re.compile(r"(?i)nan|n/?a|n\.a\.|null|none|nil|#n/a|\W+")  # It stands for no code.
_FACTORYTALK_STATUS = re.compile(r"(?i)status|sts_\d+")
_GOOD = re.compile(r"(?i)good.*|ok|valid|normal|gut|approved|authori[sz]ed|final")
_BAD = re.compile(
    rf"(?i)(?:bad|uncertain|questionable|invalid|fail|fault|stale|suspect|reject|unreliable).*"
    rf"|schlecht|{MISSING}"
)
# Words that judge a product or describe a machine. The readings beside them are real.
_VERDICT = re.compile(
    r"(?i)(?:fail|fault|reject|shutdown|err).*|(?:very |below |above )?"
    r"(?:excellent|best|great|fine|premium|medium|average|moderate|fair|acceptable|poor|worst)"
    r"|very (?:good|bad)"
)
_NUMERIC_CODE = re.compile(r"-?[0-9]{1,10}|0[xX][0-9a-fA-F]{1,8}")
_OPC_DA_GOOD = range(192, 256)
# The codes that OPC DA defines. Each may have two more bits, for a value that is at a limit.
_OPC_DA_CODES = {*range(36), *range(64, 72), *range(80, 92), *range(192, 196), *range(216, 220)}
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
    present = _codes_in(as_codes(field))
    return not set(map(_folded, codes)).isdisjoint(map(_folded, present))


def _folded(code: str) -> str:
    """Returns the code in lower case, with TRUE and FALSE as the 1 and 0 that they are read as."""
    return {"true": "1", "false": "0"}.get(code.casefold(), code.casefold())


def apply_table_quality(table: Table, options: ReadOptions, empty: dict[str, pl.Series]) -> Table:
    """Makes a wide table's bad values missing, by its quality columns.

    Such a column applies to the one that it is named after, or else to its whole rows. One that
    holds a lab result or a product's grade stays as it is. Bad cells are taken out of `empty`, so
    that no earlier value is held in them.
    """
    fields, good, count = {field.name: field for field in table.fields}, options.good_quality, 0
    of_model = {field.name for field in map(table.get, options.model_columns) if field}
    columns = [f for f in table.fields if _may_hold_codes(f) and f.name not in of_model]
    has_good_code = any(has_any_code(column, good) for column in columns)
    for column in columns:
        coded = as_codes(column)
        codes, subjects = _codes_in(coded), _subjects_of(column, table)
        is_given = has_any_code(column, good)
        if subjects and (is_given or not _MAY_BE_NAMED_AFTER_TAG.fullmatch(column.name)):
            bad = _bad_codes(column.name, codes, good if is_given else ())
            if bad is None and is_quality(column) and _are_flags(column, codes):
                fault = _unknown_codes(table.source, column.name, codes)
                fields |= {f.name: replace(fields[f.name], fault=fault) for f in subjects}
        elif subjects or _is_of_the_row(column, is_given=is_given):
            if not is_given:
                codes = {"" if _PLACEHOLDER.fullmatch(code) else code for code in codes}
            bad = _bad_codes(column.name, codes, good) if is_given else _surely_bad(column, codes)
            is_unmatched = good and not has_good_code and column.kind == "text"
            if bad is None and (is_unmatched or _has_bad_and_unknown_words(codes)):
                raise _unknown_codes(table.source, column.name, codes)
            subjects = subjects or _readings_in(table, of_model)
        else:
            continue
        if bad is None:
            continue
        for field in subjects:
            values = _mask_bad(fields[field.name].values, coded.values, bad)
            count += fields[field.name].values.count() - values.count()
            fields[field.name] = replace(fields[field.name], values=values)
            if field.name in empty:
                empty[field.name] &= ~coded.values.is_in(list(bad)).fill_null(False)
        is_tested = any(table.get(name) is column for name in options.where_columns)
        is_state = _NAMED_AFTER_TAG.fullmatch(column.name) and not is_quality(column)
        if not (is_tested or is_state):
            fields[column.name] = replace(coded, kind="text")  # A code is no input.
    if count:
        table.notes.append(f"{count:,} values of bad quality are missing.")
    if good and not has_good_code and not count:
        table.notes.append(NO_QUALITY)
    return replace(table, fields=list(fields.values()))


def _may_hold_codes(field: Field) -> bool:
    names = _NAME, _OF_THE_ROW, _NAMED_AFTER_TAG, _MAY_BE_NAMED_AFTER_TAG
    if field.role or field.discrete or not any(name.fullmatch(field.name) for name in names):
        return False
    return field.values.count() > 0 and field.values.n_unique() <= _MAX_CODES


def _is_of_the_row(field: Field, *, is_given: bool) -> bool:
    """Returns whether its name may mean the readings' quality, unlike "Product Quality"."""
    if _OF_THE_PRODUCT.fullmatch(field.name) and not is_given:
        return False
    return is_quality(field) or bool(_OF_THE_ROW.fullmatch(field.name))


def _codes_in(field: Field) -> set[str]:
    """Returns the codes of a column of text, with "" for an empty cell."""
    return set(field.values.fill_null("").unique())


def _surely_bad(column: Field, codes: set[str]) -> set[str] | None:
    """Returns `_bad_codes` only if the column can be no lab result, grade or machine's state."""
    filled = codes - {""}
    if column.kind != "number":
        words = {code for code in filled if not _GOOD.fullmatch(code)}
        if words and all(map(_VERDICT.fullmatch, words)):
            return None
        if not any(_GOOD.fullmatch(code) or _BAD.fullmatch(code) for code in filled):
            return None
    elif not re.search("(?i)valid|questionable", column.name):
        numbers = set(column.values.drop_nulls().unique())
        is_da = numbers <= _OPC_DA_CODES and _OPC_DA_GOOD[0] in numbers
        is_ua = any(numbers) and all(n == 0 or abs(n) >= _OPC_UA_UNCERTAIN for n in numbers)
        if not (is_da or is_ua):
            return None
    return _bad_codes(column.name, codes, ())


def _has_bad_and_unknown_words(codes: set[str]) -> bool:
    """Returns whether a code such as Bad is there, and no word that shows the codes are grades."""
    if any(_VERDICT.fullmatch(code) and not _BAD.fullmatch(code) for code in codes):
        return False
    return any(_BAD.fullmatch(code) and not _VERDICT.fullmatch(code) for code in codes)


def _are_flags(column: Field, codes: set[str]) -> bool:
    """Returns whether there are several codes that, unlike scores or grades, may mark a value."""
    if column.kind != "number":
        return len(codes) > 1 and not any(map(_VERDICT.fullmatch, codes))
    numbers = column.values.drop_nulls().unique()
    return len(numbers) > 1 and bool((numbers == numbers.floor()).all() and (numbers <= 1).any())


def _unknown_codes(source: str, name: str, codes: set[str]) -> TableError:
    listed = ", ".join(repr(code[:40]) for code in sorted(codes)[:8])
    return TableError(
        f"{source}: it is not known which of {listed} in {name!r} mean a good value.",
        hint=f"Give each to --good-quality, or give --ignore {name!r}.",
    )


def _readings_in(table: Table, of_model: Collection[str]) -> list[Field]:
    """Returns the columns that a row's quality applies to: all but its time and its ids."""
    ids = NotAnInput.ROW_COUNTER, NotAnInput.LABEL
    return [
        field
        for field in table.fields
        if _holds_readings(field)
        if field.name in of_model
        or not (is_quality(field) or is_time_or_asset(field) or why_not_an_input(field) in ids)
    ]


def _subjects_of(column: Field, table: Table) -> list[Field]:
    """Returns the column that a quality column is named after, or else the one before it."""
    numbers = [
        f for f in table.fields if _holds_readings(f) and not _NAMED_AFTER_TAG.fullmatch(f.name)
    ]
    named = _NAMED_AFTER_TAG.fullmatch(column.name) or _MAY_BE_NAMED_AFTER_TAG.fullmatch(
        column.name
    )
    if named and (tag := next(filter(None, named.groups()), None)):
        matches = [field for field in numbers if subject(field.name) == subject(tag)]
        return matches or [f for f in numbers if subject(f.name) == f"{subject(tag)} pv"]
    for_each_tag = sum(field.header == column.header for field in table.fields) > 1
    if not (for_each_tag or column.name.lower().startswith("sts_")):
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
            codes[field.name].update(_codes_in(field))
    bad = {name: _bad_codes(name, seen, good) for name, seen in codes.items()}
    cleaned, count = [], 0
    for tag in series:
        values, unknown = tag.field.values, [f for f in tag.quality if bad[f.name] is None]
        for field in tag.quality:
            values = _mask_bad(values, field.values, bad[field.name] or ())
        for field in unknown:  # It may only say more about values that another column rejects.
            left = field.values.filter(values.is_not_null()).drop_nulls()
            if len(unknown) == len(tag.quality) or left.n_unique() > 1:
                raise _unknown_codes(tag.timeline.source, field.name, codes[field.name])
        count += tag.field.values.count() - values.count()
        cleaned.append(replace(tag, field=replace(tag.field, values=values), quality=()))
    return cleaned, count


def _bad_codes(name: str, codes: set[str], good: Collection[str]) -> set[str] | None:
    """Returns the codes that mean a bad value, or None if they follow no known convention.

    An empty cell, whose code is "", is always good.
    """
    has_empty, codes = "" in codes, codes - {""}
    if {code.lower() for code in codes} <= {"true", "false", "0", "1"}:
        if re.fullmatch("(?i)questionable", name):
            return {code for code in codes if code.lower() in ("true", "1")}
        if re.search("(?i)(?:good|(?<!in)valid(?:ity)?)$", name):
            return {code for code in codes if code.lower() in ("false", "0")}
    if good:
        given = set(map(_folded, good))
        bad = {code for code in codes if _folded(code) not in given}
        return bad if bad != codes or "" in given else None
    if has_empty and codes <= set("USED") and _FACTORYTALK_STATUS.fullmatch(name):
        return codes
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
    return bad if set(numbers.values()) in ({1}, {100}, {128}) else None
