"""Resamples series that each have their own times onto one grid, holding each last value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from sensorserve.common.durations import format_duration
from sensorserve.common.runs import same_period
from sensorserve.tables.columns.quality_codes import apply_series_quality
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import join_fields
from sensorserve.tables.reshape.holds import Hold, decide_holds, doubt_about, notes_on_holds
from sensorserve.tables.reshape.on_change import SECOND, Ticks
from sensorserve.tables.reshape.replicates import CORRECTION_HINT, disagreeing_pair
from sensorserve.tables.reshape.spellings import unify_spellings
from sensorserve.tables.table import MAX_COLUMNS, Field, Lines, Table, TagSeries
from sensorserve.tables.time.daylight_saving import HOUR, SQUEEZED_STEP, rows_that_may_repeat
from sensorserve.tables.time.periods import round_period
from sensorserve.tables.time.restarts import restarts
from sensorserve.tables.time.timeline import (
    ZONE_HINT,
    Timeline,
    exact_times,
    format_times,
    joined_timeline,
)
from sensorserve.tables.time.timestamps import DAY, Seconds

_MAX_GRID_VALUES = 100_000_000
_MAX_CONFLICT_SHARE = 0.05  # With more, they are two series rather than a few corrections.
_MOVED = 0.1  # Of a reading's variance. A sample's row may be that far from its own readings.
_MAX_COMPARED_TAGS, _MAX_COMPARED_TIMES = 20, 500


@dataclass(frozen=True)
class _Readings:
    """One tag's values for one asset, at rising times."""

    field: Field
    times: Ticks
    conflicts: int  # How many times had several different values.
    hold: Hold = Hold(0)  # noqa: RUF009


def pivot(source: str, series: Sequence[TagSeries], options: ReadOptions, *, hold: bool) -> Table:
    """Returns one column for each tag. Without `hold`, the rows are the times of the values."""
    if not series:
        raise TableError(f"{source}: it has no values beside its times.")
    series, bad_count = apply_series_quality(series, options.good_quality)
    series = unify_spellings([tag.without_held() for tag in series], options)
    times = exact_times([tag.timeline for tag in series])
    grouped: dict[str, dict[str, list[TagSeries]]] = defaultdict(lambda: defaultdict(list))
    untimed = 0
    for tag, seconds in zip(series, times, strict=True):
        if tag.timeline.kind != "dates" and restarts(seconds[~np.isnan(seconds)]):
            raise TableError(
                f"{tag.timeline.source}: its clock restarts, so its rows cannot be resampled.",
                hint="Name the column that tells the passes apart with --asset-column, or give "
                "each pass its own file.",
            )
        if hold:
            _refuse_repeated_hour(tag, seconds)
        timed = replace(tag, timeline=tag.timeline.with_times(seconds))
        grouped[tag.asset][tag.field.name].append(timed)
        untimed += tag.field.values.filter(np.isnan(seconds)).count()
    names = list(dict.fromkeys(tag.field.name for tag in series))
    if len(names) > MAX_COLUMNS:
        raise TableError(f"{source} has {len(names):,} tags; the limit is {MAX_COLUMNS:,}.")
    assets = {a: [_join_files(p, hold) for p in grouped[a].values()] for a in sorted(grouped)}
    all_tags = [tag for tags in assets.values() for tag in tags]
    if not any(len(tag.times) for tag in all_tags):
        raise TableError(f"{source}: none of its values has a time.")
    period, phase = 0, 0
    if hold:
        scan = _usual_step(all_tags)
        period, phase = _period_and_phase(all_tags, scan, options)
        assets = _with_holds(source, assets, period, min(scan, period), options)
        assets = {a: _with_target_faults(source, tags, period, phase) for a, tags in assets.items()}
    grids, parts, max_rows = {}, [], _MAX_GRID_VALUES // len(names)
    for asset, tags in assets.items():
        grids[asset] = grid = _grid(source, tags, period, phase, max_rows)
        parts.append(Table(source, [_on_grid(tag, grid, period) for tag in tags], []))
        max_rows -= len(grid)
    by_name = [{field.name: field for field in part.fields} for part in parts]
    fields = [join_fields([part.get(name) for part in by_name], parts) for name in names]
    table = _with_times(Table(source, fields, []), grids, [s.timeline for s in series], options)
    outcome = "is missing there" if hold else "takes their mean"
    conflicts = sum(tag.conflicts for tag in all_tags)
    counts = {
        "values of bad quality are missing.": bad_count,
        "values have no time, and are skipped.": untimed,
        f"times have different values of one tag, which {outcome}.": conflicts,
    }
    table.notes.extend(f"{count:,} {what}" for what, count in counts.items() if count)
    if hold:
        every = format_duration(period / SECOND)
        table.notes.append(f"Made a row every {every}, with each tag's latest value.")
        table.notes.extend(notes_on_holds(fields))
    return table


def _refuse_repeated_hour(tag: TagSeries, seconds: Seconds) -> None:
    """Refuses a tag that passes twice through an hour, unlike one with a row written twice."""
    timeline, ends = tag.timeline, []
    if timeline.zoned or timeline.kind != "dates":
        return
    for start, end in timeline.repeats:
        again = ((seconds > start) & (seconds <= end + SQUEEZED_STEP / 2)).sum()
        if again > 1 or (again and ((seconds > start - HOUR) & (seconds <= start)).sum() <= 2):
            ends.append(start)
    if len(rows := rows_that_may_repeat(seconds)):  # Sorting by time interleaves the two passes.
        night = pl.DataFrame({"time": seconds[rows], "value": tag.field.values.gather(rows)})
        times = night.unique()["time"]
        twice = times.filter(times.is_duplicated()).unique().to_numpy()
        if len(twice) > 1 and np.ptp(twice % DAY) < HOUR:
            ends.append(twice.max())
    if ends:
        last = format_times(np.array([min(ends)]), zoned=False)[0]
        raise TableError(
            f"{timeline.source} repeats its times up to {last}, as when the clocks go back. "
            "Without their time zone, that hour cannot be resampled.",
            hint=f"{ZONE_HINT} If its clock never changes, give --time-zone UTC.",
        )


def _with_holds(
    source: str, assets: dict[str, list[_Readings]], period: int, scan: int, options: ReadOptions
) -> dict[str, list[_Readings]]:
    """Gives each tag its Hold, and marks its field as steady or as in doubt."""

    def with_hold(tag: _Readings, hold: Hold) -> _Readings:
        field = replace(tag.field, steady=hold.steady)
        if hold.unclear:
            longest = format_duration(max(end - start for start, end in hold.unclear) / SECOND)
            usual = format_duration(hold.usual / SECOND)
            doubt = doubt_about(source, field.name, f"is silent for {longest}", usual)
            field = replace(field, doubt=doubt)
        return replace(tag, field=field, hold=hold)

    pairs = [[(tag.field, tag.times) for tag in tags] for tags in assets.values()]
    holds = decide_holds(pairs, period, scan, options)
    return {a: [*map(with_hold, assets[a], its)] for a, its in zip(assets, holds, strict=True)}


def _with_target_faults(
    source: str, tags: list[_Readings], period: int, phase: int
) -> list[_Readings]:
    """Marks each sparse tag that a coarse grid sets beside readings that have since moved.

    As an input it is right, since its latest value is all that a model would know.
    """
    steps = {
        i: float(np.median(np.diff(tag.times)))
        for i, tag in enumerate(tags)
        if len(tag.times) > 1 and tag.field.kind == "number"
        if not (tag.field.role or tag.field.discrete or tag.field.steady)
    }
    finest, marked = min(steps.values(), default=0), list(tags)
    fast = [tags[i] for i, step in steps.items() if step <= 2 * finest][:_MAX_COMPARED_TAGS]
    for i, step in steps.items() if period > 2 * finest else ():
        times = tags[i].times[np.append(np.diff((phase - tags[i].times) // period) != 0, True)]
        times = times[:: 1 + len(times) // _MAX_COMPARED_TIMES]  # Each is the last before its row.
        ages = (phase - times) % period
        if min(np.median(ages), step / 2) <= 2 * finest:
            continue
        if np.quantile([_movement(tag, times, times + ages) for tag in fast], 0.75) > _MOVED:
            every = format_duration(max(round_period(np.array([finest / SECOND])), 0.001))
            fault = TableError(
                f"{source}: {tags[i].field.name!r} is about "
                f"{format_duration(float(np.median(ages)) / SECOND)} older than the readings in "
                "its row, so it cannot be their target.",
                hint=f"Give --every {every}, or leave out --every.",
            )
            marked[i] = replace(tags[i], field=replace(tags[i].field, target_fault=fault))
    return marked


def _movement(tag: _Readings, starts: Ticks, ends: Ticks) -> float:
    """Returns its mean squared change over these spans, less its noise, as a share of variance."""
    values = tag.field.values.to_numpy()
    first, last = (np.maximum(tag.times.searchsorted(t, "right") - 1, 0) for t in (starts, ends))
    moved, noise = ((values[rows] - values[first]) ** 2 for rows in (last, first - (first > 0)))
    excess = (moved - noise)[np.isfinite(moved - noise)]
    return float(excess.mean() / (np.nanvar(values) or 1)) if len(excess) else 0


def _join_files(parts: list[TagSeries], hold: bool) -> _Readings:
    """Joins one tag's series from several files. Without `hold`, repeated values are averaged."""
    tables = [Table(part.timeline.source, [part.field], []) for part in parts]
    field = join_fields([part.field for part in parts], tables)
    seconds = [pl.Series(part.timeline.seconds, nan_to_null=True) for part in parts]
    times = [(part * SECOND).round().cast(pl.Int64, strict=False) for part in seconds]
    frame = pl.DataFrame({"time": pl.concat(times), "value": field.values}).drop_nulls("time")
    frame, conflicts = frame.sort("time"), 0
    averaged = not hold and field.kind == "number" and not field.discrete
    if (frame["time"].diff() == 0).any():
        if averaged:
            field = replace(field, fault=field.fault or _correction(field, pl.concat(times), parts))
        value = pl.col("value").drop_nulls()
        one = value.mean() if averaged else value.first()
        frame = frame.group_by("time", maintain_order=True).agg(one, n=value.n_unique())
        conflicts = int((frame["n"] > 1).sum())
        frame = frame.with_columns(value=pl.when((pl.col("n") == 1) | averaged).then("value"))
    sources = " and ".join(dict.fromkeys(table.source for table in tables))
    many = conflicts > max(2, _MAX_CONFLICT_SHARE * len(frame)) or 0 < len(frame) <= 2 * conflicts
    by_file = defaultdict(list)  # A file has a part for each spelling of the tag.
    for table, part in zip(tables, times, strict=True):
        by_file[table.source].append(part)
    mixed = (many and not averaged) or _interleaved([*map(pl.concat, by_file.values())])
    if mixed and field.role is None and (field.kind == "number" or field.discrete):
        raise TableError(
            f"{sources}: {field.name!r} has several series at once, which cannot be told apart.",
            hint="Name the column that separates them with --asset-column or a second "
            f"--tag-column, read the files one at a time, or give --ignore {field.name!r}.",
        )
    return _Readings(replace(field, values=frame["value"]), frame["time"].to_numpy(), conflicts)


def _correction(field: Field, times: pl.Series, parts: list[TagSeries]) -> TableError | None:
    """Returns the refusal of two results at one time that are too far apart to be replicates."""
    values = field.values.set(times.is_null(), None).to_numpy()
    if (pair := disagreeing_pair(values, times.fill_null(0).to_numpy())) is None:
        return None
    lines = Lines.joined([part.lines for part in parts])
    return TableError(
        f"{lines.describe(*pair) if lines else parts[0].timeline.source}: {field.name!r} is both "
        f"{values[pair[0]]:.10g} and {values[pair[1]]:.10g} at one time.",
        hint=CORRECTION_HINT,
    )


def _interleaved(files: list[pl.Series]) -> bool:
    """Returns whether the files cover one period with different times, unlike one series."""
    seen = np.empty(0, np.int64)
    for times in sorted((t.drop_nulls().to_numpy() for t in files if t.count()), key=np.min):
        inside = times[times < seen.max()] if len(seen) else seen
        if (~np.isin(inside, seen)).sum() > max(2, len(inside) / 2):
            return True
        seen = times if not len(seen) or times.max() > seen.max() else seen
    return False


def _usual_step(tags: list[_Readings]) -> int:
    steps = np.concatenate([np.diff(tag.times) for tag in _not_ignored(tags)])
    return max(1, round(round_period(steps / SECOND) * SECOND)) if len(steps) else SECOND


def _not_ignored(tags: list[_Readings]) -> list[_Readings]:
    return [tag for tag in tags if tag.field.role is None] or tags


def _period_and_phase(tags: list[_Readings], period: int, options: ReadOptions) -> tuple[int, int]:
    """Returns the grid's period, given the tags' own, and its offset from multiples of that."""
    if options.every:
        return round(options.every * SECOND), 0
    if (needed := options.model_period) and period < needed * SECOND:  # Never a finer one.
        period = period if same_period(period / SECOND, needed) else round(needed * SECOND)
    phases = np.concatenate([tag.times % period for tag in _not_ignored(tags)])
    middle = int(np.quantile(phases, 0.5, method="lower")) if len(phases) else 0
    return period, middle if (phases == middle).mean() > 0.5 else 0


def _grid(source: str, tags: list[_Readings], period: int, phase: int, max_rows: int) -> Ticks:
    """Returns the rows' times. There are none while all tags are silent, as in a shutdown."""
    tags = [tag for tag in tags if len(tag.times)]
    times = pl.Series(np.concatenate([np.empty(0, np.int64), *(tag.times for tag in tags)]))
    if not period or not tags:
        starts = times.unique().sort().to_numpy()
        counts = np.ones(len(starts), np.int64)
    else:
        slots = (-((phase - times) // period)).unique().sort().to_numpy()  # The next row's number.
        timed = [tag for tag in tags if not tag.field.discrete] or tags
        timed = [tag for tag in timed if len(tag.times) > 1] or timed
        steps = np.diff(slots, append=slots[-1] + 1)
        starts, silence = slots * period + phase, min(tag.hold.limit for tag in timed)
        counts = np.where(steps * period <= silence, steps, 1)
        outages = np.array([time for tag in tags for time in tag.hold.outages], np.int64)
        counts[slots.searchsorted(-((phase - outages) // period), "right") - 1] = 1
    if counts.sum() > max_rows:
        raise TableError(
            f"{source}: a row every {format_duration(period / SECOND)} would make over the limit "
            f"of {_MAX_GRID_VALUES:,} values.",
            hint="Give a longer --every.",
        )
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.asarray(np.repeat(starts, counts) + within * period)


def _on_grid(readings: _Readings, grid: Ticks, period: int) -> Field:
    field = readings.field
    if not len(readings.times):
        return replace(field, values=field.values.clear(len(grid)))
    latest = np.searchsorted(readings.times, grid, side="right") - 1
    age = grid - readings.times[latest]
    fresh = (latest >= 0) & (age <= readings.hold.limits(latest))
    values = field.values.gather(pl.Series(latest).set(pl.Series(~fresh), None))
    held = fresh & (age >= period) & (age > 0)
    return replace(field, values=values, held=held if held.any() else None)


def _with_times(
    table: Table, grids: dict[str, Ticks], timelines: list[Timeline], options: ReadOptions
) -> Table:
    """Adds the time and the asset as the first columns, and sorts the rows by them."""
    first, seconds = timelines[0], np.concatenate(list(grids.values())) / SECOND
    shared = len(first.columns) == 1 and all(t.columns == first.columns for t in timelines)
    name = first.columns[0] if shared and not table.get(first.columns[0]) else "Time"
    while table.get(name):
        name += "_"
    timeline = replace(joined_timeline(timelines, table.source), columns=(name,))
    added = [Field(name=name, header=name, kind="time", values=timeline.as_text(seconds))]
    if label := options.asset_column:
        which = np.repeat(np.arange(len(grids)), [len(grid) for grid in grids.values()])
        names = pl.Series(list(grids)).gather(which)
        added.append(Field(name=label, header=label, kind="text", values=names, role="asset"))
    table = replace(table, fields=added + table.fields, timeline=timeline.with_times(seconds))
    return table.take(np.argsort(seconds, kind="stable")) if len(grids) > 1 else table
