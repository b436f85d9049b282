"""Compares what was served with the lab, and measures how much of the time it was there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from sensorserve.feedback.observation import Observation, Selection
from sensorserve.feedback.prediction_record import mean_of
from sensorserve.feedback.storage.observations import Store
from sensorserve.feedback.storage.predictions import RecordStore

_PAGE_ROWS = 1000


@dataclass(frozen=True)
class Pair:
    """A lab value, and what was being served for its sample."""

    time: datetime
    id: str
    measured: float
    predicted: float
    lower: float | None
    upper: float | None
    quality: str
    version: str | None


@dataclass(frozen=True)
class OutputReport:
    unit: str | None
    lab_values: int
    unmatched: int  # No usable prediction stood at their time.
    mae: float | None
    rmse: float | None
    bias: float | None  # The mean of predicted minus measured.
    correlation: float | None
    relative_accuracy: float | None
    coverage: float | None
    pairs: list[Pair]


@dataclass(frozen=True)
class AssetReport:
    start: datetime  # The period asked for, from the first record on and up to now.
    end: datetime
    seconds: dict[str, float]  # That were good, uncertain, bad, stopped and unrecorded.
    availability: float | None
    withdrawn: list[Observation]
    outputs: dict[str, OutputReport]


def as_served(store: Store, selection: Selection) -> dict[str, AssetReport]:
    """Returns a report for each asset that was being recorded before the selection's end."""
    records, now, found = RecordStore(store), datetime.now(UTC), {}
    for asset in [selection.asset] if selection.asset else records.assets(selection.model):
        if (first := records.first_time(selection.model, asset)) is not None:
            start, end = max(selection.start or first, first), min(selection.end or now, now)
            if start < end:
                found[asset] = _asset(store, records, Selection(selection.model, asset, start, end))
    return found


def _asset(store: Store, records: RecordStore, selection: Selection) -> AssetReport:
    model, asset, start, end = selection.model, selection.asset, selection.start, selection.end
    assert asset and start and end  # noqa: PT018
    seconds = dict.fromkeys(("good", "uncertain", "bad", "stopped"), 0.0)
    # The record that stood at the start counts from then on.
    standing = records.page(replace(selection, start=None, end=start), None, 1)
    whole = replace(selection, start=standing[0].time if standing else start)
    before = records.seconds_by_state(replace(whole, end=start))
    for state, each in records.seconds_by_state(whole).items():
        seconds[state] = max(0, each - before.get(state, 0))
    seconds["unrecorded"] = max(0, (end - start).total_seconds() - sum(seconds.values()))
    wanted = sum(seconds.values()) - seconds["stopped"]
    pairs, units = dict[str, list[Pair | None]](), dict[str, str]()
    for sample in _observations(store, selection):
        lag, average = (sample.source.lag, sample.source.average) if sample.source else (0, 0)
        served = records.during(model, asset, sample.time - timedelta(seconds=lag), average)
        units |= sample.units
        for name, measured in sample.measured.items():
            pair = None
            if (predicted := mean_of([each.predictions for each in served], name)) is not None:
                ends = (
                    mean_of([getattr(r, side) for r in served], name) for side in ("lower", "upper")
                )
                quality = "good" if all(each.quality == "good" for each in served) else "uncertain"
                pair = Pair(
                    sample.time,
                    sample.id,
                    measured,
                    predicted,
                    next(ends),
                    next(ends),
                    quality,
                    served[0].version,
                )
            pairs.setdefault(name, []).append(pair)
    return AssetReport(
        start,
        end,
        {state: round(each, 3) for state, each in seconds.items()},
        (seconds["good"] + seconds["uncertain"]) / wanted if wanted > 1e-3 else None,
        [*_observations(store, replace(selection, withdrawn=True))],
        {name: _output(own, units.get(name)) for name, own in sorted(pairs.items())},
    )


def _observations(store: Store, selection: Selection) -> Iterator[Observation]:
    after = None
    while page := store.page(selection, after, _PAGE_ROWS, oldest_first=True):
        yield from (observation for _, observation in page)
        after = page[-1][0]


@np.errstate(all="ignore")
def _output(found: Sequence[Pair | None], unit: str | None) -> OutputReport:
    pairs = [pair for pair in found if pair]
    measured, predicted = np.array([(p.measured, p.predicted) for p in pairs]).reshape(-1, 2).T
    errors, count, figures = predicted - measured, len(pairs), [math.nan] * 5
    if count:
        figures[:3] = np.abs(errors).mean(), np.sqrt(np.mean(errors**2)), errors.mean()
    if count > 2 and np.ptp(measured) and np.ptp(predicted):
        figures[3] = np.corrcoef(measured, predicted)[0, 1]
    if count > 1:
        confidence = student_quantile(count - 1) * errors.std(ddof=1) / math.sqrt(count)
        figures[4] = (abs(errors.mean()) + confidence) / np.abs(measured.mean())
    mae, rmse, bias, correlation, accuracy = (
        float(x) if math.isfinite(x) else None for x in figures
    )
    inside = [
        p.lower <= p.measured <= p.upper
        for p in pairs
        if p.lower is not None and p.upper is not None
    ]
    coverage = sum(inside) / len(inside) if inside else None
    counts = len(found), len(found) - count
    return OutputReport(unit, *counts, mae, rmse, bias, correlation, accuracy, coverage, pairs)


def student_quantile(freedom: int) -> float:
    """Returns the 97.5% point of Student's t, whose density in atan(t / √n) is a power of cos."""
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 4001)
    mass = np.cumsum([0, *np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)])
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles))
