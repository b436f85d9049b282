"""Joins a lab's sparse results to the process data, by time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.common.arrays import Indices, Mask
from sensorserve.common.durations import format_duration
from sensorserve.common.runs import is_gap
from sensorserve.tables.columns.roles import is_remark, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.averages import EPSILON, Averages
from sensorserve.tables.select.filters import Removal, dated_timeline
from sensorserve.tables.table import (
    Field,
    Table,
    numbered_frame,
    rows_by_asset,
    steps_within_assets,
)
from sensorserve.tables.time.periods import usual_period
from sensorserve.tables.time.timeline import exact_times
from sensorserve.tables.time.timestamps import DAY, Seconds

_MAX_DUPLICATES = 0.05  # The share of rows at another's time. With more, there are several series.


@dataclass(frozen=True)
class LabJoin:
    """Matches each sample with the latest row at or before its time less the `delay`."""

    process: History
    lab: Table
    targets: list[Field]
    delay: float
    average: float  # A sample needs half of the rows in so many seconds before its match.

    def run(
        self, row_filters: Sequence[Removal], sample_filters: Sequence[Removal]
    ) -> tuple[History, list[str]]:
        """Returns the process data with the results in their rows, and notes."""
        table, lab = self.process.table, self.lab
        times, taken = exact_times([dated_timeline(t, "Joining lab values") for t in (table, lab)])
        period = _period(table, times)
        table = replace(table, timeline=dated_timeline(table, "").with_times(times))
        latest, reasons = self._latest_rows(times, moments := taken - self.delay, period)
        for removal in row_filters:
            reasons[(reasons == "") & removal.rows[latest]] = f"removed by {removal.flag}"
        for removal in sample_filters:
            reasons[removal.rows] = f"removed by {removal.flag}"
        reasons[np.all([_is_missing(field) for field in self.targets], axis=0)] = "with no result"
        process = replace(self.process, table=table)
        if self.average and len(found := np.flatnonzero(reasons == "")):
            averages = Averages(process, latest[found], moments[found], self.average)
            too_few = found[~averages.has_enough_rows(period)]
            reasons[too_few] = "with under half of the rows to average"
        matched = np.flatnonzero(reasons == "")
        counts = Counter(reasons[reasons != ""]).most_common()
        summary = "; ".join(f"{count:,} {reason}" for reason, count in counts)
        note = f"Matched {len(matched):,} of {lab.rows:,} lab samples"
        note += f" to the readings {format_duration(self.delay)} earlier" * bool(self.delay)
        note += f", averaged over {format_duration(self.average)}" * bool(self.average)
        note += f". Not matched: {summary}." if summary else "."
        if not len(matched):
            raise TableError(note, hint="Check --lab-delay, --date-order and --time-zone.")
        rows, first, which = np.unique(latest[matched], return_index=True, return_inverse=True)
        notes = [note, *self._check_samples(matched, len(rows), taken, period)]
        replaced = [old.name for f in self.targets if (old := table.get(f.name))]
        notes += [f"{name!r} is the lab's, not the process data's." for name in replaced]
        fields = [field for field in table.fields if field.name not in replaced]
        fields += [
            _scatter_means(field.take(matched), which, rows, table.rows) for field in self.targets
        ]
        sampled = np.full(table.rows, np.nan)
        sampled[rows] = taken[matched[first]]
        return replace(process, table=replace(table, fields=fields), sampled=sampled), notes

    def _latest_rows(
        self, times: Seconds, moments: Seconds, period: float
    ) -> tuple[Indices, NDArray[np.object_]]:
        """Returns each sample's row, and the reason if it has none."""
        latest = np.zeros(self.lab.rows, np.intp)
        reasons = np.full(self.lab.rows, "of an asset with no process data", object)
        assets = rows_by_asset(self.process.table)
        for asset, samples in rows_by_asset(self.lab).items():
            rows = assets.get("" if self.process.table.assets is None else asset, np.arange(0))
            if not len(rows := rows[~np.isnan(times[rows])]):
                continue
            clock, moment = times[rows], moments[samples] + EPSILON
            last = np.searchsorted(clock, moment, side="right") - 1
            latest[samples] = rows[last]
            late = is_gap(moment - clock[last], period)
            reasons[samples] = np.where(late, "in a gap in the process data", "")
            reasons[samples[late & (last == len(clock) - 1)]] = "after the process data"
            reasons[samples[last < 0]] = "before the process data"
        reasons[np.isnan(moments)] = "with no time"
        return latest, reasons

    def _check_samples(
        self, matched: Indices, rows: int, taken: Seconds, period: float
    ) -> list[str]:
        """Refuses samples that seem to be of several series, and returns notes on the rest."""
        notes, samples = [], self.lab.take(matched)
        if samples.assets is not None and self.process.table.assets is None:
            name = next(field.name for field in samples.fields if field.role == "asset")
            if len(assets := samples.assets.unique().sort()) > 1:
                raise TableError(
                    f"{self.lab.source} has samples of {len(assets):,} different {name!r}, and the "
                    "process data has no assets.",
                    hint=f'Choose one: --where "`{name}` == {assets[0]!r}".',
                )
        labels = [f for f in samples.fields if f.kind == "text" and not (f.role or is_remark(f))]
        labels = [f for f in labels if not f.discrete]
        labels = [f for f in labels if 1 < f.values.drop_nulls().n_unique() <= samples.rows / 2]
        if shared := samples.rows - rows:
            notes.append(f"{shared:,} of them share their row with another; it takes their mean.")
        for label in labels[:1]:
            hint = (
                f"If {label.name!r} names the sample point, choose one with --where; if it names "
                f"the asset in both files, give --asset-column; else give --ignore {label.name!r}."
            )
            if shared > _MAX_DUPLICATES * samples.rows:
                message = f"{self.lab.source} has {shared:,} samples at another's time."
                raise TableError(message, hint=hint)
            notes.append(f"They are taken as one series. {hint}")
        if period < DAY and _lacks_clock(samples, taken[matched]):
            notes.append("They have no time of day, so each is taken at midnight.")
        return notes


def _lacks_clock(samples: Table, taken: Seconds) -> bool:
    """Returns whether the samples have only dates. In UTC, local midnight may be any hour."""
    assert samples.timeline
    written = [samples.find(name) for name in samples.timeline.columns]
    bare = all(f.kind == "time" and not f.values.str.contains(":").any() for f in written)
    return not (taken % DAY).any() or (bare and len(np.unique(taken % DAY)) <= 2)


def _period(table: Table, times: Seconds) -> float:
    """Returns the sampling period. It refuses rows that share their time but not their readings."""
    steps = steps_within_assets(table, times)
    if not steps.all():
        readings = [field.values for field in table.fields if not why_not_an_input(field)]
        keys = [pl.Series(times), *([] if table.assets is None else [table.assets]), *readings]
        distinct_times = np.count_nonzero(steps) + len(rows_by_asset(table))
        if numbered_frame(keys).n_unique() - distinct_times > _MAX_DUPLICATES * table.rows:
            raise TableError(
                f"Many rows of {table.source} share their time, so a sample could match any.",
                hint="Give --asset-column, or --every if the files hold different tags.",
            )
    return usual_period(steps) if steps.any() else 1.0


def _is_missing(field: Field) -> Mask:
    return field.values.is_null().to_numpy() if field.discrete else np.isnan(field.numbers())


def _scatter_means(field: Field, which: Indices, rows: Indices, count: int) -> Field:
    """Returns a column of `count` rows, in which each of `rows` has the mean of its samples.

    In a discrete column it has the last of them.
    """
    if field.discrete:
        present, source = np.flatnonzero(~_is_missing(field)), np.full(count, -1)
        np.maximum.at(source, rows[which[present]], present)
        chosen = pl.Series(source).set(pl.Series(source < 0), None)
        return replace(field, values=field.values.gather(chosen))
    samples = pl.DataFrame({"row": which, "value": pl.Series(field.numbers(), nan_to_null=True)})
    means = samples.group_by("row").mean().sort("row")["value"]
    return replace(field, values=pl.Series(dtype=pl.Float64).clear(count).scatter(rows, means))
