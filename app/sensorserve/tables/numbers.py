"""A column's text -> numbers, whichever marks it uses for decimals and thousands."""

from dataclasses import dataclass, field

import polars as pl

from sensorserve.tables.cells import MISSING, NUMBER
from sensorserve.tables.units import is_unit

_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 may be just over one, or over a thousand.
_SPACERS = r"['\u2019 \u00a0\u2009\u202f]"
_NEARLY_A_NUMBER = r"^[<>≤≥~≈=$€£('\"]*\s*[+\-−–]?\s*[$€£]?[.,]?\d"  # noqa: RUF001
_OTHER = {".": ",", ",": "."}


@dataclass(frozen=True)
class Numbers:
    values: pl.Series
    unit: str | None = None  # Written after every number, as in "75 %".
    words: dict[str, int] = field(default_factory=dict)
    doubt: tuple[int, str] | None = None  # A row, and why it cannot be read for certain.


def decimal_marks(text: pl.Series) -> set[str]:
    """The decimal marks that the column's first numbers prove."""
    text = _normalise(text.drop_nulls().head(20_000))[0]
    sure = text.filter(text.str.contains("[.,]") & ~text.str.contains(_EITHER_WAY))
    return {mark for mark in ".," if _parse(sure, mark).is_not_null().any()}


def to_numbers(text: pl.Series, mark: str | None, *, forced: bool) -> Numbers:
    """`mark` is the decimal mark, if known. Unless it is `forced`, 1,5 and 1.5 are both read."""
    if mark and (plain := _plain(text, mark)):
        return plain
    written = text
    text, unit = _normalise(text)
    values = _parse(text, mark or ".")
    if not forced and values.null_count() > text.null_count():
        values = values.fill_null(_parse(text, _OTHER[mark or "."]))
    unread = values.is_null() & text.is_not_null()
    if values.is_null().all() and (truth := _truth(text)) is not None:
        return Numbers(truth)
    doubt = None
    if mark is None and (open_ := text.str.contains(_EITHER_WAY)).any():
        doubt = open_.arg_true()[0], "could have a decimal or a thousands mark. Give --decimal."
    odd = unread & text.str.contains(_NEARLY_A_NUMBER) & ~text.str.contains(f"(?i)^{MISSING}$")
    if odd.any() and values.count() >= int((unread & ~odd).sum()) and values.count():
        doubt = (
            odd.arg_true()[0],
            "is not a plain number. Correct it, check --decimal, or give it to --missing.",
        )
    elif odd.sum() > values.count():  # Labels such as "3B", of which a few are all digits.
        values = values.clear(len(values))
    return Numbers(values, unit, _commonest(written.filter(unread)), doubt)


def _plain(text: pl.Series, mark: str) -> Numbers | None:
    """The usual column, in one pass: bare numbers, and words with no digit."""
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


def _normalise(text: pl.Series) -> tuple[pl.Series, str | None]:
    """Takes off a unit that every number carries, spaces between thousands, and the long minus."""
    if not text.str.contains(r"[^\d.,+\-eE]").any():
        return text, None
    text = text.str.replace_all("−", "-", literal=True)  # noqa: RUF001
    parts = text.str.extract_groups(rf"^({NUMBER})\s*([^\d\s.,].*)?$").struct.unnest()
    number, suffix = parts.to_series(0), parts.to_series(1)
    units, unit = suffix.filter(number.is_not_null()).unique(), None
    if len(units) == 1 and units[0] and is_unit(units[0]):
        text, unit = number.str.strip_chars().fill_null(text), units[0]
    spaced = text.str.contains(rf"^[+-]?\d{{1,3}}(?:{_SPACERS}\d{{3}})+(?:[.,]\d+)?$")
    return text.str.replace_all(_SPACERS, "").zip_with(spaced.fill_null(False), text), unit


def _parse(text: pl.Series, mark: str) -> pl.Series:
    """Null where the text is not a finite number with this decimal mark."""
    group = _OTHER[mark]
    has_group = text.str.contains(group, literal=True).fill_null(False)
    if has_group.any():
        grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+(?:[{mark}]\d*)?$")
        text = text.str.replace_all(group, "", literal=True).set(has_group & ~grouped, None)
    values = text.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    return values.set(~values.is_finite().fill_null(True), None)


def _truth(text: pl.Series) -> pl.Series | None:
    """A column of nothing but TRUE and FALSE is ones and zeros."""
    values = text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None)
    return values if 0 < values.count() == text.count() else None
