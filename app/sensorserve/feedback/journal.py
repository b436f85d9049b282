"""The journal's entries: what `report` needs to know of versions, alarms and the correction."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from sensorserve.feedback.observation import Controls, Value, Withdrawal


class VersionFacts(Struct, frozen=True):
    """What a version's card says about how to read its predictions."""

    lab_delay: float  # In seconds, as is the next.
    average: float
    units: dict[str, str]  # By output.
    time_zone: str | None = None  # In which the service reads times that have none.


VersionHistory = dict[str, list[tuple[datetime, VersionFacts]]]  # By version: since when, and what.


def facts_at(history: VersionHistory, version: str | None, time: datetime) -> VersionFacts | None:
    """Returns what the version's number meant at this time, or else when it was first seen."""
    entries = history.get(version or "", [])
    known = [facts for since, facts in entries if since <= time]
    return known[-1] if known else entries[0][1] if entries else None


def latest_zone(history: VersionHistory) -> str | None:
    """Returns the time zone of the version that was entered last."""
    entered = {(own[-1][0], len(k), k): own[-1][1].time_zone for k, own in history.items()}
    return entered[max(entered)] if entered else None


class ControlsChanged(Struct, frozen=True, tag="controls"):
    """An operator changed an asset's controls."""

    time: datetime
    old: Controls
    new: Controls


class Restored(Struct, frozen=True, tag="restored"):
    """A withdrawn lab value was put back."""

    time: datetime
    id: str
    sampled: datetime
    measured: dict[str, Value]
    withdrawal: Withdrawal


Change = ControlsChanged | Restored


class Refusal(NamedTuple):
    """Why the correction does not apply a value."""

    refused: bool  # If not, it is only set aside: it may be right.
    reason: str


Verdicts = dict[
    tuple[int, str], dict[str, Refusal]
]  # By a value's number and output, then version.


@dataclass(frozen=True)
class Findings:
    """What the live version holds of one asset at one moment."""

    version: str
    alarms: dict[tuple[str, str], str] = field(default_factory=dict)  # By kind, and output or "".
    refusals: dict[str, dict[str, Refusal]] = field(default_factory=dict)  # By output, then id.
    oldest: dict[str, datetime] = field(default_factory=dict)  # Older samples keep their verdicts.
    frozen_revision: int | None = None


@dataclass(frozen=True)
class AlarmEntry:
    """One alarm, from when it was raised until it cleared."""

    kind: str
    output: str | None
    raised: datetime
    cleared: datetime | None
    version: str
    reason: str  # As it was first given.
