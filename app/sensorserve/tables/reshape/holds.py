"""Decides how long each value of each tag holds when the tags are resampled."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.runs import is_gap
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.on_change import SECOND, Activity, Logging, Ticks, Trace
from sensorserve.tables.table import Field, Table

FOREVER = np.iinfo(np.int64).max
_STALE_STEPS = 3  # A value is stale after this many times its tag's 90th-percentile interval.
_BUSY = 30  # With this many values, a tag shows how long its silences usually are.
_UNUSUAL = 5  # Times its fourth-longest silence.
_SHOWN = Logging.ON_CHANGE, Logging.IN_RAMPS, Logging.WITH_HEARTBEAT


@dataclass(frozen=True)
class Hold:
    """How long one tag's values hold, for one asset."""

    limit: int
    steady: bool = False
    failed: tuple[int, ...] = ()  # The values after which a steady tag failed. They go stale.
    usual: int = 0  # The limit for those.
    outages: tuple[int, ...] = ()  # A time within each of those failures that all tags share.
    unclear: tuple[tuple[int, int], ...] = ()  # Silences that may be failures, or no change.

    def limits(self, positions: Indices) -> Ticks | int:
        """Returns how long the values at these positions hold."""
        if not self.failed:
            return self.limit
        return np.where(np.isin(positions, self.failed), self.usual, self.limit)


@dataclass(frozen=True)
class Declared:
    """What the flags and the model say about the tags, by the names that the file gives them."""

    limits: Mapping[str, int]
    steady: frozenset[str]

    @classmethod
    def of(cls, fields: Sequence[Field], options: ReadOptions) -> "Declared":
        """Matches the names in the options with these columns."""
        table = Table("", list({field.name: field for field in fields}.values()), [])
        limits = {
            field.name: to_ticks(seconds)
            for name, seconds in options.stale_after_by_tag.items()
            if (field := table.get(name))
        }
        return cls(limits, frozenset(f.name for name in options.steady if (f := table.get(name))))


def to_ticks(seconds: float) -> int:
    """Returns a duration in microseconds, with FOREVER for an infinite one."""
    return round(min(seconds * SECOND, FOREVER))


def decide_holds(
    assets: Sequence[Sequence[tuple[Field, Ticks]]], period: int, scan: int, options: ReadOptions
) -> list[list[Hold]]:
    """Returns a Hold for each tag of each asset. `scan` is the usual step of all the tags.

    A tag that is logged on change for one asset is so for those that show too little of it.
    """
    declared = Declared.of([field for tags in assets for field, _ in tags], options)
    activities = [Activity([times for _, times in tags]) for tags in assets]
    logging = [
        _logging(tags, activity, scan) for tags, activity in zip(assets, activities, strict=True)
    ]
    shown = {name for kinds in logging for name, kind in kinds.items() if kind in _SHOWN}
    holds = []
    for tags, activity, kinds in zip(assets, activities, logging, strict=True):
        decided = []
        for field, times in tags:
            trace, kind = Trace(field, times), kinds[field.name]
            is_known = field.steady or field.name in declared.steady
            is_known = is_known or (field.name in shown and len(times) < _BUSY)
            is_known = is_known and not _mostly_repeats(trace, field.name in declared.steady)
            if _is_a_state(field, trace.steps, period):
                hold = Hold(FOREVER, steady=len(times) > 1 and kind is not Logging.SCANNED)
            elif is_known:
                hold = replace(_hold(trace, Logging.ON_CHANGE, activity, period), unclear=())
            else:
                hold = _hold(trace, kind, activity, period)
            limit = declared.limits.get(field.name)
            if limit is None and options.stale_after is not None:
                limit = to_ticks(options.stale_after)
            if limit is not None:
                steady = hold.steady and limit >= trace.steps.max(initial=0)
                hold = Hold(limit, steady=steady or limit == FOREVER)
            decided.append(hold)
        holds.append(_with_shared_outages(decided, tags, activity))
    return holds


def _logging(
    tags: Sequence[tuple[Field, Ticks]], activity: Activity, scan: int
) -> dict[str, Logging]:
    """Returns how each tag is logged. If all have a deadband, they may all rest at once."""
    varying = (Trace(*tag) for tag in tags if len(tag[1]) > 1)
    all_rest = all(trace.has_deadband() for trace in varying)
    kinds = {}
    for field, times in tags:
        trace = Trace(field, times)
        kind = Logging.SCANNED if field.kind == "time" else trace.logging(activity, scan)
        if kind is Logging.SCANNED and all_rest:
            kind = trace.logging(activity, scan, alone=True)
        kinds[field.name] = kind
    return kinds


def _is_a_state(field: Field, steps: Ticks, period: int) -> bool:
    """Returns whether it is discrete and logged only when it changes, unlike a row counter."""
    if not field.discrete or (field.values == field.values.shift()).any():
        return False
    return field.discrete == "category" or not len(steps) or bool(is_gap(np.median(steps), period))


def _mostly_repeats(trace: Trace, for_model: bool) -> bool:
    """Returns whether this file scans the tag, though it is logged on change elsewhere."""
    return bool(2 * (trace.changes == 0).sum() > max(len(trace.steps), _BUSY * for_model))


def _hold(trace: Trace, kind: Logging, activity: Activity, period: int) -> Hold:
    steps = trace.steps
    usual = _STALE_STEPS * (int(np.quantile(steps, 0.9, method="lower")) if len(steps) else period)
    if kind is Logging.SCANNED or not len(trace.times):
        return Hold(usual)
    if kind is Logging.WITH_HEARTBEAT:
        return Hold(max(usual, _STALE_STEPS * (trace.heartbeat or 0)), steady=True)
    lengths = np.append(steps, activity.end - trace.times[-1]) * ~np.isnan(trace.values)
    if kind is Logging.PERHAPS_ON_CHANGE:
        unclear = _spans(trace.times, lengths, np.flatnonzero(lengths > usual))
        return Hold(usual, usual=usual, unclear=unclear) if unclear else Hold(FOREVER, steady=True)
    if kind is Logging.IN_RAMPS or len(steps) < _BUSY:
        return Hold(FOREVER, steady=True)
    return _hold_unless_it_fails(trace, lengths, activity, usual)


def _hold_unless_it_fails(trace: Trace, lengths: Ticks, activity: Activity, usual: int) -> Hold:
    """Judges the silences that are far longer than the tag's others.

    It failed if it comes back with a greater jump than it ever makes.
    """
    times, values, sizes = trace.times, trace.values, abs(trace.changes)
    silences = np.flatnonzero(lengths > usual)
    shared = silences[~activity.goes_on(times[silences], times[silences] + lengths[silences])]
    own = np.delete(lengths, shared)
    longest = max(usual, _UNUSUAL * int(np.partition(own, -4)[-4]))
    unusual = silences[lengths[silences] > longest]
    ordinary = np.delete(np.append(sizes, 0), unusual)
    jumps = np.append(sizes, 0)[unusual] > 1.5 * np.nanmax(ordinary)
    rests = np.array([_is_at_rest(values, at) for at in unusual], bool)
    failed, outages = unusual[jumps], np.intersect1d(unusual[jumps], shared)
    return Hold(
        FOREVER,
        steady=True,
        failed=tuple(failed.tolist()),
        usual=usual,
        outages=tuple((times[outages] + lengths[outages] // 2).tolist()),
        unclear=_spans(times, lengths, unusual[~jumps & ~rests]),
    )


def _is_at_rest(values: Float64Array, at: int) -> bool:
    """Returns whether a value is zero, or an end of the range that the tag was switched to."""
    low, high = np.nanmin(values), np.nanmax(values)
    is_an_end = min(values[at] - low, high - values[at]) <= (high - low) / 20
    was_switched = at > 0 and abs(values[at] - values[at - 1]) > (high - low) / 4
    return bool(is_an_end and (was_switched or values[at] == 0))


def _spans(times: Ticks, lengths: Ticks, rows: Indices) -> tuple[tuple[int, int], ...]:
    return tuple(zip(times[rows].tolist(), (times + lengths)[rows].tolist(), strict=True))


def _with_shared_outages(
    holds: list[Hold], tags: Sequence[tuple[Field, Ticks]], activity: Activity
) -> list[Hold]:
    """Takes an unclear silence of all the tags for an outage, if another tag shows it to be one."""
    outages = np.array([time for hold in holds for time in hold.outages], np.int64)
    scanned = any(
        not hold.steady and not hold.unclear and len(times) >= _BUSY
        for hold, (_, times) in zip(holds, tags, strict=True)
    )
    settled = []
    for hold in holds:
        starts, ends = np.array(hold.unclear, np.int64).reshape(-1, 2).T
        shown = ((starts[:, None] < outages) & (outages < ends[:, None])).any(axis=1)
        over = ~activity.goes_on(starts, ends) & (shown | scanned)
        middles = (starts + (ends - starts) // 2)[over].tolist()
        unclear = tuple(span for span, gone in zip(hold.unclear, over, strict=True) if not gone)
        settled.append(replace(hold, unclear=unclear, outages=(*hold.outages, *middles)))
    return settled


def doubt_about(source: str, name: str, silence: str, stale_after: str) -> TableError:
    """Returns the refusal of a tag whose `silence` may or may not mean that its value holds."""
    hold, expire = (shlex.quote(f"{name}={time}") for time in ("never", stale_after))
    return TableError(
        f"{source}: {name!r} {silence}, and the file does not show whether its value holds "
        "meanwhile.",
        hint=f"If it is logged on change, give --stale-after {hold}. If it is missing there, give "
        f"--stale-after {expire}.",
    )


def notes_on_holds(fields: Sequence[Field]) -> list[str]:
    """Returns notes that name the columns whose values hold, and those of which it is unclear."""
    fields, notes = [field for field in fields if not field.role], []
    if steady := [field for field in fields if field.steady and not field.doubt]:
        notes.append(f"Logged on change, so each value holds until the next: {_listed(steady)}.")
    if unclear := [field for field in fields if field.doubt]:
        notes.append(
            f"Perhaps logged on change, so an input needs --stale-after: {_listed(unclear)}."
        )
    return notes


def _listed(fields: Sequence[Field]) -> str:
    more = f" and {len(fields) - 20:,} more" * (len(fields) > 20)
    return ", ".join(repr(field.name) for field in fields[:20]) + more
