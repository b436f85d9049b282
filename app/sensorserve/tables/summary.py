"""Summarises each column: its statistics, its gaps and its likely sentinel values."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.tables.survey import likely_sentinels, why_not_an_input
from sensorserve.tables.table import Field


@dataclass(frozen=True, kw_only=True)
class Summary:
    name: str
    unit: str | None
    kind: str
    missing: int
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    left_out: str | None  # Why it is not an input by default.
    likely_sentinels: list[float]


def summarise(field: Field) -> Summary:
    summary = Summary(
        name=field.name,
        unit=field.unit,
        kind=field.kind,
        missing=field.values.null_count() if field.kind != "empty" else len(field.values),
        left_out=why_not_an_input(field),
        likely_sentinels=list(likely_sentinels(field)),
    )
    if (
        field.kind != "number"
        or (field.role and field.fault)
        or summary.missing == len(field.values)
    ):
        return summary
    values = field.numbers()
    values = values[np.isfinite(values)]
    # A power of two divides exactly, and keeps sums of huge sentinels finite.
    size = 2.0 ** (int(np.frexp(np.abs(values).max())[1]) - 1)
    return replace(
        summary,
        mean=float((values / size).mean()) * size,
        std=float((values / size).std()) * size,
        min=float(values.min()),
        max=float(values.max()),
    )


def remarks(fields: Iterable[Field]) -> list[str]:
    """Returns notes on text that was read as missing, and on numbers that look like sentinels."""
    notes, suspects = [], dict[float, list[str]]()
    for field in fields:
        if field.words:
            listed = ", ".join(f"{word[:40]!r} ({count:,})" for word, count in field.words.items())
            notes.append(f"In {field.name!r}, read as missing: {listed}.")
        for value, count in likely_sentinels(field).items():
            suspects.setdefault(value, []).append(f"{field.name!r} ({count:,})")
    for value, places in suspects.items():
        written = repr(value).removesuffix(".0")
        notes.append(
            f"{written} looks like a sentinel in {', '.join(places)}. "
            f"If it means no reading, give --missing {written}."
        )
    return notes
