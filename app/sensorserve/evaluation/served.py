"""Compares the prediction log with the lab values, and measures availability."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.evaluation.metrics import Score, score, t_critical_value
from sensorserve.feedback.observation import Observation, Selection, Value
from sensorserve.feedback.prediction_record import Record, average_of, mean_of
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.feedback.storage.predictions import PredictionStore

_PAGE_ROWS = 1000


@dataclass(frozen=True)
class Pair:
    """A lab value, and what was being served for its sample."""

    time: datetime
    id: str
    measured: Value
    predicted: Value
    lower: float | None
    upper: float | None
    quality: str
    version: str | None

    @property
    def is_label(self) -> bool:
        """Whether both values are a category's text."""
        return isinstance(self.measured, str)


@dataclass(frozen=True, kw_only=True)
class OutputReport(Score):
    """One output's error figures as served, with the pairs that they come from."""

    correlation: float | None = None
    relative_accuracy: float | None = None
    share_right: float | None = None  # For a category or a whole number.
    unit: str | None
    lab_values: int
    unmatched: int  # No usable prediction was current at their time.
    pairs: list[Pair]


@dataclass(frozen=True)
class AssetReport:
    """One asset's availability and errors over a period."""

    start: datetime  # The period asked for, from the first record on and up to now.
    end: datetime
    seconds: dict[str, float]  # That were good, uncertain, bad, stopped and unrecorded.
    availability: float | None
    withdrawn: list[Observation]
    outputs: dict[str, OutputReport]


def report_assets(store: ObservationStore, selection: Selection) -> dict[str, AssetReport]:
    """Returns a report for each asset that has a record from before the selection's end."""
    log, now, model, reports = PredictionStore(store), datetime.now(UTC), selection.model, {}
    for asset in [selection.asset] if selection.asset else log.assets(model):
        first = log.first_time(model, asset) or now
        start, end = max(selection.start or first, first), min(selection.end or now, now)
        if start >= end:
            continue
        period = Selection(model, asset, start, end)
        seconds = _seconds_by_state(log, period)
        seconds["unrecorded"] = max(0, (end - start).total_seconds() - sum(seconds.values()))
        running = sum(seconds.values()) - seconds["stopped"]
        reports[asset] = AssetReport(
            start,
            end,
            {state: round(total, 3) for state, total in seconds.items()},
            (seconds["good"] + seconds["uncertain"]) / running if running > 1e-3 else None,
            [*_observations(store, replace(period, withdrawn=True))],
            _report_outputs(store, period),
        )
    return reports


def _seconds_by_state(log: PredictionStore, period: Selection) -> dict[str, float]:
    """Totals each state's seconds. The record current at the period's start counts from then on."""
    previous = log.page(replace(period, start=None, end=period.start), None, 1)
    extended = replace(period, start=previous[0].time) if previous else period
    whole, before = map(log.seconds_by_state, (extended, replace(extended, end=period.start)))
    states = "good", "uncertain", "bad", "stopped"
    return {state: max(0.0, whole.get(state, 0) - before.get(state, 0)) for state in states}


def _observations(store: ObservationStore, selection: Selection) -> Iterator[Observation]:
    after = None
    while page := store.page(selection, after, _PAGE_ROWS, oldest_first=True):
        yield from (observation for _, observation in page)
        after = page[-1][0]


def _report_outputs(store: ObservationStore, period: Selection) -> dict[str, OutputReport]:
    log, matches, units = PredictionStore(store), dict[str, list[Pair | None]](), dict[str, str]()
    for sample in _observations(store, period):
        source = sample.source
        time = sample.time - timedelta(seconds=source.lag if source else 0)
        average = source.average if source and not source.model_averages else 0
        served = log.during(period.model, sample.asset, time, average)
        units |= sample.units
        for output in sample.measured:
            matches.setdefault(output, []).append(_pair(sample, output, served))
    return {output: _report(matches[output], units.get(output)) for output in sorted(matches)}


def _pair(sample: Observation, output: str, served: Sequence[Record]) -> Pair | None:
    measured = sample.measured[output]
    predicted = average_of([record.predictions for record in served], output)
    if predicted is None or isinstance(predicted, str) != isinstance(measured, str):
        return None
    if isinstance(predicted, int) and isinstance(measured, float) and measured.is_integer():
        measured = int(measured)
    lower = mean_of([record.lower for record in served], output)
    upper = mean_of([record.upper for record in served], output)
    quality = "good" if all(record.quality == "good" for record in served) else "uncertain"
    version = served[0].version
    return Pair(sample.time, sample.id, measured, predicted, lower, upper, quality, version)


@np.errstate(all="ignore")
def _report(matches: Sequence[Pair | None], unit: str | None) -> OutputReport:
    pairs = [pair for pair in matches if pair]
    measured, predicted, lower, upper = numbers_of(pairs)
    errors, count = predicted - measured, len(measured)
    figures = dict(vars(score(errors, measured)))
    figures["rows"] += sum(pair.is_label for pair in pairs)
    if right := [p.measured == p.predicted for p in pairs if not isinstance(p.predicted, float)]:
        figures["share_right"] = sum(right) / len(right)
    if (has_interval := ~np.isnan(upper - lower)).any():
        inside = (lower <= measured) & (measured <= upper)  # The two sides may differ in width.
        figures["coverage"] = float(inside[has_interval].mean())
    if count > 2 and np.ptp(measured) and np.ptp(predicted):
        figures["correlation"] = float(np.corrcoef(measured, predicted)[0, 1])
    if count > 1:
        bound = abs(errors.mean()) + t_critical_value(count - 1) * errors.std(ddof=1) / count**0.5
        figures["relative_accuracy"] = float(bound / abs(measured.mean()))
    finite = {k: value for k, value in figures.items() if value is not None and np.isfinite(value)}
    total, unmatched = len(matches), len(matches) - len(pairs)
    return OutputReport(**finite, unit=unit, lab_values=total, unmatched=unmatched, pairs=pairs)


def numbers_of(pairs: Sequence[Pair]) -> Float64Array:
    """Returns the measured, predicted, lower and upper values of the pairs that are not labels."""
    rows = [(p.measured, p.predicted, p.lower, p.upper) for p in pairs if not p.is_label]
    return np.array(rows, float).reshape(-1, 4).T
