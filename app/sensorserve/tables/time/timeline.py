"""Defines Timeline, which holds each row's time, and resolves the order of day and month."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from sensorserve.common.arrays import Indices, Mask
from sensorserve.tables.errors import TableError
from sensorserve.tables.time.timestamps import DATE_ORDERS, DAY, Seconds, to_datetimes

DATE_ORDER_HINT = "Give --date-order dmy, mdy or ymd."
ZONE_HINT = "Give --time-zone, such as Europe/Berlin."


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The time of each of a table's rows, in seconds."""

    source: str
    columns: tuple[str, ...]
    # The times under each order of day, month and year that fits. Orders that agree share an array.
    by_order: Mapping[str, Seconds]
    kind: Literal["dates", "time of day", "duration", "elapsed"] = "dates"  # Dates count from 1970.
    # The seconds in the unit of elapsed times. With None, they are in a unit of their own.
    unit_seconds: float | None = None
    is_counter: bool = False  # It counts cycles or steps, which are elapsed times with no unit.
    # Where a clock with no zone went back: the spans that the hour's second pass is squeezed into.
    repeats: tuple[tuple[float, float], ...] = ()
    zoned: bool = False  # If so the times are UTC, and else as the file wrote them.
    offset: float | None = None  # From UTC, if the file wrote every time with the same one.
    fault: TableError | None = None  # Why the times cannot order the rows.
    join_fault: TableError | None = None  # Why they cannot be joined with other times.

    @property
    def first_guess(self) -> Seconds:
        """The times under the first date order that fits."""
        return next(iter(self.by_order.values()))

    @property
    def seconds(self) -> Seconds | None:
        """The times, if there is no fault and every date order gives the same ones."""
        first, *others = self.by_order.values() or [None]
        return first if not self.fault and all(other is first for other in others) else None

    @property
    def is_in_seconds(self) -> bool:
        """Whether the times can be compared with a model's period."""
        return self.kind != "elapsed" or self.unit_seconds is not None

    def touches_repeat(self, seconds: Seconds) -> Mask:
        """Returns which steps between these rising times lead into, through or out of `repeats`."""
        starts, ends = np.sort(np.reshape(self.repeats, (-1, 2)), axis=0).T
        return np.asarray(starts.searchsorted(seconds[1:]) > ends.searchsorted(seconds[:-1]))

    def as_text(self, seconds: Seconds) -> pl.Series:
        """Formats times in the form and the unit of this timeline's column."""
        if self.kind == "elapsed":
            return pl.Series(seconds / (self.unit_seconds or 1)).round(9).cast(pl.String)
        text = format_times(seconds, zoned=self.zoned)
        if self.kind == "duration":
            return (
                pl.Series(seconds // DAY).cast(pl.Int64).cast(pl.String)
                + " days"
                + text.str.slice(10)
            )
        return text if self.kind == "dates" else text.str.slice(11)

    def with_times(self, seconds: Seconds) -> "Timeline":
        """Returns the timeline with these times under every date order."""
        return replace(self, by_order=dict.fromkeys(DATE_ORDERS, seconds))

    def take(self, rows: Indices) -> "Timeline":
        """Returns the timeline of only these rows, in this order."""
        return self.map(lambda seconds: seconds[rows])

    def map(self, change: Callable[[Seconds], Seconds]) -> "Timeline":
        """Returns the timeline with a function applied to the times of each date order."""
        distinct = {id(times): times for times in self.by_order.values()}
        changed = {key: change(times) for key, times in distinct.items()}
        return replace(self, by_order={o: changed[id(times)] for o, times in self.by_order.items()})


def possible_times(timelines: Sequence[Timeline]) -> list[list[Seconds]]:
    """Returns every file's times, for each date order that is plausible for them all."""
    if fault := next((t.fault for t in timelines if t.fault), None):
        raise fault
    shared = [order for order in DATE_ORDERS if all(order in t.by_order for t in timelines)]
    choices = [[t.by_order[order] for t in timelines] for order in shared] or [
        [list(t.by_order.values())[i] for t in timelines] for i in (0, -1)
    ]
    choices = list({tuple(map(id, choice)): choice for choice in choices}.values())
    if len(choices) == 1:
        return choices
    return [choice for choice in choices if all(map(_is_ordered, choice))] or choices


def exact_times(timelines: Sequence[Timeline]) -> list[Seconds]:
    """Returns each file's times on one common clock, or raises TableError."""
    first, *others = possible_times(timelines)
    if fault := next((t.join_fault for t in timelines if t.join_fault), None):
        raise fault
    if others:
        source = next(t.source for i, t in enumerate(timelines) if first[i] is not others[0][i])
        message = f"The dates in {source} could have the day or the month first."
        raise TableError(message, hint=DATE_ORDER_HINT)
    if mismatch := clock_mismatch(timelines):
        raise mismatch
    return first


def clock_mismatch(timelines: Sequence[Timeline]) -> TableError | None:
    """Returns why the files' times cannot be compared, if they cannot."""
    dated = {t.kind == "dates": t.source for t in timelines}
    zoned = {t.zoned: t.source for t in timelines}
    if len(dated) > 1:
        return TableError(f"{dated[True]} has dates, and {dated[False]} has none.")
    if len(zoned) > 1:
        return TableError(
            f"The times in {zoned[True]} have a zone, and those in {zoned[False]} have none.",
            hint="Give theirs with --time-zone, such as Europe/Berlin, UTC or +01:00.",
        )
    return None


def joined_timeline(timelines: Sequence[Timeline], source: str) -> Timeline:
    """Returns the first timeline, with the offset and the unit only if all share them."""
    first = timelines[0]
    return replace(
        first,
        source=source,
        offset=first.offset if len({t.offset for t in timelines}) == 1 else None,
        unit_seconds=first.unit_seconds if all(t.is_in_seconds for t in timelines) else None,
        repeats=tuple({span for timeline in timelines for span in timeline.repeats}),
    )


def format_times(seconds: Seconds, *, zoned: bool) -> pl.Series:
    """Formats times as ISO text, with a Z if they are UTC."""
    return to_datetimes(seconds).dt.to_string("%Y-%m-%d %H:%M:%S%.f" + "Z" * zoned)


def _is_ordered(seconds: Seconds) -> bool:
    steps = np.diff(seconds[~np.isnan(seconds)])
    return bool((steps >= -3600).all() or (steps <= 3600).all())  # The clocks may change.
