"""Decides which of a historian's quality codes mean that a value is good."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from sensorserve.tables.cells import MISSING
from sensorserve.tables.errors import TableError
from sensorserve.tables.series import Series
from sensorserve.tables.table import Field

_NAME = re.compile(
    r"(?i).*quality(?:[\W_]*(?:code|detail|flag|\d+))?|status(?:[\W_]*(?:code|\d+))?|q|flags?"
    r"|questionable|(?:is[\W_]*)?good|dataintegrity"
)
_GOOD = re.compile(r"(?i)good.*|ok|valid|normal|gut|approved|authori[sz]ed|final")
_BAD = re.compile(
    rf"(?i)(?:bad|uncertain|questionable|invalid|fail|fault|stale|suspect|reject|unreliable).*|{MISSING}"
)
_OPC_DA_GOOD = range(192, 256)
_OPC_UA_UNCERTAIN = 0x40000000  # And above it, bad.


def is_quality(field: Field) -> bool:
    return bool(_NAME.fullmatch(field.name))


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
        judged = [(f.values, bad) for f in each.quality if (bad := verdicts[f.name]) is not None]
        if each.quality and not judged:
            name = each.quality[0].name
            listed = ", ".join(repr(code[:40]) for code in sorted(codes[name])[:8])
            raise TableError(
                f"{each.timeline.source}: it is not known which of {listed} in {name!r} mean a "
                f"good value. Give each to --good-quality, or give --ignore {name!r}."
            )
        values = each.field.values
        for written, bad in judged:
            values = values.set(written.is_in(list(bad)).fill_null(False), None) if bad else values
        count += each.field.values.count() - values.count()
        cleaned.append(replace(each, field=replace(each.field, values=values), quality=()))
    return cleaned, count


def _bad_codes(name: str, codes: set[str], good: Collection[str]) -> set[str] | None:
    """Returns None if the codes follow no known convention."""
    if good:
        given = {code.casefold() for code in good}
        bad = {code for code in codes if code.casefold() not in given}
        return bad if bad != codes else None
    if {code.lower() for code in codes} <= {"true", "false"}:
        says_bad = "true" if re.search("(?i)questionable|flag", name) else "false"
        return {code for code in codes if code.lower() == says_bad}
    words = {code for code in codes if not re.fullmatch(r"[0-9]{1,10}|0[xX][0-9a-fA-F]{1,8}", code)}
    if not all(_GOOD.fullmatch(word) or _BAD.fullmatch(word) for word in words):
        return None
    numbers = {code: int(code, 16 if "x" in code.lower() else 10) for code in codes - words}
    bad = {word for word in words if not _GOOD.fullmatch(word)}
    if all(n == 0 or n >= _OPC_UA_UNCERTAIN for n in numbers.values()):
        return bad | {code for code, n in numbers.items() if n}
    if any(n in _OPC_DA_GOOD for n in numbers.values()):  # A vendor may use the upper bits.
        return bad | {code for code, n in numbers.items() if n % 256 not in _OPC_DA_GOOD}
    return bad if set(numbers.values()) in ({1}, {100}) else None
