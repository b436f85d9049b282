"""Classifies the text of cells. The patterns work in both Python and Polars."""

import re
from typing import Literal

# Words that stand for a missing value. Any text in a numeric column is read as missing, but a row
# of these words is never mistaken for a header.
MISSING = (
    r"(?:[+-]?(?:nan|inf(?:inity)?|1\.#[a-z]+\d*)|n/?a|n\.a\.|null|none|nil|missing|[-–—?*.]+"  # noqa: RUF001
    r"|#(?:n/a|nv|div/0!|value!|wert!|num!|ref!|name\?|null!)|err(?:or)?"
    r"|bad(?: input| data| quality)?|i/o timeout|no (?:data|sample|result|value)|comm fail"
    r"|(?:calc|scan) (?:failed|off|timeout)|shutdown|pt created|(?:over|under) ?range"
    r"|not connect(?:ed)?|intf shut|out of serv(?:ice)?|configure)"
)
NUMBER = (
    r"(?:[+\-\u2212] *)?(?:\d[\d.,'\u2019 \u00a0\u2009\u202f]*|[.,]\d+)(?:[eE][+\-\u2212]?\d+)?"
)
FORMULA = r"^([=+\-@\t\r])"

Kind = Literal["empty", "missing", "value", "text"]

_MISSING = re.compile(MISSING, re.IGNORECASE)
_VALUE = re.compile(rf"{NUMBER}(?: ?(?:%|°[CF]?))?|true|false", re.IGNORECASE)


def kind_of(cell: str, *, is_timestamp: bool) -> Kind:
    """Classifies a cell. A "value" is a number, a date, a time, or true or false."""
    if not cell:
        return "empty"
    if _MISSING.fullmatch(cell):
        return "missing"
    return "value" if is_timestamp or (len(cell) < 80 and _VALUE.fullmatch(cell)) else "text"


def escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return re.sub(FORMULA, r"'\1", text)
