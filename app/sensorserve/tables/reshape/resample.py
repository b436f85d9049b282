"""Resamples series that each have their own times onto one grid, holding each last value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.common.durations import format_duration
from sensorserve.common.runs import is_gap, same_period
from sensorserve.tables.columns.quality_codes import apply_series_quality
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import join_fields
from sensorserve.tables.table import MAX_COLUMNS, Field, Table, TagSeries
from sensorserve.tables.time.periods import round_period
from sensorserve.tables.time.restarts import restarts
from sensorserve.tables.time.timeline import ZONE_HINT, Timeline, exact_times, joined_timeline

_MAX_GRID_VALUES = 100_000_000
_STALE_STEPS = 3  # A value is stale after this many times its tag's 90th-percentile interval.
_MAX_CONFLICT_SHARE = 0.05  # With more, they are two series rather than a few corrections.

_Ticks = NDArray[np.int64]  # Microseconds, in which a grid is exact.
_SECOND = 1_000_000


@dataclass(frozen=True)
class _Readings:
    """One tag's values for one asset, at rising times."""

    field: Field
    times: _Ticks
    conflicts: int  # How many times had several different values.

    def stale_after(self, period: int, options: ReadOptions) -> int:
        if options.stale_after is not None:
            return round(options.stale_after * _SECOND)
        steps = np.diff(self.times)
        if self._is_a_state(steps, period):
            return np.iinfo(np.int64).max
        interval = int(np.quantile(steps, 0.9, method="lower")) if len(steps) else period
        return _STALE_STEPS * interval

    def _is_a_state(self, steps: _Ticks, period: int) -> bool:
        """Returns whether it is discrete and logged only when it changes, unlike a row counter."""
        values = self.field.values
        if not self.field.discrete or (values == values.shift()).any():
            return False
        is_sparse = not len(steps) or is_gap(np.median(steps), period)
        return self.field.discrete == "category" or bool(is_sparse)


def pivot(source: str, series: Sequence[TagSeries], options: ReadOptions, *, hold: bool) -> Table:
    """Returns one column for each tag. Without `hold`, the rows are the times of the values."""
    if not series:
        raise TableError(f"{source}: it has no values beside its times.")
    series, bad_count = apply_series_quality(_unify_case(series), options.good_quality)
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
    period, phase = _period_and_phase(all_tags, options) if hold else (0, 0)
    grids, parts, max_rows = {}, [], _MAX_GRID_VALUES // len(names)
    for asset, tags in assets.items():
        grids[asset] = grid = _grid(source, tags, period, phase, max_rows, options)
        parts.append(Table(source, [_on_grid(tag, grid, period, options) for tag in tags], []))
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
        every = format_duration(period / _SECOND)
        table.notes.append(f"Made a row every {every}, with each tag's latest value.")
        if any(tag.timeline.repeats for tag in series):
            table.warnings.append(
                f"The clocks go back in it, and the repeated hour gets no rows. {ZONE_HINT}"
            )
        table.warnings.extend(_warn_of_old_values(all_tags, period, phase))
    return table


def _unify_case(series: Sequence[TagSeries]) -> list[TagSeries]:
    """Gives a tag one case across files. Two cases within one file are two tags."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    distinct = set()
    for tag in series:
        name = tag.field.name
        if spellings[name.casefold()].setdefault(tag.timeline.source, name) != name:
            distinct.add(name.casefold())
    first = {k: next(iter(names.values())) for k, names in spellings.items() if k not in distinct}
    names = (first.get(tag.field.name.casefold(), tag.field.name) for tag in series)
    return [replace(s, field=replace(s.field, name=n)) for s, n in zip(series, names, strict=True)]


def _warn_of_old_values(tags: list[_Readings], period: int, phase: int) -> list[str]:
    """Warns of a sparse tag that a coarse grid sets beside much later readings."""
    tags = [
        tag for tag in tags if len(tag.times) > 1 and not (tag.field.role or tag.field.discrete)
    ]
    steps = [np.median(np.diff(tag.times)) for tag in tags]
    finest = min(steps, default=0)
    for tag, step in zip(tags, steps, strict=True):
        if (age := min(np.median((phase - tag.times) % period), step / 2)) > 2 * finest:
            return [
                f"{tag.field.name!r} is about {format_duration(round(age / _SECOND, 3))} older "
                "than the rest of its row. If it is a target, give a shorter --every, or --lab."
            ]
    return []


def _join_files(parts: list[TagSeries], hold: bool) -> _Readings:
    """Joins one tag's series from several files. Without `hold`, repeated values are averaged."""
    tables = [Table(part.timeline.source, [part.field], []) for part in parts]
    field = join_fields([part.field for part in parts], tables)
    seconds = [pl.Series(part.timeline.seconds, nan_to_null=True) for part in parts]
    times = [(part * _SECOND).round().cast(pl.Int64, strict=False) for part in seconds]
    frame = pl.DataFrame({"time": pl.concat(times), "value": field.values}).drop_nulls("time")
    frame, conflicts = frame.sort("time"), 0
    averaged = not hold and field.kind == "number" and not field.discrete
    if (frame["time"].diff() == 0).any():
        value = pl.col("value").drop_nulls()
        one = value.mean() if averaged else value.first()
        frame = frame.group_by("time", maintain_order=True).agg(one, n=value.n_unique())
        conflicts = int((frame["n"] > 1).sum())
        frame = frame.with_columns(value=pl.when((pl.col("n") == 1) | averaged).then("value"))
    sources = " and ".join(dict.fromkeys(table.source for table in tables))
    many = conflicts > max(2, _MAX_CONFLICT_SHARE * len(frame)) or 0 < len(frame) <= 2 * conflicts
    mixed = (many and not averaged) or _interleaved(times)
    if mixed and field.role is None and (field.kind == "number" or field.discrete):
        raise TableError(
            f"{sources}: {field.name!r} has several series at once, which cannot be told apart.",
            hint="Name the column that separates them with --asset-column or a second "
            f"--tag-column, read the files one at a time, or give --ignore {field.name!r}.",
        )
    return _Readings(replace(field, values=frame["value"]), frame["time"].to_numpy(), conflicts)


def _interleaved(files: list[pl.Series]) -> bool:
    """Returns whether the files cover one period with different times, unlike one series."""
    seen = np.empty(0, np.int64)
    for times in sorted((t.drop_nulls().to_numpy() for t in files if t.count()), key=np.min):
        inside = times[times < seen.max()] if len(seen) else seen
        if (~np.isin(inside, seen)).sum() > max(2, len(inside) / 2):
            return True
        seen = times if not len(seen) or times.max() > seen.max() else seen
    return False


def _period_and_phase(tags: list[_Readings], options: ReadOptions) -> tuple[int, int]:
    """Returns the grid's period, and its offset from multiples of the period."""
    if options.every:
        return round(options.every * _SECOND), 0
    tags = [tag for tag in tags if tag.field.role is None] or tags
    steps = np.concatenate([np.diff(tag.times) for tag in tags])
    period = max(1, round(round_period(steps / _SECOND) * _SECOND)) if len(steps) else _SECOND
    if (needed := options.model_period) and period < needed * _SECOND:  # Never a finer one.
        period = period if same_period(period / _SECOND, needed) else round(needed * _SECOND)
    phases = np.concatenate([tag.times % period for tag in tags])
    middle = int(np.quantile(phases, 0.5, method="lower")) if len(phases) else 0
    return period, middle if (phases == middle).mean() > 0.5 else 0


def _grid(
    source: str, tags: list[_Readings], period: int, phase: int, max_rows: int, options: ReadOptions
) -> _Ticks:
    """Returns the rows' times. There are none while all tags are silent, as in a shutdown."""
    tags = [tag for tag in tags if len(tag.times)]
    times = pl.Series(np.concatenate([np.empty(0, np.int64), *(tag.times for tag in tags)]))
    if not period or not tags:
        starts = times.unique().sort().to_numpy()
        counts = np.ones(len(starts), np.int64)
    else:
        slots = (-((phase - times) // period)).unique().sort().to_numpy()  # The next row's number.
        timed = [tag for tag in tags if not tag.field.discrete] or tags
        silence = min(tag.stale_after(period, options) for tag in timed)
        steps = np.diff(slots, append=slots[-1] + 1)
        starts, counts = slots * period + phase, np.where(steps * period <= silence, steps, 1)
    if counts.sum() > max_rows:
        raise TableError(
            f"{source}: a row every {format_duration(period / _SECOND)} would make over the limit "
            f"of {_MAX_GRID_VALUES:,} values.",
            hint="Give a longer --every.",
        )
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.asarray(np.repeat(starts, counts) + within * period)


def _on_grid(readings: _Readings, grid: _Ticks, period: int, options: ReadOptions) -> Field:
    field = readings.field
    if not len(readings.times):
        return replace(field, values=field.values.clear(len(grid)))
    latest = np.searchsorted(readings.times, grid, side="right") - 1
    age = grid - readings.times[latest]
    fresh = (latest >= 0) & (age <= (readings.stale_after(period, options) if period else 0))
    values = field.values.gather(pl.Series(latest).set(pl.Series(~fresh), None))
    held = fresh & (age >= period) & (age > 0)
    return replace(field, values=values, held=held if held.any() else None)


def _with_times(
    table: Table, grids: dict[str, _Ticks], timelines: list[Timeline], options: ReadOptions
) -> Table:
    """Adds the time and the asset as the first columns, and sorts the rows by them."""
    first, seconds = timelines[0], np.concatenate(list(grids.values())) / _SECOND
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
