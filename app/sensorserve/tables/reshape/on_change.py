"""Tells a tag that is logged on change from one that is scanned, by its times and its values.

Silence means that the first has kept its value, and that the second has failed.
"""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.common.runs import is_gap
from sensorserve.tables.table import Field

Ticks = NDArray[np.int64]  # Microseconds, in which a grid is exact.
SECOND = 1_000_000

_SILENT_SCANS = 3  # A longer step is a silence, and not a lost scan or two.
_SPARSE = 4  # Periods between the values of a sparse tag.
_FEW_STEPS = 60  # With more, a tag that is logged on change shows it.
_LONG_RAMP, _SAMPLE = 130, 200
# A scanned tag would have repeated its value this many times. It has none with a chance of e^-n.
_SURELY_REPEATED, _LIKELY_REPEATED = 5, 3


class Logging(Enum):
    """How a tag seems to be logged."""

    SCANNED = auto()  # Or sampled, as a lab result is.
    PERHAPS_ON_CHANGE = auto()  # It has too few values to tell.
    ON_CHANGE = auto()
    IN_RAMPS = auto()  # On change, and it moves as only a set point does.
    WITH_HEARTBEAT = auto()  # On change, and again whenever a fixed time has passed.


class Activity:
    """The times at which any of an asset's tags was logged."""

    def __init__(self, times: Sequence[Ticks]) -> None:
        self._parts = [part for part in times if len(part)]
        self.end = max((int(part[-1]) for part in self._parts), default=0)

    @cached_property
    def _times(self) -> Ticks:
        return pl.Series(np.concatenate(self._parts)).unique().sort().to_numpy()

    def goes_on(self, starts: Ticks, ends: Ticks) -> Mask:
        """Returns the spans in which the tags are never all silent for over half of the span."""
        if not len(starts):
            return np.zeros(0, bool)
        after = np.searchsorted(self._times, starts + (ends - starts) // 2, side="right")
        return np.asarray(2 * (self._times[after] - self._times[after - 1]) <= ends - starts)


class Trace:
    """One tag's values at rising times, and the evidence in them of how it is logged."""

    def __init__(self, field: Field, times: Ticks) -> None:
        self.times, self.steps = times, np.diff(times)
        self._field = field

    @cached_property
    def values(self) -> Float64Array:
        """The values, with NaN for a missing one and a number for each label."""
        values = self._field.values
        numbers = values if self._field.kind == "number" else values.cast(pl.String).rank("dense")
        return numbers.cast(pl.Float64).to_numpy()

    @cached_property
    def changes(self) -> Float64Array:
        """The change over each step."""
        return np.diff(self.values)

    @cached_property
    def _scan(self) -> int:
        return int(np.quantile(self.steps, 0.1, method="lower"))

    @cached_property
    def _gaps(self) -> Mask:
        return np.asarray(is_gap(self.steps, self._scan))

    @cached_property
    def heartbeat(self) -> int | None:
        """The time after which an unchanged value is logged again, if that is many scans."""
        repeats = self.changes == 0
        if repeats.sum() < 3 or not (repeats[1:] & repeats[:-1]).any():
            return None
        beats = self.steps[repeats]
        beat = int(np.median(beats))
        is_regular = (abs(beats - beat) <= beat / 10).mean() >= 0.75
        return beat if is_regular and beat > _SILENT_SCANS * self._scan else None

    def logging(self, activity: Activity, period: int, *, alone: bool = False) -> Logging:
        """Returns how it is logged. `period` is the usual step of all the tags.

        A gap that all tags share may be an outage, and is no evidence unless the tag is `alone`.
        """
        if not len(self.steps):
            return Logging.SCANNED
        is_sparse = self.steps.mean() > _SPARSE * period
        own = np.flatnonzero(self._gaps)
        if not alone:
            own = own[activity.goes_on(self.times[own], self.times[own + 1])]
        is_slow = np.median(self.steps) > _SPARSE * period
        if not (len(own) or is_slow):
            return Logging.SCANNED
        if self.heartbeat:
            return Logging.WITH_HEARTBEAT
        silences = own[self.steps[own] > _SILENT_SCANS * self._scan]
        if not alone and self._field.kind == "number":
            if self._resumes_in_ramps(silences):
                return Logging.IN_RAMPS
            if self._rests_in(silences):
                return Logging.ON_CHANGE
        repeats = int((self.changes == 0).sum())
        expected = self._chance_repeats() if is_slow or len(own) > len(self.steps) / 10 else 0
        if self.has_deadband() or expected >= _SURELY_REPEATED + 10 * repeats:
            return Logging.ON_CHANGE
        if repeats or len(self.steps) > _FEW_STEPS or not is_sparse:
            return Logging.SCANNED
        on_schedule = abs(self.steps / np.median(self.steps) - 1) <= 0.3
        has_schedule = len(self.steps) > 2 and on_schedule.mean() >= (0.6 if is_slow else 0.85)
        if has_schedule and expected < _LIKELY_REPEATED:
            return Logging.SCANNED
        return Logging.PERHAPS_ON_CHANGE

    def has_deadband(self) -> bool:
        """Returns whether many changes are just over some size, and next to none is under it.

        In a scanned tag the smallest changes are the commonest, unless it climbs as a total does.
        """
        if self._field.kind != "number" or not len(self.steps):
            return False
        changes, gaps = self.changes, self._gaps
        # Some historians log the old value once more, one scan before a change.
        announces = (changes == 0) & (self.steps > _SILENT_SCANS * self._scan)
        used = ~np.isnan(changes) & ~(announces & np.append(~gaps[1:], False))
        changes, gaps = changes[used], gaps[used]
        sizes = np.sort(abs(changes))
        smaller = np.arange(len(sizes) // 20 + 1)[: len(sizes)]
        just_over = np.searchsorted(sizes, 1.99 * sizes[smaller]) - smaller
        if not (just_over >= max(12, len(sizes) / 20) + 20 * smaller).any():
            return False
        if (np.diff(np.sign(changes)) != 0).mean() > 0.2:
            return True
        if gaps.sum() < 3 or gaps.all():
            return False
        return bool(np.median(abs(changes[gaps])) < 1.5 * np.median(abs(changes[~gaps])))

    def would_have_repeated(self) -> bool:
        """Returns whether values such as these, if scanned, would likely repeat the one before."""
        return self._chance_repeats() >= (_LIKELY_REPEATED + _SURELY_REPEATED) / 2

    def _chance_repeats(self) -> float:
        """Returns how many values would repeat the one before, if they came in a random order."""
        counts = np.unique(self.values[~np.isnan(self.values)], return_counts=True)[1]
        if (total := counts.sum()) < 2 or len(counts) < 2:
            return 0
        chance = (counts * (counts - 1)).sum() / (total * (total - 1))
        return float(-np.log1p(-chance) * np.isfinite(self.changes).sum())

    def _resumes_in_ramps(self, silences: Indices) -> bool:
        """Returns whether silences end in a straight line that starts from the value before."""
        changes, gaps = self.changes, self._gaps
        at = silences[silences + 2 < len(changes)]
        if not len(at) or (changes[~gaps] == 0).mean() > 0.02:
            return False
        first, slope, then = changes[at], changes[at + 1], changes[at + 2]
        joins = (abs(first - slope) < abs(slope) / 10) | (first == 0)
        straight = joins & (abs(then - slope) < abs(slope) / 10) & ~gaps[at + 1] & ~gaps[at + 2]
        ramps = int(straight.sum())  # A smooth reading with many values may have one by chance.
        return 3 * ramps >= len(at) and (ramps > 2 or len(changes) <= _LONG_RAMP * ramps)

    def _rests_in(self, silences: Indices) -> bool:
        """Returns whether it changes far less over its silences than in other spans as long."""
        silences = _some(silences[np.isfinite(self.changes[silences])])
        if len(silences) < 6:
            return False
        starts = _some(np.flatnonzero(~np.isnan(self.values)))
        ends = self.times[starts] + self.steps[silences, None]
        later = self.values[np.searchsorted(self.times, ends, side="right") - 1]
        usual, seen = abs(later - self.values[starts]), abs(self.changes[silences, None])
        known = (ends <= self.times[-1]) & ~np.isnan(usual)
        counts = known.sum(axis=1)
        smaller = (((usual < seen) + (usual == seen) / 2) * known).sum(axis=1)
        rank = ((smaller + 0.5) / (counts + 1)).mean()  # A half, if it is scanned.
        if 0.5 - rank > max(0.15, 4 / np.sqrt(12 * len(silences))):
            return True
        # Within a deadband the changes may be of the usual size, but are never the largest.
        ordered = np.sort(np.where(known, usual, np.inf))
        large = np.take_along_axis(ordered, (4 * counts // 5)[:, None], axis=1)
        expected = (((usual > large) & known).sum(axis=1) / np.maximum(counts, 1)).sum()
        return bool(expected >= 7 + 3 * (seen > large).sum())


def _some(rows: Indices) -> Indices:
    return rows[:: 1 + len(rows) // _SAMPLE]
