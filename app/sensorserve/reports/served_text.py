"""The sentences and tables of the report on what was published, for the terminal and for HTML."""

from collections.abc import Iterator, Sequence
from datetime import timedelta, tzinfo
from typing import NamedTuple

from sensorserve.common.durations import format_duration
from sensorserve.evaluation.served import AssetReport, Missing, ServedReport
from sensorserve.evaluation.served_changes import format_time
from sensorserve.evaluation.served_scores import Omitted

_JOURNAL_DELAY = timedelta(minutes=1)  # A new database's journal begins just after its first write.
_NAMED_ASSETS, _SHOWN_VALUES = 20, 2


class Section(NamedTuple):
    """A table of one asset. The last column is a sentence."""

    title: str
    headers: list[str]
    rows: list[list[str]]


def format_availability(share: float) -> str:
    """Formats it as a percentage, which is 100.0% only if no time at all is missing."""
    return f"{share if share >= 1 - 1e-12 else min(share, 0.999):.1%}"


def notes_on(report: ServedReport, zone: tzinfo) -> list[str]:
    """Returns what the report lacks, which goes at its top."""
    written = format_time(report.written, zone)
    notes = [f"The period is not over, so the report ends at {written}."] * report.is_unfinished
    notes += (f"{k}: {note}" for k, own in report.assets.items() for note in _lacks(own, zone))
    if others := report.unrecorded_assets:
        names = _some_of(others, _NAMED_ASSETS)
        notes.append(
            f"Assets with lab values but no records are left out ({len(others):,}): {names}."
        )
    start = min(period.start for period in report.assets.values())
    events = "alarms, refusals and changes of controls"
    if report.journal_start is None:
        notes.append(f"The service has no journal of this model, so {events} are unknown.")
    elif report.journal_start > start + _JOURNAL_DELAY:
        begins = format_time(report.journal_start, zone)
        notes.append(f"The journal begins at {begins}, so earlier {events} may be missing.")
    return notes


def _lacks(report: AssetReport, zone: tzinfo) -> Iterator[str]:
    def span(first: Missing, last: Missing) -> str:
        return f"from {format_time(first.start, zone)} to {format_time(last.end, zone)}"

    def length(*parts: Missing) -> str:
        return format_duration(sum((part.end - part.start).total_seconds() for part in parts))

    before, expired, gaps = (
        [part for part in report.missing if part.reason == reason]
        for reason in ("before_first_record", "expired", "no_records")
    )
    for part in before:
        counted = "counts against availability" if report.start < part.end else "is left out"
        why = f"its records were never stored, or an earlier release deleted them. It {counted}"
        yield f"{length(part)} {span(part, part)} is missing: {why}."
    if expired:
        yield (
            f"The records of {length(*expired)} {span(expired[0], expired[-1])} have expired. "
            "Their time in each quality was kept, as were those that matched a lab value."
        )
    if gaps:
        longest = max(gaps, key=lambda part: part.end - part.start)
        where = f"{len(gaps):,} gaps, the longest " * (len(gaps) > 1) + span(longest, longest)
        why = f"there are no records ({where}), which counts against availability"
        yield f"{length(*gaps)} is missing: {why}."
    for output, figures in report.outputs.items():
        if figures.unmatched:
            count, total = len(figures.pairs), figures.lab_values
            yield f"{count:,} of {total:,} lab values of {output} could be compared."
    if report.withdrawn:
        yield f"Lab values that were withdrawn do not count ({len(report.withdrawn):,})."


def sections_of(report: AssetReport, zone: tzinfo) -> list[Section]:
    """Returns the tables of versions, alarms, changes, and lab values that were left out."""
    versions = [
        [v.version, format_time(v.start, zone), format_time(v.end, zone)]
        + [
            format_duration(s) if s else "unknown" if s is None else "none"
            for s in (v.lab_delay, v.average)
        ]
        + [", ".join(f"{output} in {unit}" for output, unit in (v.units or {}).items())]
        for v in report.versions
    ]
    alarms = [
        [
            format_time(a.raised, zone),
            format_time(a.cleared, zone) if a.cleared else "not yet",
            f"{a.kind}: {a.output}" if a.output else a.kind,
            a.version,
            a.reason,
        ]
        for a in report.alarms
    ]
    changes = [["earlier", text] for text in report.controls]
    changes += ([format_time(change.time, zone), change.text] for change in report.changes)
    outputs, headers = report.outputs.items(), ["Output", "Values", "First", "Last", "Measured"]
    headers += "Version", "Reason"
    refused = [row for name, o in outputs for row in _by_reason(name, o.refused, zone)]
    set_aside = [row for name, o in outputs for row in _by_reason(name, o.set_aside, zone)]
    unscored = [row for name, o in outputs for row in _by_reason(name, o.unscored, zone)]
    return [
        Section("Versions", ["Version", "From", "To", "Lab delay", "Average", "Units"], versions),
        Section("Alarms", ["Raised", "Cleared", "Alarm", "Version", "Reason"], alarms),
        Section("Changes to the correction", ["Time", "Change"], changes),
        Section("Values that the correction refused", headers, refused),
        Section("Values that the correction set aside", headers, set_aside),
        Section("Values that could not be compared", headers, unscored),
    ]


def _by_reason(output: str, values: Sequence[Omitted], zone: tzinfo) -> Iterator[list[str]]:
    """Yields one row for all the values that have the same version and reason."""
    groups: dict[tuple[str, str], list[Omitted]] = {}
    for value in values:
        groups.setdefault((value.version or "", value.reason), []).append(value)
    for verdict, group in groups.items():
        times = format_time(group[0].time, zone), format_time(group[-1].time, zone)
        measured = _some_of([str(value.measured) for value in group], _SHOWN_VALUES)
        yield [output, f"{len(group):,}", *times, measured, *verdict]


def _some_of(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts[:most]) + ", …" * (len(texts) > most)
