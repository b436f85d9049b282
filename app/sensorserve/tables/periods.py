"""Finds how often a table has a row, and where it has gaps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sensorserve.tables.errors import TableError
from sensorserve.tables.series import rows_by_asset
from sensorserve.tables.table import Table
from sensorserve.tables.timeline import possible_times, write_times
from sensorserve.tables.timestamps import DAY, Seconds

GAP = 1.5  # Times the usual period.
_SIXTIETHS = np.array([1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30])
_ROUND_PERIODS = np.concatenate(
    [_SIXTIETHS, 60 * _SIXTIETHS, 3600 * np.array([1, 2, 3, 4, 6, 8, 12, 24])]
)


@dataclass(frozen=True, kw_only=True)
class TimeSummary:
    """What `inspect` says of a timeline. Only `columns` is known if there is a `problem`."""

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


def usual_period(steps: Seconds) -> float:
    """Returns the median of positive steps. If they vary, it is rounded."""
    median = float(np.quantile(steps, 0.5, method="lower"))
    if np.isclose(steps, median, rtol=0, atol=1e-6).mean() > 0.5 or median > DAY:
        return round(median, 6)
    if median < 0.9:
        return float(f"{median:.1g}")
    return float(_ROUND_PERIODS[np.abs(np.log(_ROUND_PERIODS / median)).argmin()])


def steps_within_assets(table: Table, seconds: Seconds) -> Seconds:
    ordered = (np.sort(seconds[rows]) for rows in rows_by_asset(table).values())
    return np.concatenate([np.diff(each[~np.isnan(each)]) for each in ordered])


def run_starts(source: str, steps: Seconds) -> NDArray[np.bool_]:
    """Returns which steps between rows break a run. NaN is such a step, and is not counted."""
    known = steps[~np.isnan(steps)]
    if (usual := np.median(known) if len(known) else 1) == 0:
        raise TableError(
            f"Most rows of {source} share their timestamp with another. A model with a window "
            "needs one row for each time: give each asset its own file, or give --asset-column."
        )
    quick = np.pad(steps < usual / GAP, 1)  # One alone is a late row's, which is no other rate.
    faster = quick[1:-1] & (quick[:-2] | quick[2:])
    return np.asarray(~((steps > 0) & (steps <= GAP * usual)) | faster)


def summarise_time(table: Table) -> TimeSummary | None:
    if (timeline := table.timeline) is None:
        return None
    columns, problem = list(timeline.columns), timeline.fault
    if not problem and len(choices := possible_times([timeline])) > 1:
        problem = "The dates could have the day or the month first. Give --date-order."
    if problem or np.isnan(seconds := choices[0][0]).all():
        return TimeSummary(columns=columns, kind=timeline.kind, problem=problem or "It is empty.")
    ends = np.array([np.nanmin(seconds), np.nanmax(seconds)])
    if timeline.kind == "elapsed":
        first, last = (f"{end:.15g}" for end in ends)
    else:
        text = write_times(ends, zoned=timeline.zoned)
        first, last = text if timeline.kind == "dates" else text.str.slice(11)
    steps = steps_within_assets(table, seconds)
    period = usual_period(steps[steps > 0]) if steps.any() else None
    gaps = steps[steps > GAP * (period or 0)]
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
