"""Summarises a table for `inspect`: each column's statistics, its sentinels and its times."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common.runs import is_gap
from sensorserve.tables.columns.roles import describe_exclusion
from sensorserve.tables.columns.sentinels import Sentinel
from sensorserve.tables.table import Field, Table, steps_within_assets
from sensorserve.tables.time.periods import usual_period
from sensorserve.tables.time.timeline import possible_times


@dataclass(frozen=True, kw_only=True)
class ColumnSummary:
    """What `inspect` reports about one column."""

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


def summarise(field: Field, sentinels: Iterable[Sentinel] = ()) -> ColumnSummary:
    """Returns a column's statistics. Raises the column's `fault`, unless the column has a role."""
    summary = ColumnSummary(
        name=field.name,
        unit=field.unit,
        kind=field.kind,
        missing=field.values.null_count() if field.kind != "empty" else len(field.values),
        left_out=describe_exclusion(field),
        likely_sentinels=[s.value for s in sentinels if s.column == field.name],
    )
    if field.kind != "number" or (field.role and field.fault) or not field.values.count():
        return summary
    values = replace(field, doubt=None).numbers()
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


def missing_value_notes(fields: Iterable[Field]) -> list[str]:
    """Returns notes on text that was read as missing."""
    notes = []
    for field in fields:
        if words := field.missing_words:
            listed = ", ".join(f"{word[:40]!r} ({count:,})" for word, count in words.items())
            notes.append(f"In {field.name!r}, read as missing: {listed}.")
    return notes


@dataclass(frozen=True, kw_only=True)
class TimeSummary:
    """What `inspect` reports about a timeline. With a `problem`, the figures are unknown."""

    columns: list[str]
    kind: str
    problem: str | None = None
    first: str | None = None
    last: str | None = None
    period: float | None = None  # In seconds, or in the column's own unit for elapsed time.
    gaps: int | None = None
    longest_gap: float | None = None
    duplicates: int | None = None
    without_time: int | None = None


def summarise_time(table: Table) -> TimeSummary | None:
    """Returns the span, period and gaps of the table's times, or None if it has none."""
    if (timeline := table.timeline) is None:
        return None
    columns, problem = list(timeline.columns), timeline.fault and timeline.fault.with_hint()
    if not problem and len(choices := possible_times([timeline])) > 1:
        problem = "The dates could have the day or the month first. Give --date-order."
    if problem or np.isnan(seconds := choices[0][0]).all():
        return TimeSummary(columns=columns, kind=timeline.kind, problem=problem or "It is empty.")
    ends = np.array([np.nanmin(seconds), np.nanmax(seconds)])
    unit = timeline.unit_seconds or 1
    if timeline.kind == "elapsed":
        first, last = (f"{end / unit:.15g}" for end in ends)
    else:
        first, last = timeline.as_text(ends)
    steps = steps_within_assets(table, seconds) / unit
    period = usual_period(steps) if steps.any() else None
    gaps = steps[is_gap(steps, period or 0)]
    return TimeSummary(
        columns=columns,
        kind=timeline.kind,
        first=first,
        last=last,
        period=period,
        gaps=len(gaps),
        longest_gap=round(float(gaps.max()), 6) if len(gaps) else None,
        duplicates=int((steps == 0).sum()),
        without_time=int(np.isnan(seconds).sum()),
    )
