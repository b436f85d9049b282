"""Defines Timeline, which holds each row's time, and settles what its dates leave open."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from sensorserve.common.arrays import Indices
from sensorserve.tables.errors import TableError
from sensorserve.tables.time.timestamps import ORDERS, Seconds


@dataclass(frozen=True, kw_only=True)
class Timeline:
    source: str
    columns: tuple[str, ...]
    # The times under each order of day, month and year that fits. Orders that agree share an array.
    by_order: Mapping[str, Seconds]
    kind: Literal["dates", "time of day", "elapsed"] = "dates"  # Dates count from 1970.
    zoned: bool = False  # If so they are UTC, and else as the file wrote them.
    offset: float | None = None  # From UTC, if the file wrote every time with the same one.
    fault: str | None = None  # Why it cannot order the rows.
    doubt: str | None = None  # Why it cannot be joined with other times.

    @property
    def certain(self) -> Seconds | None:
        first, *others = self.by_order.values() or [None]
        return first if not self.fault and all(each is first for each in others) else None

    def with_times(self, seconds: Seconds) -> "Timeline":
        return replace(self, by_order=dict.fromkeys(ORDERS, seconds))

    def take(self, rows: Indices) -> "Timeline":
        return self.mapped(lambda seconds: seconds[rows])

    def mapped(self, change: Callable[[Seconds], Seconds]) -> "Timeline":
        distinct = {id(each): each for each in self.by_order.values()}
        changed = {key: change(each) for key, each in distinct.items()}
        return replace(self, by_order={o: changed[id(each)] for o, each in self.by_order.items()})


def possible_times(timelines: Sequence[Timeline]) -> list[list[Seconds]]:
    """Returns every file's times, for each reading of the dates that is plausible for them all."""
    if fault := next((each.fault for each in timelines if each.fault), None):
        raise TableError(fault)
    candidates = [each.by_order for each in timelines]
    shared = [order for order in ORDERS if all(order in each for each in candidates)]
    choices = [[each[order] for each in candidates] for order in shared] or [
        [list(each.values())[i] for each in candidates] for i in (0, -1)
    ]
    choices = list({tuple(map(id, choice)): choice for choice in choices}.values())
    if len(choices) == 1:
        return choices
    return [choice for choice in choices if all(map(_is_ordered, choice))] or choices


def exact_times(timelines: Sequence[Timeline]) -> list[Seconds]:
    """Returns each file's times on one common clock, or raises TableError."""
    first, *others = possible_times(timelines)
    if doubt := next((each.doubt for each in timelines if each.doubt), None):
        raise TableError(doubt)
    if others:
        open_ = next(t for t, a, b in zip(timelines, first, others[0], strict=True) if a is not b)
        raise TableError(
            f"The dates in {open_.source} could have the day or the month first. "
            "Give --date-order dmy, mdy or ymd."
        )
    if clash := clock_clash(timelines):
        raise TableError(clash)
    return first


def clock_clash(timelines: Sequence[Timeline]) -> str | None:
    """Returns why the files' times cannot be compared, if they cannot."""
    dated = {each.kind == "dates": each.source for each in timelines}
    zoned = {each.zoned: each.source for each in timelines}
    if len(dated) > 1:
        return f"{dated[True]} has dates, and {dated[False]} has none."
    if len(zoned) > 1:
        return (
            f"The times in {zoned[True]} have a zone, and those in {zoned[False]} have none. "
            "Give theirs with --time-zone, such as Europe/Berlin, UTC or +01:00."
        )
    return None


def filled(seconds: Seconds) -> Seconds:
    """Lets a row without a time stay beside its neighbour."""
    return pl.Series(seconds, nan_to_null=True).forward_fill().backward_fill().to_numpy()


def runs_backwards(seconds: Seconds) -> bool:
    steps = np.diff(seconds)
    return bool((steps < 0).sum() > (steps > 0).sum())


def write_times(seconds: Seconds, *, zoned: bool) -> pl.Series:
    """Returns them as ISO text."""
    times = (pl.Series(seconds) * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
    return times.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + "Z" * zoned)


def _is_ordered(seconds: Seconds) -> bool:
    steps = np.diff(seconds[~np.isnan(seconds)])
    return bool((steps >= -3600).all() or (steps <= 3600).all())  # The clocks may change.
