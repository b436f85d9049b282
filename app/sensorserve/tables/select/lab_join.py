"""Joins a lab's sparse results to the process data, by time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.common.arrays import Indices
from sensorserve.common.durations import write_duration
from sensorserve.common.runs import is_gap
from sensorserve.tables.columns.roles import TIME_PART, is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.filters import Removal, dated_timeline
from sensorserve.tables.table import Field, Table, rows_by_asset
from sensorserve.tables.time.periods import steps_within_assets, usual_period
from sensorserve.tables.time.timeline import exact_times
from sensorserve.tables.time.timestamps import DAY, Seconds

_MOST_SHARED = 0.05  # Of rows at one time. With more, they are probably different series.
_COUNTERS = "a row counter", TIME_PART, "a label", "constant"
_NUDGE = 1e-5  # Seconds, so that rounding cannot move a time across a row.


@dataclass(frozen=True)
class LabJoin:
    """Matches each sample with the latest row at or before its time less the `delay`."""

    process: History
    lab: Table
    targets: list[Field]
    delay: float
    average: float  # Over the rows in this time up to the sample's; 0 takes that one row.

    def run(
        self, of_rows: Sequence[Removal], of_samples: Sequence[Removal]
    ) -> tuple[History, Indices, list[str]]:
        """Returns the process data with the results in their rows, those rows, and notes."""
        table, lab = self.process.table, self.lab
        times, taken = exact_times([dated_timeline(each, "--lab") for each in (table, lab)])
        period = _period(table, times)
        windows, why = self._windows(times, taken - self.delay, period)
        for each in of_rows:
            why[(why == "") & each.rows[windows[:, 1]]] = f"removed by {each.flag}"
        for each in of_samples:
            why[each.rows] = f"removed by {each.flag}"
        why[np.isnan([f.numbers() for f in self.targets]).all(axis=0)] = "with no result"
        members = self._members(windows, why, period)
        matched = np.flatnonzero(why == "")
        reasons = "; ".join(
            f"{n:,} {reason}" for reason, n in Counter(why[why != ""]).most_common()
        )
        note = f"Matched {len(matched):,} of {lab.rows:,} lab samples"
        note += f" to the readings {write_duration(self.delay)} earlier" * bool(self.delay)
        note += f", averaged over {write_duration(self.average)}" * bool(self.average)
        note += f". Not matched: {reasons}." if reasons else "."
        if not len(matched):
            raise TableError(f"{note} Check --lab-delay, --date-order and --time-zone.")
        rows, first, which = np.unique(windows[matched, 1], return_index=True, return_inverse=True)
        notes = [note, *self._doubts(matched, len(rows), taken, period)]
        replaced = [found.name for f in self.targets if (found := table.get(f.name))]
        notes += [f"{name!r} is the lab's, not the process data's." for name in replaced]
        fields = [field for field in table.fields if field.name not in replaced]
        if self.average:
            own = [members[sample] for sample in matched[first]]
            fields = [_averaged(field, rows, own) for field in fields]
        fields += [_in_rows(field.take(matched), which, rows, table.rows) for field in self.targets]
        return replace(self.process, table=replace(table, fields=fields)), rows, notes

    def _windows(
        self, times: Seconds, moments: Seconds, period: float
    ) -> tuple[Indices, NDArray[np.object_]]:
        """Returns each sample's first and last row, and why it has none."""
        windows = np.zeros((self.lab.rows, 2), np.intp)
        why = np.full(self.lab.rows, "of an asset with no process data", object)
        assets = rows_by_asset(self.process.table)
        for asset, samples in rows_by_asset(self.lab).items():
            rows = assets.get("" if self.process.table.assets is None else asset, np.arange(0))
            if not len(rows := rows[~np.isnan(times[rows])]):
                continue
            own, moment = times[rows], moments[samples] + _NUDGE
            last = np.searchsorted(own, moment, side="right") - 1
            first = np.minimum(np.searchsorted(own, moment - self.average, side="right"), last)
            windows[samples] = np.column_stack([rows[first], rows[last]])
            late = is_gap(moment - own[last], period)
            why[samples] = np.select(
                [last < 0, late & (last == len(own) - 1), late],
                [
                    "before the process data",
                    "after the process data",
                    "in a gap in the process data",
                ],
                "",
            )
        why[np.isnan(moments)] = "with no time"
        return windows, why

    def _members(
        self, windows: Indices, why: NDArray[np.object_], period: float
    ) -> dict[int, Indices]:
        """Returns the rows to average for each sample, and refuses one that has under half."""
        members, assets = {}, self.process.table.assets
        codes = None if assets is None else assets.rank("dense").to_numpy()
        for sample in np.flatnonzero(why == "").tolist() if self.average else ():
            first, last = windows[sample]
            usable = self.process.kept[first : last + 1]
            if codes is not None:
                usable = usable & (codes[first : last + 1] == codes[last])
            members[sample] = first + np.flatnonzero(usable)
            if 2 * len(members[sample]) < self.average // period:
                why[sample] = "with under half of the rows to average"
        return members

    def _doubts(self, matched: Indices, rows: int, taken: Seconds, period: float) -> list[str]:
        notes, samples = [], self.lab.take(matched)
        if samples.assets is not None and self.process.table.assets is None:
            name = next(field.name for field in samples.fields if field.role == "asset")
            if len(found := samples.assets.unique().sort()) > 1:
                raise TableError(
                    f"{self.lab.source} has samples of {len(found):,} different {name!r}, and the "
                    f'process data has no assets. Choose one: --where "`{name}` == {found[0]!r}".'
                )
        labels = [f for f in samples.fields if f.kind == "text" and not (f.role or is_remark(f))]
        labels = [f for f in labels if 1 < f.values.drop_nulls().n_unique() <= samples.rows / 2]
        advice = (
            f"If {labels[0].name!r} names the sample point, choose one with --where; if it names "
            f"the asset in both files, give --asset-column; else give --ignore {labels[0].name!r}."
            if labels
            else ""
        )
        if shared := samples.rows - rows:
            if labels and shared > _MOST_SHARED * samples.rows:
                raise TableError(
                    f"{self.lab.source} has {shared:,} samples at another's time. {advice}"
                )
            notes.append(f"{shared:,} of them share their row with another; it takes their mean.")
        if labels:
            notes.append(f"They are taken as one series. {advice}")
        if period < DAY and _lacks_clock(samples, taken[matched]):
            notes.append("They have no time of day, so each is taken at midnight.")
        return notes


def _lacks_clock(samples: Table, taken: Seconds) -> bool:
    """In UTC, local midnight may be any time. Then the cells tell."""
    assert samples.timeline
    written = [samples.find(name) for name in samples.timeline.columns]
    bare = all(f.kind == "time" and not f.values.str.contains(":").any() for f in written)
    return not (taken % DAY).any() or (bare and len(np.unique(taken % DAY)) <= 2)


def _period(table: Table, times: Seconds) -> float:
    """Returns the usual one. It refuses rows that share their time but not their readings."""
    steps = steps_within_assets(table, times)
    if not steps.all():
        readings = [
            f.values for f in table.fields if f.kind == "number" and not why_not_an_input(f)
        ]
        keys = [pl.Series(times), *([] if table.assets is None else [table.assets]), *readings]
        different = pl.DataFrame({str(i): each for i, each in enumerate(keys)}).n_unique()
        if (
            different - np.count_nonzero(steps) - len(rows_by_asset(table))
            > _MOST_SHARED * table.rows
        ):
            raise TableError(
                f"Many rows of {table.source} share their time, so a sample could belong to any of "
                "them. Give --asset-column, or --every if the files hold different tags."
            )
    return usual_period(steps) if steps.any() else 1.0


def _averaged(field: Field, rows: Indices, members: list[Indices]) -> Field:
    if field.kind != "number" or is_timestamp(field) or why_not_an_input(field) in _COUNTERS:
        return field
    values = field.values.to_numpy()
    known, filled = ~np.isnan(values), np.nan_to_num(values)
    means = [filled[own].sum() / count if (count := known[own].sum()) else None for own in members]
    return replace(
        field, values=field.values.clone().scatter(rows, pl.Series(means, dtype=pl.Float64))
    )


def _in_rows(field: Field, which: Indices, rows: Indices, count: int) -> Field:
    """Returns a column of `count` rows, in which each of `rows` has the mean of its samples."""
    samples = pl.DataFrame({"row": which, "value": pl.Series(field.numbers(), nan_to_null=True)})
    means = samples.group_by("row").mean().sort("row")["value"]
    return replace(field, values=pl.Series(dtype=pl.Float64).clear(count).scatter(rows, means))
