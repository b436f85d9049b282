"""Gathers the report on what was published: its time in each quality, its errors and its events."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from functools import partial
from itertools import groupby
from typing import Literal

from sensorserve.evaluation.served_changes import CorrectionChange, changes_in, controls_at
from sensorserve.evaluation.served_scores import OutputReport, Scorer
from sensorserve.feedback.journal import AlarmEntry, VersionHistory, facts_at
from sensorserve.feedback.observation import (
    Observation,
    Selection,
    from_microseconds,
    microseconds,
)
from sensorserve.feedback.storage.journal import JournalStore
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.feedback.storage.predictions import PredictionStore
from sensorserve.feedback.stretches import STATES, Stretch

_PAGE_ROWS = 1000
_UNDATED = "That is older than the journal, so it may be from during or after the period."


@dataclass(frozen=True)
class Missing:
    """A time that the log has no records of. Of an expired one, it has each quality's total."""

    start: datetime
    end: datetime
    reason: Literal["before_first_record", "expired", "no_records"]


@dataclass(frozen=True)
class VersionPeriod:
    """A time in which one version answered. The last three are None if the journal lacks it."""

    version: str
    start: datetime
    end: datetime
    lab_delay: float | None = None
    average: float | None = None
    units: dict[str, str] | None = None


@dataclass(frozen=True)
class AssetReport:
    """One asset's availability, errors and events over a period."""

    start: datetime
    end: datetime
    missing: list[Missing]
    seconds: dict[str, float]  # That were good, uncertain, bad, stopped and unrecorded.
    availability: float | None
    versions: list[VersionPeriod]
    alarms: list[AlarmEntry]
    controls: list[str]  # In force at the start.
    changes: list[CorrectionChange]
    withdrawn: list[Observation]
    outputs: dict[str, OutputReport]


@dataclass(frozen=True)
class ServedReport:
    """The report on one model."""

    model: str
    written: datetime
    is_unfinished: bool  # The period that was asked for ends after that.
    journal_start: datetime | None  # No alarm, refusal or change of controls is known before it.
    unrecorded_assets: list[str]  # They have lab values in the period, and no report.
    assets: dict[str, AssetReport]


def report_served(store: ObservationStore, selection: Selection, zone: tzinfo) -> ServedReport:
    """Returns the report. Its sentences give their times in this zone."""
    log, journal, model = PredictionStore(store), JournalStore(store), selection.model
    now, versions = datetime.now(UTC), journal.versions(model)
    is_unfinished, end = (selection.end or now) > now, min(selection.end or now, now)
    journal_start = min((history[0][0] for history in versions.values()), default=None)
    selection = replace(selection, end=end)
    scorer, withdrawn, reports = Scorer(log, model, versions), dict[str, list[Observation]](), {}
    for sample in _observations(store, Selection(model, selection.asset, withdrawn=True)):
        withdrawn.setdefault(sample.asset, []).append(sample)
    for asset in [selection.asset] if selection.asset else log.assets(model):
        if (first := log.first_time(model, asset)) is None:
            continue
        # A lab value shows that the unit was in use, so the time without records then counts.
        earlier = store.page(Selection(model, asset, end=first), None, 1, oldest_first=True)
        start = selection.start or (earlier[0][1].time if earlier else first)
        period = Selection(model, asset, start if earlier else max(start, first), end)
        assert period.start is not None
        if period.start >= end:
            continue
        stretches, changes = log.stretches(period), journal.changes(model, asset)
        seconds = _seconds_by_state(stretches, microseconds(end) - microseconds(period.start))
        running, gone = sum(seconds.values()) - seconds["stopped"], withdrawn.get(asset, [])
        matches = [
            (
                replace(sample, history=None),
                scorer.published(sample, partial(_has_expired, stretches)),
            )
            for sample in _observations(store, period)
        ]
        answered = [*dict.fromkeys(stretch.version for stretch in stretches if stretch.version)]
        controls = controls_at(period.start, changes, store.controls(model, asset), zone)
        if journal_start is None or period.start < journal_start:
            controls = [f"{text} {_UNDATED}" for text in controls]
        reports[asset] = AssetReport(
            start=period.start,
            end=end,
            missing=[*_missing(stretches, start, min(first, end), end)],
            seconds={state: round(total, 3) for state, total in seconds.items()},
            availability=(seconds["good"] + seconds["uncertain"]) / running if running else None,
            versions=[*_version_periods(stretches, versions)],
            alarms=[
                alarm
                for alarm in journal.alarms(model, asset)
                if alarm.raised < end and (alarm.cleared or now) >= period.start
            ],
            controls=controls,
            changes=changes_in(start, end, changes, gone, zone),
            withdrawn=[sample for sample in gone if start <= sample.time < end],
            outputs=scorer.outputs(matches, journal.refusals(period), answered),
        )
    others = {asset for name, asset in store.changes(0)[1] if name == model} - reports.keys()
    unrecorded = [
        asset
        for asset in ([] if selection.asset else sorted(others))
        if store.page(replace(selection, asset=asset), None, 1, oldest_first=True)
    ]
    return ServedReport(model, now, is_unfinished, journal_start, unrecorded, reports)


def _observations(store: ObservationStore, selection: Selection) -> Iterator[Observation]:
    after = None
    while page := store.page(selection, after, _PAGE_ROWS, oldest_first=True):
        yield from (observation for _, observation in page)
        after = page[-1][0]


def _has_expired(stretches: Sequence[Stretch], time: datetime) -> bool:
    after = bisect_right(stretches, microseconds(time), key=lambda stretch: stretch.start)
    return after > 0 and (last := stretches[after - 1]).expired and microseconds(time) < last.finish


def _seconds_by_state(stretches: Sequence[Stretch], length: int) -> dict[str, float]:
    totals = {state: sum(s.totals.get(state, 0) for s in stretches) for state in STATES}
    totals["unrecorded"] = length - sum(s.finish - s.start for s in stretches)
    return {state: total / 1e6 for state, total in totals.items()}


def _missing(
    stretches: Sequence[Stretch], start: datetime, first: datetime, end: datetime
) -> Iterator[Missing]:
    """Yields the parts without records. Between expired stretches, each gap is a part too."""
    if start < first:
        yield Missing(start, first, "before_first_record")
    reached, expired = max(start, first), None
    for stretch in stretches:
        begins, ends = from_microseconds(stretch.start), from_microseconds(stretch.finish)
        if expired and (begins > reached or not stretch.expired):
            yield Missing(expired, reached, "expired")
            expired = None
        if begins > reached:
            yield Missing(reached, begins, "no_records")
        reached, expired = ends, expired or (begins if stretch.expired else None)
    if expired:
        yield Missing(expired, reached, "expired")
    if reached < end:
        yield Missing(reached, end, "no_records")


def _version_periods(
    stretches: Sequence[Stretch], versions: VersionHistory
) -> Iterator[VersionPeriod]:
    answered = (stretch for stretch in stretches if stretch.version)
    for version, group in groupby(answered, lambda stretch: stretch.version or ""):
        run = [*group]
        start, end = from_microseconds(run[0].start), from_microseconds(run[-1].finish)
        if facts := facts_at(versions, version, start):
            yield VersionPeriod(version, start, end, facts.lab_delay, facts.average, facts.units)
        else:
            yield VersionPeriod(version, start, end)
