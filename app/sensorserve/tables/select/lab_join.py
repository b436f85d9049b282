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
from sensorserve.tables.columns.roles import why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import Selection
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.averages import EPSILON, Averages
from sensorserve.tables.select.filters import Removal, dated_timeline
from sensorserve.tables.select.lab_series import (
    MAX_DUPLICATES,
    refuse_corrections,
    refuse_several_points,
)
from sensorserve.tables.table import (
    Field,
    Table,
    numbered_frame,
    rows_by_asset,
    steps_within_assets,
)
from sensorserve.tables.time.periods import usual_period
from sensorserve.tables.time.timeline import exact_times
from sensorserve.tables.time.timestamps import Seconds

IN_A_GAP, _NO_TIME = "in a gap in the process data", "with no time"
_TOO_FEW = "with under half of the rows to average"


@dataclass(frozen=True)
class LabJoin:
    """Matches each sample with the latest row at or before its time less the lab's delay."""

    process: History
    lab: Table
    targets: list[Field]
    selection: Selection

    def run(
        self, row_filters: Sequence[Removal], sample_filters: Sequence[Removal]
    ) -> tuple[History, list[str]]:
        """Returns the process data with the results in their rows, and notes."""
        table, lab, average = self.process.table, self.lab, self.selection.average
        timelines = [dated_timeline(each, "Joining lab values") for each in (table, lab)]
        times, taken = exact_times(timelines)
        table = replace(table, timeline=timelines[0].with_times(times))
        process, period = replace(self.process, table=table), _period(table, times)
        moments = taken - self.selection.lab_delay
        latest, reasons = latest_rows(table, times, lab, moments, period)
        for removal in row_filters:
            reasons[(reasons == "") & removal.rows[latest]] = f"removed by {removal.flag}"
        for removal in sample_filters:
            reasons[removal.rows] = f"removed by {removal.flag}"
        reasons[np.all([_is_missing(field) for field in self.targets], axis=0)] = "with no result"
        if average and len(found := np.flatnonzero(reasons == "")):
            averages = Averages(process, latest[found], moments[found], average)
            reasons[found[~averages.has_enough_rows(period)]] = _TOO_FEW
        notes, matched = [self._describe(latest, reasons)], np.flatnonzero(reasons == "")
        rows, first, which = np.unique(latest[matched], return_index=True, return_inverse=True)
        samples = replace(lab, timeline=timelines[1].with_times(taken)).take(matched)
        shared = len(matched) - len(rows)
        refuse_several_points(samples, by_asset=table.assets is not None, shared=shared)
        if shared:
            refuse_corrections(samples, [field.name for field in self.targets], which)
            notes.append(f"{shared:,} of them share their row with another; it takes their mean.")
        replaced = [old.name for f in self.targets if (old := table.get(f.name))]
        notes += [f"{name!r} is the lab's, not the process data's." for name in replaced]
        fields = [field for field in table.fields if field.name not in replaced]
        fields += [
            _scatter_means(field.take(matched), which, rows, table.rows) for field in self.targets
        ]
        sampled = np.full(table.rows, np.nan)
        sampled[rows] = taken[matched[first]]
        return replace(process, table=replace(table, fields=fields), sampled=sampled), notes

    def _describe(self, latest: Indices, reasons: NDArray[np.object_]) -> str:
        """Says how many samples matched. It refuses a join that looks like a matter of luck.

        A lab's file often covers more time or more assets than the process data, and one outage may
        hold many samples. But samples that keep missing the rows are on another clock or rate.
        """
        delay, average = self.selection.lab_delay, self.selection.average
        counts = Counter(reasons)
        matched = counts.pop("", 0)
        summary = "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
        note = f"Matched {matched:,} of {self.lab.rows:,} lab samples"
        note += f" to the readings {format_duration(delay)} earlier" * bool(delay)
        note += f", averaged over {format_duration(average)}" * bool(average)
        note += f". Not matched: {summary}." if summary else "."
        hint = "Check --lab-delay, --date-order and --time-zone."
        if not matched:
            raise TableError(note, hint=hint)
        missed = len(np.unique(latest[reasons == IN_A_GAP])) + counts[_NO_TIME] + counts[_TOO_FEW]
        if missed > matched and not self.selection.skip_unmatched:
            raise TableError(
                f"Most of the lab's samples miss the process data's rows. {note}",
                hint=f"{hint} If a row is logged only on change, give --every and --stale-after. "
                "To go on with those that match, give --skip-unmatched.",
            )
        return note


def latest_rows(
    process: Table, times: Seconds, samples: Table, moments: Seconds, period: float
) -> tuple[Indices, NDArray[np.object_]]:
    """Returns the row of its asset that is current at each sample's moment, or else the reason.

    `times` are the process rows', which rise for each asset. The reason for a match is "".
    """
    latest = np.zeros(samples.rows, np.intp)
    reasons = np.full(samples.rows, "of an asset with no process data", object)
    assets = rows_by_asset(process)
    for asset, members in rows_by_asset(samples).items():
        rows = assets.get("" if process.assets is None else asset, np.arange(0))
        if not len(rows := rows[~np.isnan(times[rows])]):
            continue
        clock, moment = times[rows], moments[members] + EPSILON
        last = np.searchsorted(clock, moment, side="right") - 1
        latest[members], late = rows[last], is_gap(moment - clock[last], period)
        reasons[members] = ""
        reasons[members[late]] = IN_A_GAP
        reasons[members[late & (last == len(clock) - 1)]] = "after the process data"
        reasons[members[last < 0]] = "before the process data"
    reasons[np.isnan(moments)] = _NO_TIME
    return latest, reasons


def _period(table: Table, times: Seconds) -> float:
    """Returns the sampling period. It refuses rows that share their time but not their readings."""
    steps = steps_within_assets(table, times)
    if not steps.all():
        readings = [field.values for field in table.fields if not why_not_an_input(field)]
        keys = [pl.Series(times), *([] if table.assets is None else [table.assets]), *readings]
        distinct_times = np.count_nonzero(steps) + len(rows_by_asset(table))
        if numbered_frame(keys).n_unique() - distinct_times > MAX_DUPLICATES * table.rows:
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
