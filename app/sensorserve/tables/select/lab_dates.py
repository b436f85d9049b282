"""Gives a time of day to lab samples that have only a date."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sensorserve.tables.errors import TableError
from sensorserve.tables.select.filters import dated_timeline
from sensorserve.tables.table import Table, steps_within_assets
from sensorserve.tables.time.timeline import Timeline
from sensorserve.tables.time.timestamps import DAY, Seconds, to_datetimes

_DAILY = 0.9 * DAY  # A day is an hour short when the clocks go forward.


def at_time_of_day(
    labs: Sequence[Table], process: Table, lab_time: float | None, zone: str | None
) -> list[Table]:
    """Returns the lab's tables, with `lab_time` seconds added in those that have only dates.

    Without it they are refused, unless the process data is daily too. `zone` is the lab's.
    """
    timelines = [dated_timeline(lab, "Joining lab values") for lab in labs]
    bare = [_has_only_dates(timeline, zone) for timeline in timelines]
    if lab_time is not None and not any(bare):
        message = f"The samples in {labs[0].source} have their own times of day."
        raise TableError(message, hint="Leave out --lab-time.")
    if lab_time is None and any(bare) and not _is_daily(process):
        raise TableError(
            f"The samples in {labs[bare.index(True)].source} have dates but no time of day, so it "
            "is unclear which readings they belong to.",
            hint="Say when they are taken, as --lab-time 08:00. For a composite of the whole day, "
            "give --lab-time 24:00 --average 1d.",
        )
    return [
        replace(lab, timeline=_later_on_the_clock(timeline, lab_time, zone))
        if is_bare and lab_time
        else lab
        for lab, timeline, is_bare in zip(labs, timelines, bare, strict=True)
    ]


def _has_only_dates(timeline: Timeline, zone: str | None) -> bool:
    """Returns whether every time is midnight on the lab's clock, as spreadsheets write a date."""
    seconds = timeline.first_guess[~np.isnan(timeline.first_guess)]
    return bool(len(seconds)) and not ((seconds + _offsets(seconds, timeline, zone)) % DAY).any()


def _is_daily(process: Table) -> bool:
    timeline = dated_timeline(process, "Joining lab values")
    if not timeline.by_order:  # The join refuses it, with the cause.
        return True
    steps = steps_within_assets(process, timeline.first_guess)
    return not steps.any() or bool(np.median(steps[steps > 0]) >= _DAILY)


def _later_on_the_clock(timeline: Timeline, later: float, zone: str | None) -> Timeline:
    def moved(seconds: Seconds) -> Seconds:
        change = _offsets(seconds + later, timeline, zone) - _offsets(seconds, timeline, zone)
        return seconds + later - change

    return timeline.map(moved)


def _offsets(seconds: Seconds, timeline: Timeline, zone: str | None) -> Seconds:
    """Returns how far the lab's clock is ahead of the timeline's at each of these times."""
    if not timeline.zoned or timeline.offset is not None or "/" not in (zone or ""):
        return np.full(len(seconds), timeline.offset or 0.0)
    local = to_datetimes(seconds).dt.replace_time_zone("UTC").dt.convert_time_zone(zone or "")
    offsets = local.dt.base_utc_offset() + local.dt.dst_offset()
    return offsets.dt.total_seconds().to_numpy().astype(float)
