"""Puts series that each have their own times onto one grid of rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.common.durations import write_duration
from sensorserve.tables.columns.quality_codes import without_bad_values
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import join_fields
from sensorserve.tables.reshape.series import Series
from sensorserve.tables.table import MAX_COLUMNS, Field, Table
from sensorserve.tables.time.periods import round_period
from sensorserve.tables.time.timeline import Timeline, exact_times, write_times

MAX_GRID_VALUES = 100_000_000
_STALE_STEPS = 3  # A value is stale after this many of its tag's longer steps.
_MOST_CONFLICTS = 0.05  # With more, they are two series rather than a few corrections.

Ticks = NDArray[np.int64]  # Microseconds, in which a grid is exact.
_SECOND = 1_000_000


@dataclass(frozen=True)
class _Readings:
    """One tag's values for one asset, at rising times."""

    field: Field
    times: Ticks
    conflicts: int  # Times that had different values, and so have none or their mean.

    def lifetime(self, period: int, options: ReadOptions) -> int:
        if options.stale_after is not None:
            return round(options.stale_after * _SECOND)
        steps = np.diff(self.times)
        return _STALE_STEPS * (
            int(np.quantile(steps, 0.9, method="lower")) if len(steps) else period
        )


def pivot(source: str, series: Sequence[Series], options: ReadOptions, *, hold: bool) -> Table:
    """Returns one column for each tag. Without `hold`, a row is a time at which any has a value."""
    if not series:
        raise TableError(f"{source}: it has no values beside its times.")
    series, bad = without_bad_values(_spelt_alike(series), options.good_quality)
    times = exact_times([each.timeline for each in series])
    grouped: dict[str, dict[str, list[Series]]] = defaultdict(lambda: defaultdict(list))
    timeless = 0
    for each, seconds in zip(series, times, strict=True):
        timed = replace(each, timeline=each.timeline.with_times(seconds))
        grouped[each.asset][each.field.name].append(timed)
        timeless += each.field.values.filter(np.isnan(seconds)).count()
    names = list(dict.fromkeys(each.field.name for each in series))
    if len(names) > MAX_COLUMNS:
        raise TableError(f"{source} has {len(names):,} tags; the limit is {MAX_COLUMNS:,}.")
    assets = {a: [_readings(p, hold) for p in grouped[a].values()] for a in sorted(grouped)}
    everything = [each for tags in assets.values() for each in tags]
    if not any(len(each.times) for each in everything):
        raise TableError(f"{source}: none of its values has a time.")
    period, phase = _spacing(everything, options) if hold else (0, 0)
    grids, room = {}, MAX_GRID_VALUES // len(names)
    for asset, tags in assets.items():
        grids[asset] = _grid(source, tags, period, phase, room, options)
        room -= len(grids[asset])
    parts = [
        Table(source, [_on_grid(each, grids[asset], period, options) for each in tags], [])
        for asset, tags in assets.items()
    ]
    by_name = [{field.name: field for field in part.fields} for part in parts]
    fields = [join_fields([each.get(name) for each in by_name], parts) for name in names]
    table = _with_times(Table(source, fields, []), grids, [s.timeline for s in series], options)
    outcome = "is missing there" if hold else "takes their mean"
    counts = {
        "values of bad quality are missing.": bad,
        "values have no time, and are passed over.": timeless,
        f"times have different values of one tag, which {outcome}.": sum(
            each.conflicts for each in everything
        ),
    }
    table.notes.extend(f"{count:,} {what}" for what, count in counts.items() if count)
    if hold:
        table.notes.append(
            f"Made a row every {write_duration(period / _SECOND)}, with each tag's latest value."
        )
        table.warnings.extend(_stale_in_rows(everything, period, phase))
    return table


def _spelt_alike(series: Sequence[Series]) -> list[Series]:
    """A tag's case may differ between files. Within one file, that makes another tag."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    distinct = set()
    for each in series:
        name = each.field.name
        if spellings[name.casefold()].setdefault(each.timeline.source, name) != name:
            distinct.add(name.casefold())
    first = {k: next(iter(names.values())) for k, names in spellings.items() if k not in distinct}
    names = (first.get(each.field.name.casefold(), each.field.name) for each in series)
    return [replace(s, field=replace(s.field, name=n)) for s, n in zip(series, names, strict=True)]


def _stale_in_rows(tags: list[_Readings], period: int, phase: int) -> list[str]:
    """Warns of a sparse tag that a coarse grid sets beside much later readings."""
    tags = [each for each in tags if len(each.times) > 1 and not each.field.role]
    steps = [np.median(np.diff(each.times)) for each in tags]
    finest = min(steps, default=0)
    for each, step in zip(tags, steps, strict=True):
        if (age := min(np.median((phase - each.times) % period), step / 2)) > 2 * finest:
            return [
                f"{each.field.name!r} is about {write_duration(round(age / _SECOND, 3))} older "
                "than the rest of its row. If it is a target, give a shorter --every, or --lab."
            ]
    return []


def _readings(parts: list[Series], hold: bool) -> _Readings:
    """Joins what several files have of one tag. A sample's repeated results are averaged."""
    tables = [Table(each.timeline.source, [each.field], []) for each in parts]
    field = join_fields([each.field for each in parts], tables)
    own = [pl.Series(each.timeline.certain, nan_to_null=True) for each in parts]
    own = [(each * _SECOND).round().cast(pl.Int64, strict=False) for each in own]
    frame = pl.DataFrame({"time": pl.concat(own), "value": field.values}).drop_nulls("time")
    frame, conflicts = frame.sort("time"), 0
    averaged = not hold and field.kind == "number"
    if (frame["time"].diff() == 0).any():
        value = pl.col("value").drop_nulls()
        one = value.mean() if averaged else value.first()
        frame = frame.group_by("time", maintain_order=True).agg(one, n=value.n_unique())
        conflicts = int((frame["n"] > 1).sum())
        frame = frame.with_columns(value=pl.when((pl.col("n") == 1) | averaged).then("value"))
    sources = " and ".join(dict.fromkeys(table.source for table in tables))
    mixed = conflicts > _MOST_CONFLICTS * len(frame) and (
        conflicts > 2 or 2 * conflicts >= len(frame)
    )
    mixed = (mixed and not averaged) or _interleaved(own)
    if mixed and field.role is None and field.kind == "number":
        raise TableError(
            f"{sources}: {field.name!r} has several series at once, which cannot be told apart. "
            "Name the column that does so with --asset-column or a second --tag-column, read the "
            f"files one at a time, or give --ignore {field.name!r}."
        )
    return _Readings(replace(field, values=frame["value"]), frame["time"].to_numpy(), conflicts)


def _interleaved(files: list[pl.Series]) -> bool:
    """Returns whether files overlap with other times, as two exports of one series would not."""
    seen = np.empty(0, np.int64)
    for times in sorted((t.drop_nulls().to_numpy() for t in files if t.count()), key=np.min):
        if len(seen) and (~np.isin(inside := times[times < seen.max()], seen)).sum() > max(
            2, len(inside) / 2
        ):
            return True
        seen = times if not len(seen) or times.max() > seen.max() else seen
    return False


def _spacing(tags: list[_Readings], options: ReadOptions) -> tuple[int, int]:
    """Returns the grid's period, and how far it lies after round times."""
    if options.every:
        return round(options.every * _SECOND), 0
    tags = [each for each in tags if each.field.role is None] or tags
    steps = np.concatenate([np.diff(each.times) for each in tags])
    period = max(1, round(round_period(steps / _SECOND) * _SECOND)) if len(steps) else _SECOND
    phases = np.concatenate([each.times % period for each in tags])
    middle = int(np.quantile(phases, 0.5, method="lower")) if len(phases) else 0
    return period, middle if (phases == middle).mean() > 0.5 else 0


def _grid(
    source: str, tags: list[_Readings], period: int, phase: int, room: int, options: ReadOptions
) -> Ticks:
    """Returns the rows' times. There are none while all tags are silent, as in a shutdown."""
    tags = [each for each in tags if len(each.times)]
    times = pl.Series(np.concatenate([np.empty(0, np.int64), *(each.times for each in tags)]))
    if not period or not tags:
        starts = times.unique().sort().to_numpy()
        counts = np.ones(len(starts), np.int64)
    else:
        slots = (-((phase - times) // period)).unique().sort().to_numpy()  # The next row's number.
        silence = min(each.lifetime(period, options) for each in tags)
        steps = np.diff(slots, append=slots[-1] + 1)
        starts, counts = slots * period + phase, np.where(steps * period <= silence, steps, 1)
    if counts.sum() > room:
        raise TableError(
            f"{source}: a row every {write_duration(period / _SECOND)} would make over the limit "
            f"of {MAX_GRID_VALUES:,} values. Give a longer --every."
        )
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.asarray(np.repeat(starts, counts) + within * period)


def _on_grid(readings: _Readings, grid: Ticks, period: int, options: ReadOptions) -> Field:
    field = readings.field
    if not len(readings.times):
        return replace(field, values=field.values.clear(len(grid)))
    latest = np.searchsorted(readings.times, grid, side="right") - 1
    age = grid - readings.times[latest]
    fresh = (latest >= 0) & (age <= (readings.lifetime(period, options) if period else 0))
    values = field.values.gather(pl.Series(latest).set(pl.Series(~fresh), None))
    held = fresh & (age >= period) & (age > 0)
    return replace(field, values=values, held=held if held.any() else None)


def _with_times(
    table: Table, grids: dict[str, Ticks], timelines: list[Timeline], options: ReadOptions
) -> Table:
    """Adds the time and the asset as the first columns, and sorts the rows by them."""
    first, seconds = timelines[0], np.concatenate(list(grids.values())) / _SECOND
    shared = len(first.columns) == 1 and all(t.columns == first.columns for t in timelines)
    name = first.columns[0] if shared and not table.get(first.columns[0]) else "Time"
    while table.get(name):
        name += "_"
    dated = first.kind == "dates"
    text = write_times(seconds, zoned=first.zoned) if dated else pl.Series(seconds)
    added = [Field(name=name, header=name, unit=None, kind="time", values=text.cast(pl.String))]
    if label := options.asset_column:
        which = np.repeat(np.arange(len(grids)), [len(grid) for grid in grids.values()])
        names = pl.Series(list(grids)).gather(which)
        added.append(
            Field(name=label, header=label, unit=None, kind="text", values=names, role="asset")
        )
    offset = first.offset if all(each.offset == first.offset for each in timelines) else None
    timeline = replace(
        first.with_times(seconds), source=table.source, columns=(name,), offset=offset
    )
    table = replace(table, fields=added + table.fields, timeline=timeline)
    return table.take(np.argsort(seconds, kind="stable")) if len(grids) > 1 else table
